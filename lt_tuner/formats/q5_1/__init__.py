"""GGML's Q5_1 weights."""
