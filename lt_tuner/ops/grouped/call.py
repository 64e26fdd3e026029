"""Describes calls to `grouped_matmul`, and to torch's `grouped_mm`."""

import torch

from lt_tuner.adapters.pytorch import autocast_off
from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.spec import DTYPE_NAMES, HALVES
from lt_tuner.ops.call import Call, Function, Matmul, Miss, Request, Tensors, fallback
from lt_tuner.ops.groups import INDEX_DTYPES, group_ends, grouped_product
from lt_tuner.problems.experts import grouped_problem, objection


def _check(tensors: Tensors) -> None:
    check_tensors("a b offsets", tensors)
    a, b, offsets = tensors
    if (a.dim(), b.dim()) != (2, 3) or a.shape[1] != b.shape[1] or offsets.shape != b.shape[:1]:
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors)
        raise InputError(f"grouped_matmul takes a (M, K), b (E, K, N) and offsets (E,), not {shapes}")
    if a.dtype != b.dtype or not a.is_floating_point() or a.element_size() < 2:
        raise InputError(
            f"a and b must share a floating-point type of 16 bits or more, not {a.dtype} and {b.dtype}"
        )
    if offsets.dtype not in INDEX_DTYPES:
        raise InputError(f"offsets must be int32 or int64, not {offsets.dtype}")


def _describe(tensors: Tensors) -> Call:
    _check(tensors)
    check_together("grouped_matmul", tensors)
    a, b, offsets = tensors
    if a.dtype not in HALVES:
        return Call(**fallback(_through_torch), untunable=Miss.UNSUPPORTED)
    (groups, k, n), m = b.shape, len(a)
    problem = grouped_problem(m, n, k, DTYPE_NAMES[a.dtype], groups, "nt" if b.mT.is_contiguous() else "nn")
    untunable = None
    if not (a.numel() and b.numel()):
        untunable = Miss.EMPTY
    elif objection(problem):
        untunable = Miss.UNSUPPORTED
    elif not (b.is_contiguous() or b.mT.is_contiguous()):  # weights are never copied
        untunable = Miss.VIEW
    return Call(
        **fallback(_through_torch),
        problem=problem,
        untunable=untunable,
        shape=(m, n),
        dtype=a.dtype,
        arrange=lambda a, b, offsets: {"a": a[None], "b": b, "offsets": _narrowed(offsets, m)},
        ready=a.is_contiguous() and offsets.is_contiguous() and offsets.dtype == torch.int32,
        worth_copying=True,
    )


def _narrowed(offsets: torch.Tensor, m: int) -> torch.Tensor:
    return offsets if offsets.dtype == torch.int32 else offsets.clamp(0, m)


def _through_torch(matmul: Matmul, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    with autocast_off(a.device.type):
        return grouped_product(matmul, a, b, group_ends(offsets, len(a)))


def _fake(tensors: Tensors) -> torch.Tensor:
    _check(tensors)
    a, b, _ = tensors
    return a.new_empty(a.shape[0], b.shape[2])


GROUPED_MATMUL = Function("grouped_matmul", _describe, "", _fake)


def from_aten(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Request | None:
    """Translates torch's `grouped_mm`, except at widths where torch would pad the result's rows."""
    takes = (
        (a.dim(), b.dim()) == (2, 3) and bias is None and a.dtype in HALVES and out_dtype in (None, a.dtype)
    )
    if not takes or offs is None or offs.dtype != torch.int32 or b.shape[2] % 8:
        return None
    return GROUPED_MATMUL, (), (a, b, offs)
