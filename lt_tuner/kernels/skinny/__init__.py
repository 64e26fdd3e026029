"""Kernels for a few tokens, whose time is that of reading the weights."""
