"""The kernel for quantised weights and any number of tokens."""
