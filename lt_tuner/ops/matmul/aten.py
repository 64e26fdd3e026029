"""torch's own product operators, as calls to ours."""

from typing import Any

import torch

from lt_tuner.ops.call import Call, Function, Miss, Request, Tensors, Translate
from lt_tuner.ops.matmul.call import AFFINE, LINEAR, MATMUL, describe_matmul

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _mm(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None = None) -> Request | None:
    takes = a.dtype in _FLOATS and a.dim() == b.dim() == 2
    return (MATMUL, (out_dtype,), (a, b)) if takes else None


def _bmm(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None = None) -> Request | None:
    takes = a.dtype in _FLOATS and a.dim() == b.dim() == 3 and len(a) == len(b)
    return (MATMUL, (out_dtype,), (a, b)) if takes else None


def _int_mm(a: torch.Tensor, b: torch.Tensor) -> Request | None:
    return (MATMUL, (None,), (a, b)) if a.dtype == torch.int8 and a.dim() == b.dim() == 2 else None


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
    return (AFFINE, (), (a, b, bias)) if takes else None


def _baddbmm(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *_: object, **__: object
) -> Request | None:
    return (AFFINE, (), (a, b, bias)) if bias.dim() == 1 else _bmm(a, b)


def _addmm_activation(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, use_gelu: bool = False, **_: object
) -> Request:
    return LINEAR, ("gelu_tanh" if use_gelu else "relu", None), (a, b.mT, bias)


def unrouted(
    name: str, addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *out_dtype: Any, **scalars: Any
) -> Request:
    """Translates `addmm` and its like, with any alpha and beta, to a call that is guarded but never tuned."""
    return _UNROUTED, (name, out_dtype, tuple(scalars.items())), (a, b, addend)


def _describe_unrouted(tensors: Tensors, name: str, out_dtype: tuple[torch.dtype, ...], scalars: Any) -> Call:
    operator, keywords = getattr(torch.ops.aten, name), dict(scalars)

    def in_float64(a: torch.Tensor, b: torch.Tensor, addend: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = operator(addend.double(), a.double(), b.double(), **keywords)
        return result.to(*out_dtype or [a.dtype])

    factors = tensors[:2]
    if name == "addbmm":  # which multiplies one pair at a time
        factors = [each[:1] for each in factors]
    product = describe_matmul(factors, None)
    return Call(
        through_torch=lambda a, b, addend: operator(addend, a, b, *out_dtype, **keywords),
        problem=product.problem,
        untunable=Miss.UNSUPPORTED,
        in_float64=in_float64 if product.in_float64 else None,
        is_counted=False,
        asks_cublas=product.asks_cublas,
    )


_UNROUTED = Function("unrouted", _describe_unrouted)

EQUIVALENT: dict[str, Translate] = {"mm": _mm, "bmm": _bmm, "addmm": _addmm, "_int_mm": _int_mm}

CONTAINING: dict[str, Translate] = {"baddbmm": _baddbmm, "_addmm_activation": _addmm_activation}

# The operators that `unrouted` takes.
WITH_AN_ADDEND = ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation")
