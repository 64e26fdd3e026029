"""GGML's Q4_K blocks.

A block has 256 weights in 144 bytes: fp16 `d` and `dmin`, a 6-bit scale and min for each group of 32, and
the 4-bit codes. A weight is `d * scale * code - dmin * min`.
"""

from typing import NamedTuple

import torch

from lt_tuner.formats.ggml import halves_in, nibble_bytes, nibbles_in, six_bit_bytes, six_bit_factors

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
    scales, mins = six_bit_factors(blocks[..., 4:16])
    scales, mins = d * scales, dmin * mins
    codes = nibbles_in(blocks[..., 16:].unflatten(-1, (4, GROUP))).flatten(1).unflatten(1, (-1, GROUP))
    return Groups(codes, *(each.flatten(1)[..., None] for each in (scales, MIDDLE_CODE * scales - mins)))


def write_blocks(
    d: torch.Tensor, dmin: torch.Tensor, scales: torch.Tensor, mins: torch.Tensor, codes: torch.Tensor
) -> torch.Tensor:
    """Joins fp16 (..., 1) twice, uint8 (..., 8) twice and uint8 (..., 8, 32) into bytes (..., 144)."""
    fields = torch.cat([d, dmin], -1).view(torch.uint8), six_bit_bytes(scales, mins)
    return with_codes(torch.cat(fields, -1), codes)


def with_codes(headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Joins headers (..., 16) and uint8 codes (..., 8, 32) into bytes (..., 144)."""
    return torch.cat([headers, nibble_bytes(codes.flatten(-2).unflatten(-1, (4, -1))).flatten(-2)], -1)
