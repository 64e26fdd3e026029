"""Products that take their neighbours into their own launch.

That holds for up to 32 rows with 16-bit weights, 384 with FP8 and any number with other formats. On other
cards than Hopper, quantised weights have a limit of 16. With more rows of plain weights, also in fp32,
siblings and a residual are fused. Any other call gives the same result from ordinary products. Autocast has
no effect on them.
"""

from collections.abc import Sequence

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.outputs import check_like, check_no_grad
from lt_tuner.errors import InputError
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.ops.call import Request
from lt_tuner.ops.fused.call import RMSNorm, request
from lt_tuner.ops.fused.operands import results_in
from lt_tuner.ops.matmul.call import LINEAR
from lt_tuner.ops.quantized.call import linear_request

Weight = torch.Tensor | QuantizedWeight


def fused_linear(
    x: torch.Tensor,
    weight: Weight,
    bias: torch.Tensor | None = None,
    *,
    norm: RMSNorm | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`norm(x) @ weight.T + bias + residual` in x's type, for x (..., K) and a weight of (N, K)."""
    return DISPATCHER.dispatch(*request([_single(x, weight, bias)], norm, None, residual), out)


def gated_linear(
    x: torch.Tensor,
    gate: Weight,
    up: Weight,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    *,
    activation: str = "silu",
    norm: RMSNorm | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(h @ gate.T + gate_bias) * (h @ up.T + up_bias) + residual`, where h is `norm(x)`.

    The activation is "silu", "gelu" or "gelu_tanh".
    """
    singles = [_single(x, gate, gate_bias), _single(x, up, up_bias)]
    return DISPATCHER.dispatch(*request(singles, norm, activation or "none", residual), out)


def multi_linear(
    x: torch.Tensor,
    weights: Sequence[Weight],
    biases: Sequence[torch.Tensor | None] | None = None,
    *,
    norm: RMSNorm | None = None,
    out: Sequence[torch.Tensor] | None = None,
) -> tuple[torch.Tensor, ...]:
    """`norm(x) @ weight.T + bias` for each of up to four weights, such as q, k and v.

    The results are contiguous, and share one allocation.
    """
    if not isinstance(weights, list | tuple):
        raise InputError(f"weights must be a list or a tuple of weights, not {type(weights).__name__}")
    for name, given in (("biases", biases), ("out", out)):
        if given is not None and not (isinstance(given, list | tuple) and len(given) == len(weights)):
            raise InputError(f"{name} must be a list or a tuple of {len(weights)}, one for each weight")
    singles = [_single(x, weight, biases[at] if biases else None) for at, weight in enumerate(weights)]
    function, options, tensors = request(singles, norm)
    buffer = DISPATCHER.dispatch(function, options, tensors, None)
    results = results_in(buffer, x.shape[:-1], [own[1].shape[-2] for _, _, own in singles])
    if out is None:
        return tuple(results)
    for target, result in zip(out, results, strict=True):
        check_no_grad(target, tensors)
        check_like(target, result)
    return tuple(target.copy_(result) for target, result in zip(out, results, strict=True))


def _single(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> Request:
    if isinstance(weight, QuantizedWeight):
        return linear_request(x, weight, bias)
    return LINEAR, (None, None), (x, weight) if bias is None else (x, weight, bias)
