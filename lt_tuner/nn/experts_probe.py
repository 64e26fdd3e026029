"""Runs a layer of experts on tiny weights, to see whether it computes what `dispatcher.experts` does."""

from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import Any

import torch

from lt_tuner.adapters.huggingface import apply_glu
from lt_tuner.adapters.pytorch import autocast_off
from lt_tuner.dispatcher.mixtures import SWIGLU, gated

# From where an activation bends to beyond any cap or clamp.
_SIZES = (0.1, 1.0, 3.0, 30.0, 1e6)


def computes_glu(
    layer: Any, glu: str, swiglu: Sequence[float], own_form: Callable[[str, torch.Tensor], torch.Tensor]
) -> bool:
    """Whether both the layer's own `forward` and transformers' other implementations compute that GLU."""
    with torch.device("cpu"), torch.no_grad(), autocast_off("cpu"):
        values = torch.tensor([sign * size for size in _SIZES for sign in (1, -1)], dtype=torch.float64)
        pairs = torch.cartesian_prod(values, values)
        x = torch.stack([pairs, pairs.flip(0)], 2).flatten(1)
        both, down = torch.eye(4, dtype=x.dtype), torch.eye(4, 2, dtype=x.dtype)
        bias = x.new_tensor([0.5, -0.25, 2, -1]) * layer.has_bias
        tensors = {"gate_up_proj": both, "down_proj": down} | dict.fromkeys(
            ("gate_up_proj_bias", "down_proj_bias") * layer.has_bias, bias
        )
        experts, small = len(layer.down_proj), object.__new__(type(layer))
        stacks = {name: own_form(name, each.expand(experts, *each.shape)) for name, each in tensors.items()}
        vars(small).update(vars(layer), **stacks, hidden_dim=4, intermediate_dim=2)
        ids, weights = torch.tensor([0, experts - 1]), x.new_tensor([0.25, 1.5])
        gate, up = (x + bias).chunk(2, 1)
        hidden = gated(gate, up, glu, dict(zip(SWIGLU, swiglu, strict=False)))
        expected = hidden, weights.sum() * (hidden @ down.T + bias)
        try:
            found = (
                apply_glu(small, own_form("gate_up_proj_bias", x + bias)),
                unwrap(type(layer).forward)(small, x, ids.repeat(len(x), 1), weights.repeat(len(x), 1)),
            )
            return all(
                torch.allclose(each.double(), wanted, rtol=1e-4, atol=1e-6)
                for each, wanted in zip(found, expected, strict=True)
            )
        except Exception:  # it needs more than those two matrices
            return False
