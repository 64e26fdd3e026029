"""The scales of each scale mode, shaped as `torch._scaled_mm` takes them, and which mode some scales mean."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from lt_tuner.problems.problem import FP4, ceil_div, round_up

_WHOLE = 2**62
_GRID_TYPES = ("fp32", "bf16", "fp16", "e8m0")

# Scale mode -> the (rows, K) that one scale covers, in a and in b.T.
BLOCKS = {
    "tensor": ((_WHOLE, _WHOLE), (_WHOLE, _WHOLE)),
    "row": ((1, _WHOLE), (1, _WHOLE)),
    "1x128": ((1, 128), (1, 128)),
    "128x128": ((1, 128), (128, 128)),
    "mxfp8": ((1, 32), (1, 32)),
    "nvfp4": ((1, 16), (1, 16)),
}

# The modes with a scale for each 128 of K.
BLOCKWISE = ("1x128", "128x128")
# The modes whose scales are bytes in 128x4 tiles -> their type.
TILED = {"mxfp8": "e8m0", "nvfp4": "fp8_e4m3"}
# The values of torch's `ScalingType` for a and for b -> scale mode.
RECIPES: dict[tuple[int, ...], str] = {
    (0, 0): "tensor",
    (1, 1): "row",
    (2, 2): "nvfp4",
    (3, 3): "mxfp8",
    (4, 4): "1x128",
    (4, 5): "128x128",
}

Sizes = tuple[int, int, int]


class Scale(NamedTuple):
    dtype: str  # or "bytes", which may hold any tiled scales
    shape: tuple[int, ...]


def grid_shapes(mode: str, sizes: Sizes) -> list[tuple[int, int]]:
    """Returns how many scales a and b.T have, down their rows and along K."""
    m, n, k = sizes
    return [
        (1 if down == _WHOLE else ceil_div(rows, down), 1 if along == _WHOLE else ceil_div(k, along))
        for rows, (down, along) in zip((m, n), BLOCKS[mode], strict=True)
    ]


def tiled_size(rows: int, columns: int) -> int:
    return round_up(rows, 128) * round_up(columns, 4)


def scales_of(mode: str, sizes: Sizes) -> list[Scale]:
    a, b = grid_shapes(mode, sizes)
    if mode in TILED:
        return [Scale(TILED[mode], (tiled_size(*grid),)) for grid in (a, b)]
    return [Scale("fp32", a), Scale("fp32", b[::-1])]


def modes_for(dtype: str) -> list[str]:
    return [mode for mode in BLOCKS if (mode == "nvfp4") == (dtype == FP4)]


def fitting_modes(modes: Sequence[str], sizes: Sizes, scale_a: Scale, scale_b: Scale) -> list[str]:
    """Returns the modes, among those given, that the scales fit, the simplest first."""
    wanted = {mode: scales_of(mode, sizes) for mode in modes}
    fitting = [mode for mode, (a, b) in wanted.items() if _fits(scale_a, a, None) and _fits(scale_b, b, mode)]
    if fitting or "row" not in wanted:
        return fitting
    # One scale may stand for all of a matrix's rows.
    (a, b), one = wanted["row"], Scale("fp32", (1, 1))
    fits_a = _fits(scale_a, a, None) or _fits(scale_a, one, None)
    return ["row"] if fits_a and (_fits(scale_b, b, "row") or _fits(scale_b, one, "row")) else []


def _fits(given: Scale, wanted: Scale, mode_of_b: str | None) -> bool:
    shape, count = given.shape, prod(given.shape)
    if len(wanted.shape) == 1:
        return given.dtype in (wanted.dtype, "bytes") and count == wanted.shape[0]
    if given.dtype not in _GRID_TYPES or not count:
        return given.dtype in _GRID_TYPES and not prod(wanted.shape)
    rows, columns = wanted.shape
    if mode_of_b is None:
        # a's leading dimensions fold into M, and its scales' fold alike.
        flat = columns == 1 and len(shape) <= 1
        return count == rows * columns and (flat or (len(shape) > 1 and shape[-1] == columns))
    padded = mode_of_b == "128x128" and shape == (round_up(rows, 4), columns)
    flat = rows == 1 and count == columns and (len(shape) <= 1 or columns == 1)
    return shape == wanted.shape or padded or flat
