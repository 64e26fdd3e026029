"""The 128x4 tiles in which cuBLASLt stores MXFP8 and NVFP4 block scales."""

import torch

from lt_tuner.problems.problem import ceil_div
from lt_tuner.problems.scale_modes import tiled_size

TILE_ROWS = 128
TILE_COLUMNS = 4


def places(rows: torch.Tensor, columns: torch.Tensor, width: int) -> torch.Tensor:
    """Returns where the scales at these indices lie, in the tiles of a matrix with `width` columns."""
    tile_bytes = TILE_ROWS * TILE_COLUMNS
    down = (
        rows // TILE_ROWS * ceil_div(width, TILE_COLUMNS) * tile_bytes + rows % 32 * 16 + rows // 32 % 4 * 4
    )
    return down + (columns // TILE_COLUMNS * tile_bytes + columns % TILE_COLUMNS)


def tile(scales: torch.Tensor) -> torch.Tensor:
    """Lays one-byte scales (..., rows, columns) out as (..., tiled_size), padded with zero bytes."""
    *batch, rows, columns = scales.shape
    padded = torch.nn.functional.pad(
        scales.view(torch.uint8), (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS)
    )
    grid = padded.reshape(
        *batch, ceil_div(rows, TILE_ROWS), 4, 32, ceil_div(columns, TILE_COLUMNS), TILE_COLUMNS
    )
    return grid.transpose(-4, -2).reshape(*batch, tiled_size(rows, columns)).view(scales.dtype)


def untile(tiled: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Undoes `tile`."""
    batch = tiled.shape[:-1]
    down, across = ceil_div(rows, TILE_ROWS), ceil_div(columns, TILE_COLUMNS)
    grid = tiled.view(torch.uint8).reshape(*batch, down, across, 32, 4, TILE_COLUMNS).transpose(-4, -2)
    padded = grid.reshape(*batch, down * TILE_ROWS, across * TILE_COLUMNS)
    return padded[..., :rows, :columns].view(tiled.dtype)
