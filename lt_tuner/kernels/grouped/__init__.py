"""The grouped GEMM, in which each group of rows has weights of its own."""
