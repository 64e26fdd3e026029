"""Cuts large tensors into blocks, so that test data and references need little memory."""

from collections.abc import Iterator
from itertools import product

BLOCK_ELEMENTS = 2**20
_WEIGHTS_AT_ONCE = 2**22

# Of batches, rows, and columns or K.
Ranges = tuple[slice, slice, slice]


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def blocks(batch: int, rows: int, columns: int) -> Iterator[Ranges]:
    """Cuts a (batch, rows, columns) tensor into blocks that are as wide as will fit."""
    across = min(columns, BLOCK_ELEMENTS)
    down = min(rows, BLOCK_ELEMENTS // across)
    return product(
        slices(batch, BLOCK_ELEMENTS // (down * across)), slices(rows, down), slices(columns, across)
    )


def row_ranges(n: int, k: int) -> list[slice]:
    """Cuts a matrix into so few rows at a time that the temporaries of converting them stay small."""
    return slices(n if k else 0, max(1, _WEIGHTS_AT_ONCE // max(k, 1)))
