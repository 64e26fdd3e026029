"""The scale tensors of each scale mode, shaped as `torch._scaled_mm` takes them."""

import torch

from lt_tuner.formats import scale_tiles
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.problem import ceil_div, round_up

_WHOLE = 2**62

# Scale mode -> the (rows, K) that one scale covers, in a and in b.T.
BLOCKS = {
    "tensor": ((_WHOLE, _WHOLE), (_WHOLE, _WHOLE)),
    "row": ((1, _WHOLE), (1, _WHOLE)),
    "1x128": ((1, 128), (1, 128)),
    "128x128": ((1, 128), (128, 128)),
    "mxfp8": ((1, 32), (1, 32)),
    "nvfp4": ((1, 16), (1, 16)),
}
TILED_DTYPES = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def grid_shapes(mode: str, m: int, n: int, k: int) -> list[tuple[int, int]]:
    """How many scales a and b.T have, down their rows and along K."""
    return [
        (ceil_div(rows, down), ceil_div(k, along))
        for rows, (down, along) in zip((m, n), BLOCKS[mode], strict=True)
    ]


def scale_specs(mode: str, m: int, n: int, k: int) -> tuple[Spec, Spec]:
    """The two scale tensors as cuBLASLt reads them."""
    grid_a, grid_b = grid_shapes(mode, m, n, k)
    if mode in TILED_DTYPES:
        size_a, size_b = scale_tiles.tiled_size(*grid_a), scale_tiles.tiled_size(*grid_b)
        return Spec.dense((size_a,), TILED_DTYPES[mode]), Spec.dense((size_b,), TILED_DTYPES[mode])
    rows_b, steps = grid_b
    strides_a = (1, grid_a[0]) if mode in ("1x128", "128x128") else (1, 1)
    strides_b = (1, round_up(steps, 4)) if mode == "128x128" else (rows_b, 1)
    return Spec(grid_a, strides_a, torch.float32), Spec((steps, rows_b), strides_b, torch.float32)


def grids(
    mode: str, m: int, n: int, k: int, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> list[torch.Tensor]:
    """Scales that are shaped as `scale_specs` says, as fp32 matrices of `grid_shapes`."""
    if mode not in TILED_DTYPES:
        return [scale_a, scale_b.t()]
    pairs = zip((scale_a, scale_b), grid_shapes(mode, m, n, k), strict=True)
    return [scale_tiles.untile(scale, *shape).float() for scale, shape in pairs]
