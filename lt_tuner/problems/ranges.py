"""Ranges of sizes: how they are written, and where a range of M is searched."""

import re
from collections.abc import Iterator

from lt_tuner.errors import InputError
from lt_tuner.problems import spelling
from lt_tuner.problems.problem import Problem

_TO = r"\s*(?:[-\u2010-\u2014\u2212:]|\.\.)\s*"
_STEP = r"\s*(?:[/+]|step|by)\s*"
_FIRST_HALF_STEP = 96


def split_range(shape: spelling.Shape) -> tuple[int | None, spelling.Shape]:
    """Returns the first M of "1-512x4096x4096" or (range(1, 513), 4096, 4096), and the shape at the last."""
    if isinstance(shape, str):
        if match := re.fullmatch(rf"([\s(\[]*)(\d[\d,_^]*){_TO}(\d.*)", shape, re.DOTALL):
            return spelling.parse_size("the first M", match[2]), match[1] + match[3]
    elif isinstance(shape, tuple | list) and shape and isinstance(rows := shape[0], range):
        if not rows or rows.step != 1:
            raise InputError(f"a range of M must rise in steps of 1, which {rows} does not")
        return spelling.parse_size("the first M", rows[0]), (rows[-1], *shape[1:])
    return None, shape


def parse_tokens(tokens: object) -> list[range]:
    """Reads token counts from "1,8,32", "1-512", a number, a range, or a list of those."""
    if isinstance(tokens, list | tuple):
        return [rows for each in tokens for rows in parse_tokens(each)]
    if isinstance(tokens, range):
        return [tokens]
    found = []
    for text in re.split(r"[,;\s]+", re.sub(_TO, "-", str(tokens)).strip(" ,;[]()")):
        first, dash, last = text.partition("-")
        ends = [spelling.parse_size("each count of tokens", end) for end in (first, last if dash else first)]
        check_order(*ends)
        found.append(range(ends[0], ends[1] + 1))
    return found


def stretches(problem: Problem) -> Iterator[Problem]:
    """Cuts a range into parts, each searched at its last M. All ranges are cut at the same places."""
    first, power = problem.rows.start, 1
    while first <= problem.m:
        for last in (power, *([power * 3 // 2] if power * 3 // 2 >= _FIRST_HALF_STEP else [])):
            if first <= min(last, problem.m):
                yield problem.between(first, min(last, problem.m))
                first = last + 1
        power *= 2


def check_order(first: int, last: int) -> None:
    if first > last:
        raise InputError(f"a range of M must rise, and {first}-{last} does not")


def parse_grid(shape: str) -> list[range]:
    """Reads a grid such as 16x256x1024-32768:8. Each size is `N`, `FIRST-LAST` or `FIRST-LAST:STEP`."""
    joined = re.sub(rf"(?<=\d)(?:{_TO}|{_STEP})(?=\d)", ":", shape.lower())
    try:
        return [_sizes(part) for part in spelling.split_sizes(joined)]
    except InputError as error:
        example = "write MxNxK, where a size may be a range with a step, such as 16x256x1024-32768:8"
        raise InputError(f"shape {shape.strip()[:60]!r}: {error} ({example})") from None


def _sizes(text: str) -> range:
    first, *rest = (spelling.parse_size("each size and step", part) for part in text.split(":"))
    if len(rest) > 2:
        raise InputError("a range has two ends and at most one step")
    last, step = (*rest, 1)[:2] if rest else (first, 1)
    if last < first:
        raise InputError(f"a range must rise, and {first}-{last} does not")
    return range(first, last + 1, step)
