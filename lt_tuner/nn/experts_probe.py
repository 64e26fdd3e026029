"""Runs a layer of experts on tiny weights, to see whether it computes what `dispatcher.experts` does."""

from inspect import unwrap
from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner.adapters.huggingface import apply_glu
from lt_tuner.adapters.pytorch import autocast_off

# From where an activation bends to beyond any cap or clamp.
_SIZES = (0.1, 1.0, 3.0, 30.0, 1e6)


def computes_plain_glu(layer: Any, glu: str) -> bool:
    """Whether both the layer's own `forward` and transformers' other implementations compute that GLU."""
    with torch.device("cpu"), torch.no_grad(), autocast_off("cpu"):
        values = torch.tensor([sign * size for size in _SIZES for sign in (1, -1)], dtype=torch.float64)
        pairs = torch.cartesian_prod(values, values)
        x = torch.stack([pairs, pairs.flip(0)], 2).flatten(1)
        (gate_proj, up), approximate = x.chunk(2, 1), "none" if glu == "gelu" else "tanh"
        gated = up * (F.silu(gate_proj) if glu == "silu" else F.gelu(gate_proj, approximate=approximate))
        experts = len(layer.down_proj)
        down = torch.eye(4, 2, dtype=x.dtype)
        small = object.__new__(type(layer))
        vars(small).update(
            vars(layer),
            gate_up_proj=torch.eye(4, dtype=x.dtype).expand(experts, 4, 4),
            down_proj=down.expand(experts, 4, 2),
            hidden_dim=4,
            intermediate_dim=2,
        )
        ids, weights = torch.tensor([0, experts - 1]), x.new_tensor([0.25, 1.5])
        expected = gated, weights.sum() * gated @ down.T
        try:
            found = (
                apply_glu(small, x.clone()),
                unwrap(type(layer).forward)(small, x, ids.repeat(len(x), 1), weights.repeat(len(x), 1)),
            )
            return all(
                torch.allclose(each.double(), wanted, rtol=1e-4, atol=1e-6)
                for each, wanted in zip(found, expected, strict=True)
            )
        except Exception:  # it needs more than those two matrices
            return False
