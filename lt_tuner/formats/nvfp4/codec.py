"""NVFP4: e2m1 values, two a byte, with an e4m3 scale for each 16 along the last dimension."""

from math import isfinite
from numbers import Real

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats import e2m1, scale_tiles
from lt_tuner.problems.scale_modes import tiled_size
from lt_tuner.problems.spelling import parse_scale_layout

BLOCK = 16
SCALE_DTYPE = torch.float8_e4m3fn
_LARGEST_SCALE = 448.0


def scale_count(rows: int, k: int, scale_layout: str) -> int:
    """Counts one matrix's scales, with the padding of any tiles."""
    return tiled_size(rows, k // BLOCK) if scale_layout == "tiled" else rows * (k // BLOCK)


def check_values(name: str, values: object) -> torch.Tensor:
    """Checks packed FP4 values, and returns them as bytes."""
    if not isinstance(values, torch.Tensor) or values.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise InputError(f"{name} must be a uint8 or float4_e2m1fn_x2 tensor, not {_kind(values)}")
    if not values.dim() or 2 * values.shape[-1] % BLOCK:
        raise InputError(
            f"K must be a multiple of 16, but {name} is {tuple(values.shape)}, at two values a byte"
        )
    return values.view(torch.uint8)


def check_scales(name: str, scales: object) -> torch.Tensor:
    """Checks block scales, and returns them as e4m3."""
    if not isinstance(scales, torch.Tensor) or scales.dtype not in (torch.uint8, SCALE_DTYPE):
        raise InputError(f"{name} must be a float8_e4m3fn or uint8 tensor, not {_kind(scales)}")
    return scales.view(SCALE_DTYPE)


def alpha_for(largest: float) -> float:
    """Returns the fp32 global scale that gives a value of that size the largest code and scale."""
    size = float(torch.tensor(largest) / e2m1.LARGEST)
    return max(float(torch.tensor(size / _LARGEST_SCALE)), torch.finfo().tiny) if size else 1.0


def quantize(values: torch.Tensor, *, alpha: float | None = None) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Quantises values (..., K) to bytes (..., K/2), plain scales (..., K/16) and a global `alpha`.

    A value is about its code times its scale times `alpha`, which by default suits the largest value.
    """
    if not isinstance(values, torch.Tensor) or not values.is_floating_point():
        raise InputError(f"only a floating-point tensor can be quantised, not {_kind(values)}")
    if not values.dim() or values.shape[-1] % BLOCK:
        raise InputError(
            f"the last dimension must be a multiple of 16, but the shape is {tuple(values.shape)}"
        )
    groups = values.detach().float().unflatten(-1, (values.shape[-1] // BLOCK, BLOCK))
    sizes = groups.abs().amax(-1)
    largest = float(sizes.max()) if sizes.numel() else 0.0
    if not isfinite(largest):
        raise InputError("NVFP4 cannot hold infinities or NaN")
    if alpha is None:
        alpha = alpha_for(largest)
    if not isinstance(alpha, int | float) or not 0 < alpha < float("inf"):
        raise InputError(f"alpha must be a positive number, not {alpha!r}")
    scales = (sizes / e2m1.LARGEST / alpha).clamp(max=_LARGEST_SCALE).to(SCALE_DTYPE)
    steps = scales.float().unsqueeze(-1)
    codes = torch.where(steps > 0, groups / alpha / steps, 0)
    return e2m1.pack(codes.flatten(-2)), scales, float(alpha)


def dequantize(
    values: torch.Tensor,
    scales: torch.Tensor,
    alpha: float | torch.Tensor = 1.0,
    *,
    scale_layout: str = "plain",
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Decodes bytes (..., K/2) to values (..., K). Tiled scales are for the last two dimensions."""
    values, scales = check_values("values", values), check_scales("scales", scales)
    if not isinstance(alpha, Real | torch.Tensor):
        raise InputError(f"alpha must be a number or a tensor, not {_kind(alpha)}")
    shape = (*values.shape[:-1], 2 * values.shape[-1] // BLOCK)
    if parse_scale_layout(scale_layout) == "tiled":
        scales = untile_scales(scales, *(1, *shape)[-2:])
        scales = scales if len(shape) > 1 else scales.squeeze(-2)
    if scales.shape != shape:
        raise InputError(f"values of {tuple(values.shape)} need scales of {shape}, not {tuple(scales.shape)}")
    return (e2m1.unpack(values) * scales.float().repeat_interleave(BLOCK, -1) * alpha).to(dtype)


def tile_scales(scales: torch.Tensor) -> torch.Tensor:
    """Lays plain scales (..., rows, K/16) out in 128x4 tiles, as (..., bytes). A vector is one row."""
    check_scales("scales", scales)
    return scale_tiles.tile(torch.atleast_2d(scales))


def untile_scales(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Turns tiled scales (..., bytes) into plain ones (..., rows, columns); `columns` is K/16."""
    check_scales("scales", scales)
    if min(rows, columns) < 0 or scales.shape[-1:] != (tiled_size(rows, columns),):
        raise InputError(
            f"tiles for {rows}x{columns} scales take {tiled_size(rows, columns)} bytes "
            f"along the last dimension, but the shape is {tuple(scales.shape)}"
        )
    return scale_tiles.untile(scales, rows, columns)


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
