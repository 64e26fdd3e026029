"""Turns the operands of a recorded call into the problem that the dispatcher would look up for it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.alignment import FAST_ROW_BYTES
from lt_tuner.problems.problem import itemsize
from lt_tuner.problems.rules import MATMUL_OUTPUTS


class Matrix(NamedTuple):
    """A batch of matrices, with strides in elements."""

    dtype: str
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch: int = 1
    batch_stride: int | None = None  # None where the file does not say

    def transposed(self, wanted: bool = True) -> "Matrix":
        if not wanted:
            return self
        dtype, rows, columns, row_stride, column_stride, batch, batch_stride = self
        return Matrix(dtype, columns, rows, column_stride, row_stride, batch, batch_stride)

    @property
    def is_row_major(self) -> bool:
        """Whether the rows are contiguous, with no gaps. The stride of a size of 1 is never used."""
        return (self.rows == 1 or self.row_stride == self.columns) and (
            self.columns == 1 or self.column_stride == 1
        )

    @property
    def is_stacked(self) -> bool:
        return self.batch == 1 or self.batch_stride in (None, self.rows * self.columns)


def known_dtype(name: str, names: Mapping[str, str]) -> str:
    if name not in names:
        raise InputError(f"type {name[:40]}")
    return names[name]


def problem_of(a: Matrix, b: Matrix, options: ProblemOptions) -> Problem:
    """The problem of `a @ b`. The matrices give sizes, types and layout, and `options` the rest."""
    if a.columns != b.rows:
        raise InputError("sizes that do not match")
    if 0 in (a.rows, a.columns, b.columns, a.batch):
        raise InputError("an empty operand")
    m, batch = a.rows, max(a.batch, b.batch)
    if batch == 1 and a.dtype == b.dtype and a.dtype in MATMUL_OUTPUTS:
        a, b = _without_gaps(a), _without_gaps(b)
    layout = _layout_letter(a) + _layout_letter(b)
    if (b.batch == 1 or b.batch_stride == 0) and layout[0] == "n" and a.is_stacked:
        m, batch = m * a.batch, 1  # one b for all, so the batch folds into M
    elif not (a.batch == b.batch and a.is_stacked and b.is_stacked):
        raise InputError("a batch that is broadcast or has gaps")
    options = replace(options, dtype=a.dtype, dtype_b=b.dtype, layout=layout, batch=batch)
    return make_problem((m, b.columns, a.columns), options)


def _without_gaps(matrix: Matrix) -> Matrix:
    """The matrix as a dense one, if its rows are padded but aligned, since the same plan reads those."""
    for turned in (False, True):
        dtype, rows, columns, stride, step, *_ = stored = matrix.transposed(turned)
        is_padded = step == 1 < min(rows, columns) and stride > columns
        if is_padded and stride * itemsize(dtype) % FAST_ROW_BYTES == 0:
            return stored._replace(row_stride=columns).transposed(turned)
    return matrix


def _layout_letter(matrix: Matrix) -> str:
    if matrix.is_row_major:
        return "n"
    if matrix.transposed().is_row_major:
        return "t"
    raise InputError("a padded leading dimension")
