"""GGML's Q4_K blocks, and the layout that the kernels read in their place.

A block has 256 weights in 144 bytes: fp16 `d` and `dmin`, a 6-bit scale and min for each group of 32, and
the 4-bit codes. A weight is `d * scale * code - dmin * min`.

Repacked, it is `(code - 8) * scale + middle`, with both in fp16. Measured from the middle, neither term is
much larger than the weight, so rounding them, even to bf16, costs little more than rounding the weight.
"""

from typing import NamedTuple

import torch

from lt_tuner.formats.spec import Spec

NAME = "Q4_K"
BLOCK, BLOCK_BYTES, GROUP = 256, 144, 32
HEADER_BYTES = 16  # of a block, before its codes
MIDDLE_CODE = 8
STEP = 128


class Groups(NamedTuple):
    codes: torch.Tensor  # uint8 (rows, groups, 32)
    scales: torch.Tensor  # (rows, groups, 1)
    middles: torch.Tensor

    def weights(self, dtype: torch.dtype) -> torch.Tensor:
        return self.codes.to(dtype).sub_(MIDDLE_CODE).mul_(self.scales).add_(self.middles).flatten(1)

    def bounds(self) -> torch.Tensor:
        return MIDDLE_CODE * self.scales.abs() + self.middles.abs()


def read_blocks(blocks: torch.Tensor) -> Groups:
    """From bytes (rows, blocks, 144)."""
    d, dmin = (
        blocks[..., :4].clone(memory_format=torch.contiguous_format).view(torch.float16).float().split(1, -1)
    )
    first, second, third = blocks[..., 4:16].split(4, -1)
    scales = d * torch.cat([first & 63, third & 15 | first >> 6 << 4], -1)
    mins = dmin * torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1)
    pairs = blocks[..., 16:].unflatten(-1, (4, GROUP))
    codes = torch.stack([pairs & 15, pairs >> 4], -2).flatten(1, -2)
    return Groups(codes, *(each.flatten(1)[..., None] for each in (scales, MIDDLE_CODE * scales - mins)))


def write_blocks(
    d: torch.Tensor, dmin: torch.Tensor, scales: torch.Tensor, mins: torch.Tensor, codes: torch.Tensor
) -> torch.Tensor:
    """From fp16 (..., 1) twice, uint8 (..., 8) twice and uint8 (..., 8, 32), as bytes (..., 144)."""
    (low_scales, high_scales), (low_mins, high_mins) = scales.split(4, -1), mins.split(4, -1)
    fields = [
        torch.cat([d, dmin], -1).view(torch.uint8),
        low_scales | high_scales >> 4 << 6,
        low_mins | high_mins >> 4 << 6,
        high_scales & 15 | high_mins << 4,
    ]
    return with_codes(torch.cat(fields, -1), codes)


def with_codes(headers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """From bytes (..., 16) and uint8 (..., 8, 32), as bytes (..., 144)."""
    return torch.cat([headers, (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).flatten(-2)], -1)


def packed_specs(n: int, k: int) -> tuple[Spec, Spec]:
    """Of the codes' bytes and of the fp16 scales and middles. A step's rows lie together, with no padding."""
    return Spec.dense((k // STEP, n, STEP // 2), torch.uint8), Spec.dense(
        (k // STEP, n, 2 * STEP // GROUP), torch.float16
    )


def pack(groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """Each word of eight codes has the even ones first, which lets the kernels decode two at a time."""
    rows = len(groups.codes)
    nibbles = groups.codes.unflatten(-1, (-1, 4, 2)).mT.flatten(1)
    codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(rows, -1, STEP // 2)
    scales = torch.cat([groups.scales, groups.middles], -1).half().view(rows, codes.shape[1], -1)
    return codes.transpose(0, 1), scales.transpose(0, 1)


def unpack(codes: torch.Tensor, scales: torch.Tensor) -> Groups:
    """The inverse of `pack`, for any range of steps and rows."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).transpose(0, 1).flatten(1)
    in_order = nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1).unflatten(1, (-1, GROUP))
    return Groups(in_order, *scales.transpose(0, 1).flatten(1).unflatten(1, (-1, 2)).split(1, -1))
