"""Quantised layers as `nn.Module`s."""
