"""Scaled products whose exact result is worked out apart from the package's own reference."""

from typing import NamedTuple

import torch

from lt_tuner.formats import e2m1, scale_tiles
from tests.helpers import integers

MODES = ["tensor", "row", "1x128", "128x128", "mxfp8", "nvfp4"]


class ScaledCase(NamedTuple):
    tensors: tuple
    exact: torch.Tensor


def scaled_case(m, n, k, mode, device="cpu", dtypes=(torch.float8_e4m3fn,) * 2):
    along_k = {"tensor": k, "row": k, "mxfp8": 32, "nvfp4": 16}.get(mode, 128)

    def side(rows, down, dtype):
        values = integers(rows, k, dtype=torch.float32, device=device)
        grid = 2.0 ** torch.randint(-1, 2, (-(-rows // down), -(-k // along_k)), device=device)
        spread = grid.repeat_interleave(down, 0).repeat_interleave(along_k, 1)[:rows, :k]
        stored = e2m1.pack(values) if mode == "nvfp4" else values.to(dtype)
        return stored, grid, (values * spread).double()

    a, grid_a, real_a = side(m, m if mode == "tensor" else 1, dtypes[0])
    b, grid_b, real_b = side(n, {"tensor": n, "128x128": 128}.get(mode, 1), dtypes[1])
    if mode in ("mxfp8", "nvfp4"):
        dtype = torch.float8_e8m0fnu if mode == "mxfp8" else torch.float8_e4m3fn
        scales = [scale_tiles.tile(grid.to(dtype)) for grid in (grid_a, grid_b)]
    else:
        scales = [grid_a.t().contiguous().t(), grid_b.t() if mode == "128x128" else grid_b.t().contiguous()]
    return ScaledCase((a, b.t(), *scales), real_a @ real_b.t())
