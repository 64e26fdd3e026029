"""`accelerate`'s forwards for transformers' own quantised layers, whose kernels would come from the Hub."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner.adapters import huggingface
from lt_tuner.dispatcher import FP8Weight, NVFP4Weight
from lt_tuner.nn.linear import multiply


def _fp8(self: Any, input: torch.Tensor) -> torch.Tensor:
    if self.weight.element_size() > 1:  # it has been dequantised
        return F.linear(input, self.weight, self.bias)
    return multiply(input, FP8Weight(self.weight, self.weight_scale_inv), self.bias)


def _compressed_tensors_fp8(self: Any, input: torch.Tensor) -> torch.Tensor:
    return multiply(input, FP8Weight(self.weight, self.weight_scale.view(-1)), self.bias)


def _nvfp4(self: Any, input: torch.Tensor) -> torch.Tensor:
    alpha = self.weight_global_scale.reciprocal()
    return multiply(input, NVFP4Weight(self.weight, self.weight_sf_rowmajor, alpha), None)


_FORWARDS = {
    huggingface.FP8_LINEAR: _fp8,
    huggingface.COMPRESSED_FP8_LINEAR: _compressed_tensors_fp8,
    huggingface.NVFP4_LINEAR: _nvfp4,
}
for _each in _FORWARDS.values():
    _each.__name__ = "forward"  # a bound method is pickled by its name


def obstacle(layer: torch.nn.Module) -> str:
    """Says why one of transformers' FP8 layers cannot be accelerated, or else is empty."""
    if (blocks := getattr(layer, "block_size", None)) and hasattr(layer, "weight_scale_inv"):
        return "" if tuple(blocks) == (128, 128) else f"its scales are for blocks of {tuple(blocks)}"
    return ""


def forward_for(stock: type) -> Callable[..., torch.Tensor] | None:
    """Returns our forward for a class that has the `forward` of one of transformers' quantised layers."""
    for place, forward in _FORWARDS.items():
        if (kind := huggingface.imported_class(*place)) and getattr(stock, "forward", None) is kind.forward:
            return forward
    return None
