"""`accelerate`'s forwards for transformers' own quantised layers, whose kernels would come from the Hub."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner.nn.base import multiply
from lt_tuner.ops.fp8_linear.call import FP8_LINEAR
from lt_tuner.ops.quantized.call import NVFP4_LINEAR


def _fp8(self: Any, input: torch.Tensor) -> torch.Tensor:
    if self.weight.element_size() > 1:  # it has been dequantised
        return F.linear(input, self.weight, self.bias)
    return multiply(FP8_LINEAR, (), input, self.weight, self.weight_scale_inv, self.bias)


def _compressed_tensors_fp8(self: Any, input: torch.Tensor) -> torch.Tensor:
    return multiply(FP8_LINEAR, (), input, self.weight, self.weight_scale.view(-1), self.bias)


def _nvfp4(self: Any, input: torch.Tensor) -> torch.Tensor:
    alpha = self.weight_global_scale.reciprocal()
    return multiply(NVFP4_LINEAR, ("plain", None), input, self.weight, self.weight_sf_rowmajor, alpha)


_FORWARDS = {
    ("finegrained_fp8", "FP8Linear"): _fp8,
    ("compressed_tensors", "CompressedTensorsFP8Linear"): _compressed_tensors_fp8,
    ("nvfp4", "NVFP4Linear"): _nvfp4,
}
for _each in _FORWARDS.values():
    _each.__name__ = "forward"  # a bound method is pickled by its name


def obstacle(layer: torch.nn.Module) -> str:
    """Why one of those layers cannot be routed, if so."""
    if (blocks := getattr(layer, "block_size", None)) and hasattr(layer, "weight_scale_inv"):
        return "" if tuple(blocks) == (128, 128) else f"its scales are for blocks of {tuple(blocks)}"
    return ""


def forward_for(stock: type) -> Callable[..., torch.Tensor] | None:
    """None unless it has the `forward` of one of those layers."""
    for (module, name), forward in _FORWARDS.items():
        kind = getattr(sys.modules.get(f"transformers.integrations.{module}"), name, None)
        if kind and getattr(stock, "forward", None) is kind.forward:
            return forward
    return None
