"""GGML's Q5_K weights."""
