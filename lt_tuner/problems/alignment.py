"""Which sizes keep a product from cuBLASLt's fast kernels."""

from collections.abc import Collection
from dataclasses import replace

from lt_tuner.problems.problem import Problem, itemsize, round_up

FAST_ROW_BYTES = 16


def unaligned_sizes(problem: Problem) -> set[str]:
    """Returns the names, among m, n and k, of the row lengths that fast kernels refuse."""
    lengths = {"m" if problem.layout.startswith("t") else "k", "k" if problem.layout.endswith("t") else "n"}
    sizes = [*((name, problem.dtype) for name in lengths), ("n", problem.out_dtype)]
    return {name for name, dtype in sizes if getattr(problem, name) * itemsize(dtype) % FAST_ROW_BYTES}


def padded(problem: Problem, row_bytes: int, names: Collection[str] | None = None) -> Problem:
    """Pads the rows to `row_bytes`, in the sizes named or else in all that are unaligned."""
    multiple, names = row_bytes // itemsize(problem.dtype), names or unaligned_sizes(problem)
    m, n, k = (round_up(getattr(problem, name), multiple if name in names else 1) for name in "mnk")
    return replace(problem, m=m, n=n, k=k)
