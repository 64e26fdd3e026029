"""Reads folders of safetensors."""
