"""Products with a stack of experts' weights. Routing is read on the device, and autocast has no effect."""

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.fused import FP8Weight
from lt_tuner.errors import InputError
from lt_tuner.ops.experts.call import EXPERTS
from lt_tuner.ops.grouped.call import GROUPED_MATMUL


def experts(
    x: torch.Tensor,
    gate_up: torch.Tensor | FP8Weight,
    down: torch.Tensor | FP8Weight,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    activation: str = "silu",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the sum over its experts of `weight * down(activation(gate(x)) * up(x))`.

    x is (..., H), gate_up (E, 2I, H) with the gate's rows first, down (E, H, I), and ids and weights
    (..., top). The activation is "silu", "gelu" or "gelu_tanh". An id outside 0 to E - 1 adds nothing. FP8
    weights have a scale for each expert, each row or each block of 128x128.
    """
    if isinstance(gate_up, FP8Weight) and isinstance(down, FP8Weight):
        tensors = x, gate_up.weight, down.weight, ids, weights, gate_up.scale, down.scale
        return DISPATCHER.dispatch(EXPERTS, (activation,), tensors, out)
    if isinstance(gate_up, tuple) or isinstance(down, tuple):
        kinds = f"{type(gate_up).__name__} and {type(down).__name__}"
        raise InputError(f"gate_up and down must both be tensors, or each an FP8Weight, not {kinds}")
    return DISPATCHER.dispatch(EXPERTS, (activation,), (x, gate_up, down, ids, weights), out)


def grouped_matmul(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """torch's `grouped_mm`: the rows of a (M, K) from `offsets[e - 1]` to `offsets[e]`, times `b[e]`.

    b is (E, K, N), stored so or as (E, N, K). Rows past the last offset give zeros.
    """
    return DISPATCHER.dispatch(GROUPED_MATMUL, (), (a, b, offsets), out)
