"""torch's own product operators, as calls to the dispatcher. None means that it has no such call."""

from collections.abc import Callable
from typing import Any

import torch

from lt_tuner.dispatcher.call import Describe, Tensors
from lt_tuner.dispatcher.matmul_calls import describe_affine, describe_linear, describe_matmul
from lt_tuner.dispatcher.scaled_calls import describe_scaled_matmul

Request = tuple[Describe, tuple[Any, ...], Tensors]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _mm(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None = None) -> Request | None:
    takes = a.dtype in _FLOATS and a.dim() == b.dim() == 2
    return (describe_matmul, (out_dtype,), (a, b)) if takes else None


def _bmm(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None = None) -> Request | None:
    takes = a.dtype in _FLOATS and a.dim() == b.dim() == 3 and len(a) == len(b)
    return (describe_matmul, (out_dtype,), (a, b)) if takes else None


def _int_mm(a: torch.Tensor, b: torch.Tensor) -> Request:
    return describe_matmul, (None,), (a, b)


def _addmm(
    bias: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: complex = 1,
    alpha: complex = 1,
) -> Request | None:
    takes = a.dtype in _FLOATS and a.dim() == b.dim() == 2 and beta == alpha == 1 and out_dtype is None
    return (describe_affine, (), (a, b, bias)) if takes else None


def _baddbmm(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *_: object, **__: object
) -> Request | None:
    return (describe_affine, (), (a, b, bias)) if bias.dim() == 1 else _bmm(a, b)


def _addmm_activation(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, use_gelu: bool = False, **_: object
) -> Request:
    return describe_linear, ("gelu_tanh" if use_gelu else "relu", None), (a, b.mT, bias)


def _scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Request | None:
    if scale_result is not None or out_dtype not in _FLOATS or not a.dim() == b.dim() == 2:
        return None
    tensors = (a, b, scale_a, scale_b) if bias is None else (a, b, scale_a, scale_b, bias)
    return describe_scaled_matmul, (None, out_dtype, None, use_fast_accum), tensors


Translate = Callable[..., Request | None]

# Those whose request computes just what they do.
EQUIVALENT: dict[str, Translate] = {"mm": _mm, "bmm": _bmm, "addmm": _addmm, "_scaled_mm": _scaled_mm}

# And those whose request only names the product inside them.
PRODUCTS: dict[str, Translate] = {
    **EQUIVALENT,
    "_int_mm": _int_mm,
    "baddbmm": _baddbmm,
    "_addmm_activation": _addmm_activation,
}
