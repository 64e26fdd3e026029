"""Grouped int4, as AWQ, GPTQ, compressed-tensors and GGML's Q4_0 have it."""
