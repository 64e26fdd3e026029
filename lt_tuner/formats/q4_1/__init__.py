"""GGML's Q4_1 weights."""
