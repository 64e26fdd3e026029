"""GGML's Q5_K blocks.

A block has 256 weights in 176 bytes: fp16 `d` and `dmin`, a 6-bit scale and min for each group of 32, and
the codes' top bits and low nibbles. A weight is `d * scale * code - dmin * min`.
"""

from collections.abc import Sequence

import torch

from lt_tuner.formats.base import Tensors
from lt_tuner.formats.ggml import nibble_bytes, nibbles_in, six_bit_bytes, six_bit_factors
from lt_tuner.formats.narrow_ggml import Fields, LargeBlocks, top_bit_bytes, top_bits
from lt_tuner.problems.formats import FORMAT_SPECS


class Q5K(LargeBlocks):
    decoder, block_bytes, own_bytes, largest = "Q5K", 176, 2, 63

    def parse(self, blocks: torch.Tensor) -> Fields:
        shared, factors, tops, nibbles = blocks.split([4, 12, 32, 128], -1)
        codes = nibbles_in(nibbles.unflatten(-1, (4, -1))).flatten(-2) | top_bits(tops) << 4
        return Fields(codes, self.own_of(*six_bit_factors(factors)), shared)

    def serialize(self, fields: Fields) -> Sequence[torch.Tensor]:
        nibbles = nibble_bytes(fields.codes.unflatten(-1, (4, -1))).flatten(-2)
        return (
            fields.shared,
            six_bit_bytes(*self.integers(fields.own)),
            top_bit_bytes(fields.codes >> 4),
            nibbles,
        )

    def integers(self, own: torch.Tensor) -> Tensors:
        return own[..., 0::2], own[..., 1::2]

    def own_of(self, scales: torch.Tensor, mins: torch.Tensor) -> torch.Tensor:
        return torch.stack([scales, mins], -1).flatten(-2)


FORMAT = Q5K(FORMAT_SPECS["q5k"])
