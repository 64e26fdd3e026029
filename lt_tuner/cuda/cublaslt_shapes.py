"""The sizes behind cuBLASLt's tile and cluster numbers, which the library has no call to report."""

from functools import cache
from importlib.resources import files

_CLUSTERS = """
1x1 2x1 4x1 1x2 2x2 4x2 1x4 2x4 4x4 8x1 1x8 8x2 2x8 16x1 1x16 3x1 5x1 6x1 7x1 9x1 10x1 11x1 12x1 13x1 14x1
15x1 3x2 5x2 6x2 7x2 1x3 2x3 3x3 4x3 5x3 3x4 1x5 2x5 3x5 1x6 2x6 1x7 2x7 1x9 1x10 1x11 1x12 1x13 1x14 1x15
"""


@cache
def tiles() -> dict[int, tuple[int, int]]:
    """`cublasLtMatmulTile_t` -> rows and columns of the column-major output."""
    return _numbered(files(__package__).joinpath("cublaslt_tiles.txt").read_text(), first=1)


@cache
def clusters() -> dict[int, tuple[int, int]]:
    """`cublasLtClusterShape_t` -> blocks along those rows and columns. 0 lets the library choose."""
    return _numbered(_CLUSTERS, first=2)


def _numbered(text: str, first: int) -> dict[int, tuple[int, int]]:
    pairs = (word.split("x") for word in text.split())
    return {number: (int(rows), int(columns)) for number, (rows, columns) in enumerate(pairs, first)}
