"""Describes calls to `cumsum`."""

from functools import partial
from math import prod
from operator import index
from typing import SupportsIndex

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, is_ordinary
from lt_tuner.formats.spec import DTYPE_NAMES
from lt_tuner.ops.call import Call, Function, Miss, Tensors, check_out_dtype
from lt_tuner.problems.rules import SCAN_OUTPUTS, scan_problem

_NARROW = (torch.float16, torch.bfloat16)


def implied_dtype(x: object, out: object) -> torch.dtype | None:
    """Returns the type that torch would sum in: that of `out`, or under autocast fp32."""
    if isinstance(out, torch.Tensor):
        return out.dtype
    widens = torch.is_autocast_enabled() and isinstance(x, torch.Tensor) and x.is_cuda and x.dtype in _NARROW
    return torch.float32 if widens else None


def _describe(tensors: Tensors, dim: int, out_dtype: torch.dtype | None) -> Call:
    check_tensors("x", tensors)
    check_out_dtype(out_dtype)
    (x,) = tensors
    axis = _axis(dim, x)
    dtype = out_dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    through_torch = partial(_through_torch, axis, dtype)
    names = DTYPE_NAMES.get(x.dtype, ""), DTYPE_NAMES.get(dtype, "")
    if not is_ordinary(tensors) or names[1] not in SCAN_OUTPUTS.get(names[0], ()):
        return Call(through_torch=through_torch, untunable=Miss.UNSUPPORTED)
    sizes = prod(x.shape[:axis]), prod(x.shape[axis : axis + 1]), prod(x.shape[axis + 1 :])
    return Call(
        through_torch=through_torch,
        problem=scan_problem(*sizes, *names),
        untunable=None if x.numel() else Miss.EMPTY,
        shape=tuple(x.shape),
        dtype=dtype,
        arrange=lambda x: {"x": x.reshape(sizes)},
        ready=x.is_contiguous(),
        worth_copying=True,  # torch copies too, and its bits would not repeat
        in_place=x.dtype.itemsize == dtype.itemsize,
        in_float64=partial(_in_type, torch.float64 if x.is_floating_point() else torch.int64, axis, dtype),
    )


CUMSUM = Function("cumsum", _describe, "int dim, ScalarType? out_dtype")


def whole_dim(dim: SupportsIndex) -> int:
    try:
        return index(dim)
    except TypeError:
        raise InputError(f"dim must be a whole number, not {dim!r}") from None


def _axis(axis: int, x: torch.Tensor) -> int:
    count = max(x.dim(), 1)
    if not -count <= axis < count:
        raise InputError(f"dim {axis} is out of range for a tensor of {x.dim()} dimensions")
    return axis % count


def _through_torch(axis: int, dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    if dtype in _NARROW:  # on a GPU, torch would keep the running sum in 16 bits
        return _in_type(torch.float32, axis, dtype, x.to(dtype))
    return torch.cumsum(x, axis, dtype=dtype)


def _in_type(wide: torch.dtype, axis: int, dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return torch.cumsum(x, axis, dtype=wide).to(dtype)
