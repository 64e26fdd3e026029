"""GGML's Q4_K weights."""
