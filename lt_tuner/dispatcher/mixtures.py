"""Products with a stack of experts' weights. Routing is read on the device, and autocast has no effect."""

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.formats.table import FORMATS
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.ops.experts.call import EXPERTS
from lt_tuner.ops.grouped.call import GROUPED_MATMUL

_FORMATS = tuple(name for name, each in FORMATS.items() if each.has_experts)


def experts(
    x: torch.Tensor,
    gate_up: torch.Tensor | QuantizedWeight,
    down: torch.Tensor | QuantizedWeight,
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
    if not (isinstance(gate_up, QuantizedWeight) or isinstance(down, QuantizedWeight)):
        return DISPATCHER.dispatch(EXPERTS, (activation,), (x, gate_up, down, ids, weights), out)
    if not (isinstance(gate_up, QuantizedWeight) and isinstance(down, QuantizedWeight)):
        kinds = f"{type(gate_up).__name__} and {type(down).__name__}"
        raise InputError(f"gate_up and down must both be tensors, or both be quantised, not {kinds}")
    if gate_up.format not in _FORMATS or down.format not in _FORMATS:
        raise UnsupportedError(
            f"experts may be in {', '.join(_FORMATS)}, not {gate_up.format} and {down.format}"
        )
    tensors = x, gate_up.codes, down.codes, ids, weights, gate_up.scales, down.scales
    return DISPATCHER.dispatch(EXPERTS, (activation,), tensors, out)


def grouped_matmul(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """torch's `grouped_mm`: the rows of a (M, K) from `offsets[e - 1]` to `offsets[e]`, times `b[e]`.

    b is (E, K, N), stored so or as (E, N, K). Rows past the last offset give zeros.
    """
    return DISPATCHER.dispatch(GROUPED_MATMUL, (), (a, b, offsets), out)
