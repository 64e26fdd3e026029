"""GGML's Q5_0 weights."""
