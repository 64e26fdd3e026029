"""Reads M, N, K, the batch and the layout off the operands of `torch.matmul`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch

from lt_tuner.cuda.faults import FAR_ROW_BYTES
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.problems.problem import Problem, canonical_layout, problem_of


class Geometry(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    layout: str
    dense: bool  # both operands lie in memory exactly as the layout says
    row_strides: Mapping[str, int]  # of a, b or both, if gaps between aligned rows are all that is not dense
    batch_shape: tuple[int, ...]  # empty where a's leading dimensions fold into M
    shape: tuple[int, ...]  # of the result

    def problem(self, op: str, dtype: str, **others: Any) -> Problem:
        return problem_of(op, (self.m, self.n, self.k), dtype, self.layout, batch=self.batch, **others)

    def arrange(self, a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Reshapes a to (batch, M, K) and b to (batch, K, N), which copies only if they are not dense."""
        if self.batch_shape:
            a, b = a.expand(*self.batch_shape, self.m, self.k), b.expand(*self.batch_shape, self.k, self.n)
        return a.reshape(self.batch, self.m, self.k), b.reshape(self.batch, self.k, self.n)


def geometry_of(a: torch.Tensor, b: torch.Tensor, transposes: bool = False) -> Geometry | None:
    """Returns the geometry of `a @ b` or `a @ b.mT`, or None if they cannot be multiplied.

    It runs none of torch's operators, since a quantised weight may know only `F.linear`.
    """
    b_shape, b_strides = (_swapped(each) if transposes else tuple(each) for each in (b.shape, b.stride()))
    if not a.dim() or not b.dim():
        return None
    k, n = b_shape[-2:] if b.dim() > 1 else (b_shape[0], 1)
    if a.shape[-1] != k:
        return None
    rows, columns = a.shape[-2:-1], b_shape[-1:] if b.dim() > 1 else ()
    a_batch, b_batch = a.shape[:-2], b.shape[:-2]
    try:
        # Its first use imports much of torch, and most calls have nothing to broadcast.
        leading = tuple(torch.broadcast_shapes(a_batch, b_batch) if b_batch else a_batch)
    except RuntimeError:
        return None
    folds = prod(b_batch) == 1
    batch, m = (1, prod(a.shape[:-1])) if folds else (prod(leading), prod(rows))
    (a_letter, a_dense), (b_letter, b_dense) = _storage(a.shape, a.stride()), _storage(b_shape, b_strides)
    # Transposed matrices do not stack into one, and a broadcast batch repeats its memory.
    stacked = (a_letter == "n" or prod(a_batch) == 1) if folds else prod(a_batch) == prod(b_batch) == batch
    padded = {} if a_dense else {"a": _row_stride(a.shape, a.stride(), a_letter, a.itemsize)}
    padded |= {} if b_dense else {"b": _row_stride(b_shape, b_strides, b_letter, b.itemsize)}
    return Geometry(
        batch=batch,
        m=m,
        n=n,
        k=k,
        layout=canonical_layout(a_letter + b_letter, m, n, k),
        dense=a_dense and b_dense and stacked,
        row_strides=padded if folds and stacked and all(padded.values()) else {},
        batch_shape=() if folds else leading,
        shape=(*leading, *rows, *columns),
    )


def has_far_rows(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether torch may give cuBLASLt a view whose rows lie too far apart, as in `hidden[:, -1]`."""
    first = 0 if b.dim() <= 2 else -2  # against one matrix, a's leading dimensions fold into its rows
    return any(
        size > 1 and stride * each.itemsize >= FAR_ROW_BYTES
        for each, at in ((a, first), (b, -2))
        if not _is_contiguous(each.shape, each.stride())
        for size, stride in zip(each.shape[at:], each.stride()[at:], strict=True)
    )


def _storage(shape: Sequence[int], strides: Sequence[int]) -> tuple[str, bool]:
    """Returns the layout letter that is nearest to the strides, and whether it is exact."""
    if _is_contiguous(shape, strides):
        return "n", True
    if len(shape) > 1 and strides[-2] == 1:
        return "t", _is_contiguous(_swapped(shape), _swapped(strides))
    return "n", False


def _row_stride(shape: Sequence[int], strides: Sequence[int], letter: str, itemsize: int) -> int:
    """Returns the stride of stored rows that are dense, aligned and evenly spaced, or else 0."""
    if letter == "t":
        shape, strides = _swapped(shape), _swapped(strides)
    rows = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    if not rows or shape[-1] == 1 or strides[-1] != 1:
        return 0
    pitch, even = rows[-1][1], all(outer == size * inner for (_, outer), (size, inner) in pairwise(rows))
    is_readable = pitch * itemsize % ALIGNMENT == 0 and pitch * itemsize < FAR_ROW_BYTES
    return pitch if even and pitch > shape[-1] and is_readable else 0


def _is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or all(
        size == 1 or strides[at] == prod(shape[at + 1 :]) for at, size in enumerate(shape)
    )


def _swapped(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes[:-2], *reversed(sizes[-2:]))
