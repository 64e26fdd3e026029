"""Decode attention: a few new tokens against a KV cache."""
