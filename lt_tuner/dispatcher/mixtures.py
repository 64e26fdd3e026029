"""Products with a stack of experts' weights. Routing is read on the device, and autocast has no effect."""

from collections.abc import Sequence
from typing import Any

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.ops.experts.call import FUNCTIONS, stacks_in
from lt_tuner.ops.experts.in_torch import gated as gated
from lt_tuner.ops.experts.operands import SWIGLU as SWIGLU
from lt_tuner.ops.grouped.call import GROUPED_MATMUL
from lt_tuner.problems.experts import EXPERTS, FP8_EXPERTS


def experts(
    x: torch.Tensor,
    gate_up: torch.Tensor | QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight],
    down: torch.Tensor | QuantizedWeight,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    swiglu_limit: float = SWIGLU["limit"],
    swiglu_alpha: float = SWIGLU["alpha"],
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the sum over its experts of `weight * down(activation(gate(x)) * up(x))`.

    x is (..., H), gate_up (E, 2I, H) with the gate's rows first, down (E, H, I), and ids and weights
    (..., top). An id outside 0 to E - 1 adds nothing. Quantised stacks may each have any format, and gate_up
    may then be a pair of (E, I, H). The biases are (E, 2I) and (E, H). The activation is "silu", "gelu",
    "gelu_tanh", or gpt-oss's "swiglu_oai", which alone reads `swiglu_limit` and `swiglu_alpha`.
    """
    stacks: list[Any] = [*gate_up, down] if isinstance(gate_up, tuple | list) else [gate_up, down]
    if (gate_up_bias is None) != (down_bias is None):
        raise InputError("give both gate_up_bias and down_bias, or neither")
    biases = () if down_bias is None else (gate_up_bias, down_bias)
    quantized = [each for each in stacks if isinstance(each, QuantizedWeight)]
    if (len(quantized), len(stacks)) not in ((0, 2), (2, 2), (3, 3)) or any(
        each.scale_layout != "plain" for each in quantized
    ):
        raise InputError(
            "gate_up and down must both be tensors, or both be quantised with plain scales, as must a "
            f"pair of gate and up; they are {' and '.join(type(each).__name__ for each in stacks)}"
        )
    tensors: list[Any] = [x, *([each.codes for each in quantized] or stacks), ids, weights]
    tensors += [
        *(each.scales for each in quantized),
        *(_alphas(each) for each in quantized if each.kind.has_alpha),
        *biases,
    ]
    options = activation, " ".join([each.format for each in quantized]), swiglu_limit, swiglu_alpha
    rounds = quantized and all(each.quantize_x for each in quantized)
    return DISPATCHER.dispatch(FUNCTIONS[FP8_EXPERTS if rounds else EXPERTS], options, tensors, out)


def check_stacks(stacks: Sequence[QuantizedWeight]) -> None:
    """Raises InputError unless these are a layer's gate_up and down, or its gate, up and down."""
    stacks_in(
        " ".join(each.format for each in stacks),
        [each.codes for each in stacks],
        [each.scales for each in stacks],
    )


def _alphas(stack: QuantizedWeight) -> torch.Tensor:
    alpha, count = stack.alpha, stack.codes.shape[:1]
    if not isinstance(alpha, torch.Tensor):
        return stack.codes.new_full(count, 1.0 if alpha is None else alpha, dtype=torch.float32)
    return alpha.reshape(()).expand(count) if alpha.numel() == 1 and alpha.shape != count else alpha


def grouped_matmul(
    a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """torch's `grouped_mm`: the rows of a (M, K) from `offsets[e - 1]` to `offsets[e]`, times `b[e]`.

    b is (E, K, N), stored so or as (E, N, K). Rows past the last offset give zeros.
    """
    return DISPATCHER.dispatch(GROUPED_MATMUL, (), (a, b, offsets), out)
