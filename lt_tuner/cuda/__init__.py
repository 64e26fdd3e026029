"""Thin bindings to NVIDIA's libraries and to torch's CUDA state. No policy lives here."""
