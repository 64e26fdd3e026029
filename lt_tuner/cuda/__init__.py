"""Thin bindings to NVIDIA's libraries. No policy lives here."""
