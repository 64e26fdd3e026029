"""GGML's Q6_K weights."""
