"""FP8 weights."""
