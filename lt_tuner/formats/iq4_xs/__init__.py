"""GGML's IQ4_XS weights."""
