"""Shapes with a range and a step in any dimension, such as 16x256x1024-32768:8."""

import re

from lt_tuner.errors import InputError
from lt_tuner.problems import spelling
from lt_tuner.problems.ranges import TO

_STEP = r"\s*(?:[/+]|step|by)\s*"


def parse_grid(shape: str) -> list[range]:
    """Each size is `N`, `FIRST-LAST` or `FIRST-LAST:STEP`, where both ends count."""
    joined = re.sub(rf"(?<=\d)(?:{TO}|{_STEP})(?=\d)", ":", shape.lower())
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
