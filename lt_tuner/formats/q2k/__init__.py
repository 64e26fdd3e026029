"""GGML's Q2_K weights."""
