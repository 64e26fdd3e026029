"""Q4_K's device layout, in which a weight is `(code - 8) * scale + middle`, with both in fp16.

Measured from the middle, neither term is much larger than the weight, so rounding them, even to bf16, costs
little more than rounding the weight.
"""

import torch

from lt_tuner.formats.base import STEP, Packed, Tensors, fill_scales
from lt_tuner.formats.ggml import GgmlFormat
from lt_tuner.formats.q4k.blocks import (
    BLOCK_BYTES,
    GROUP,
    HEADER_BYTES,
    MIDDLE_CODE,
    Groups,
    read_blocks,
    with_codes,
)
from lt_tuner.formats.q4k.fit import fit_blocks
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import FORMAT_SPECS


class Q4K(GgmlFormat):
    decoder, bits, step_bytes, solver = "Q4K", 4, 80, "four_bit"
    block_bytes, has_quantizer = BLOCK_BYTES, True

    def packed_specs(self, n: int, k: int) -> tuple[Spec, Spec]:
        codes = Spec.dense((k // STEP, n, STEP // 2), torch.uint8)
        return codes, Spec.dense((k // STEP, n, 2 * STEP // GROUP), torch.float16)

    def pack(self, *stored: torch.Tensor) -> Packed:
        # Repacking rounds the scales. Only `unpack` needs GGML's own, so they stay on the host.
        packed, blocks = super().pack(*stored), stored[0].flatten(1)
        headers = blocks.unflatten(1, (blocks.shape[1] // BLOCK_BYTES, BLOCK_BYTES))[..., :HEADER_BYTES]
        return packed._replace(extra=headers.contiguous().cpu().numpy().copy())

    def repack(self, blocks: torch.Tensor) -> Tensors:
        groups = read_blocks(blocks)
        return *_pack(groups), MIDDLE_CODE * groups.scales.abs() + groups.middles.abs()

    def blocks_of(self, packed: Packed, rows: slice) -> torch.Tensor:
        codes = _unpack(packed.codes[:, rows], packed.scales[:, rows]).codes
        return with_codes(codes.new_tensor(packed.extra[rows]), codes.unflatten(1, (-1, 8)))

    def fit(self, weights: torch.Tensor) -> torch.Tensor:
        return fit_blocks(weights)

    def values(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        groups = _unpack(codes, scales)
        return groups.codes.to(dtype).sub_(MIDDLE_CODE).mul_(groups.scales).add_(groups.middles).flatten(1)

    def test_chunk(self, values: torch.Tensor, exact: bool, generator: torch.Generator) -> Tensors:
        values = values.unflatten(1, (-1, GROUP))
        sizes, shifts = (values.new_empty((*values.shape[:2], 1)) for _ in range(2))
        fill_scales(sizes, 0.5 if exact else 0.25, exact, generator)
        shifts.random_(-4, 5, generator=generator)
        if not exact:
            values, shifts = (values * 2.5).round_(), shifts / 8
        drawn = (values + MIDDLE_CODE - shifts).round_().clamp_(0, 15).byte()
        return _pack(Groups(drawn, sizes, sizes * shifts))


def _pack(groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """Each word of eight codes has the even ones first, which lets the kernels decode two at a time."""
    rows = len(groups.codes)
    nibbles = groups.codes.unflatten(-1, (-1, 4, 2)).mT.flatten(1)
    codes = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(rows, -1, STEP // 2)
    scales = torch.cat([groups.scales, groups.middles], -1).half().view(rows, codes.shape[1], -1)
    return codes.transpose(0, 1), scales.transpose(0, 1)


def _unpack(codes: torch.Tensor, scales: torch.Tensor) -> Groups:
    """Undoes `_pack`, for any range of steps and rows."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).transpose(0, 1).flatten(1)
    in_order = nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1).unflatten(1, (-1, GROUP))
    return Groups(in_order, *scales.transpose(0, 1).flatten(1).unflatten(1, (-1, 2)).split(1, -1))


FORMAT = Q4K(FORMAT_SPECS["q4k"])
