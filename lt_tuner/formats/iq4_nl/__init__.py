"""GGML's IQ4_NL weights."""
