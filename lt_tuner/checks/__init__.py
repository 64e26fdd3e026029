"""Checks of a cache, and audits of torch."""
