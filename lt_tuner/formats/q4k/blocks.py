"""GGML's Q4_K blocks.

A block has 256 weights in 144 bytes: fp16 `d` and `dmin`, a 6-bit scale and min for each group of 32, and
the 4-bit codes. A weight is `d * scale * code - dmin * min`.
"""

from typing import NamedTuple

import torch

from lt_tuner.formats.ggml import halves_in

BLOCK, BLOCK_BYTES, GROUP = 256, 144, 32
HEADER_BYTES = 16  # of a block, before its codes
MIDDLE_CODE = 8


class Groups(NamedTuple):
    codes: torch.Tensor  # uint8 (rows, groups, 32)
    scales: torch.Tensor  # (rows, groups, 1)
    middles: torch.Tensor


def read_blocks(blocks: torch.Tensor) -> Groups:
    """Parses bytes (rows, blocks, 144)."""
    d, dmin = halves_in(blocks[..., :4]).float().split(1, -1)
    first, second, third = blocks[..., 4:16].split(4, -1)
    scales = d * torch.cat([first & 63, third & 15 | first >> 6 << 4], -1)
    mins = dmin * torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1)
    pairs = blocks[..., 16:].unflatten(-1, (4, GROUP))
    codes = torch.stack([pairs & 15, pairs >> 4], -2).flatten(1, -2)
    return Groups(codes, *(each.flatten(1)[..., None] for each in (scales, MIDDLE_CODE * scales - mins)))


def write_blocks(
    d: torch.Tensor, dmin: torch.Tensor, scales: torch.Tensor, mins: torch.Tensor, codes: torch.Tensor
) -> torch.Tensor:
    """Joins fp16 (..., 1) twice, uint8 (..., 8) twice and uint8 (..., 8, 32) into bytes (..., 144)."""
    (low_scales, high_scales), (low_mins, high_mins) = scales.split(4, -1), mins.split(4, -1)
    fields = [
        torch.cat([d, dmin], -1).view(torch.uint8),
        low_scales | high_scales >> 4 << 6,
        low_mins | high_mins >> 4 << 6,
        high_scales & 15 | high_mins << 4,
    ]
    return with_codes(torch.cat(fields, -1), codes)


def with_codes(headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Joins headers (..., 16) and uint8 codes (..., 8, 32) into bytes (..., 144)."""
    return torch.cat([headers, (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).flatten(-2)], -1)
