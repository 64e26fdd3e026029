"""NVFP4 operands and their product, worked out with none of the package's code."""

import torch

from lt_tuner import nvfp4

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def decode(packed, scales):
    table = torch.tensor(
        MAGNITUDES + [-each for each in MAGNITUDES], dtype=torch.float64, device=packed.device
    )
    values = table[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]
    return values * scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, -1)


def gemv_operands(batch, m, k, device="cpu"):
    """Any bytes, and power-of-two scales, so that fp32 sums are exact."""
    shapes = [(batch, m), (batch,)]
    values = [torch.randint(0, 256, (*shape, k // 2), dtype=torch.uint8, device=device) for shape in shapes]
    scales = [
        torch.randint(1, 3, (*shape, k // 16), device=device).to(torch.float8_e4m3fn) for shape in shapes
    ]
    return *values, *scales


def tiled(a, x, scale_a, scale_x):
    return a, x, nvfp4.tile_scales(scale_a), nvfp4.tile_scales(scale_x[..., None, :])


def exact_gemv(a, x, scale_a, scale_x, alpha=1.0):
    return ((decode(a, scale_a) * decode(x, scale_x)[..., None, :]).sum(-1) * alpha).half()
