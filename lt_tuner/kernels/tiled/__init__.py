"""The kernels for quantised weights and any number of tokens."""
