"""Loads quantised checkpoints into transformers' models."""
