"""GGML's Q3_K weights."""
