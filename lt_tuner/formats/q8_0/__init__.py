"""GGML's Q8_0 weights."""
