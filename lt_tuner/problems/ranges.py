"""Ranges of M: how they are written, which problems may have one, and where they are searched."""

import re
from collections.abc import Iterator
from dataclasses import replace

from lt_tuner.errors import InputError
from lt_tuner.problems import spelling
from lt_tuner.problems.four_bit import FP4
from lt_tuner.problems.limits import MAX_RANGE_M
from lt_tuner.problems.problem import Problem

TO = r"\s*(?:[-\u2010-\u2014\u2212:]|\.\.)\s*"
_FIRST_HALF_STEP = 96


def split_range(shape: spelling.Shape) -> tuple[int | None, spelling.Shape]:
    """The first M of "1-512x4096x4096" or (range(1, 513), 4096, 4096), and the shape at the last."""
    if isinstance(shape, str):
        if match := re.fullmatch(rf"([\s(\[]*)(\d[\d,_^]*){TO}(\d.*)", shape, re.DOTALL):
            return spelling.parse_size("the first M", match[2]), match[1] + match[3]
    elif isinstance(shape, tuple | list) and shape and isinstance(rows := shape[0], range):
        if not rows or rows.step != 1:
            raise InputError(f"a range of M must rise in steps of 1, which {rows} does not")
        return spelling.parse_size("the first M", rows[0]), (rows[-1], *shape[1:])
    return None, shape


def parse_tokens(tokens: object) -> list[range]:
    """From "1,8,32", "1-512", a number, a range, or a list of those."""
    if isinstance(tokens, list | tuple):
        return [rows for each in tokens for rows in parse_tokens(each)]
    if isinstance(tokens, range):
        return [tokens]
    found = []
    for text in re.split(r"[,;\s]+", re.sub(TO, "-", str(tokens)).strip(" ,;[]()")):
        first, dash, last = text.partition("-")
        ends = [spelling.parse_size("each count of tokens", end) for end in (first, last if dash else first)]
        _check_order(*ends)
        found.append(range(ends[0], ends[1] + 1))
    return found


def over_range(problem: Problem, first: int, batch_invariant: bool = False) -> Problem:
    """`problem` at every M from `first` to its own."""
    _check_order(first, problem.m)
    if first == problem.m and not batch_invariant:
        return problem
    if reason := _objection(problem):
        raise InputError(
            f"{problem} cannot {'be batch-invariant' if batch_invariant else 'have a range of M'}: {reason}"
        )
    return replace(problem, first_m=first, batch_invariant=batch_invariant)


def stretches(problem: Problem) -> Iterator[Problem]:
    """Parts of a range, each of which is searched at its last M. All ranges are cut at the same places."""
    first, power = problem.rows.start, 1
    while first <= problem.m:
        for last in (power, *([power * 3 // 2] if power * 3 // 2 >= _FIRST_HALF_STEP else [])):
            if first <= min(last, problem.m):
                yield problem.between(first, min(last, problem.m))
                first = last + 1
        power *= 2


def _check_order(first: int, last: int) -> None:
    if first > last:
        raise InputError(f"a range of M must rise, and {first}-{last} does not")


def _objection(problem: Problem) -> str | None:
    """Every M is verified on the first rows of one set of operands, so those must lie first in memory."""
    if problem.op in ("cumsum", "nvfp4_gemv"):
        return "its M is not a number of tokens"
    if problem.m > MAX_RANGE_M:
        return f"each M is verified, so the limit is {MAX_RANGE_M:,}"
    if problem.batch > 1 or problem.layout[0] != "n":
        return "a must be one row-major matrix"
    blocked = problem.op == "scaled_matmul" and problem.scale_mode not in ("tensor", "row")
    if blocked or (problem.dtype == FP4 and problem.scale_layout == "tiled"):
        return "the layout of a's scales depends on M"
    return None
