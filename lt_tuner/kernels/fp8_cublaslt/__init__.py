"""cuBLASLt's FP8 GEMM, after a launch that prepares its operands."""
