"""GGML's Q3_K blocks.

A block has 256 weights in 110 bytes: the codes' top bits and low two, a 6-bit scale for each group of 16,
and fp16 `d`. A weight is `d * (scale - 32) * (code - 4)`.
"""

from collections.abc import Sequence

import torch

from lt_tuner.formats.ggml import nibble_bytes, nibbles_in
from lt_tuner.formats.narrow import bit_fields, joined_fields
from lt_tuner.formats.narrow_ggml import (
    Fields,
    LargeBlocks,
    top_bit_bytes,
    top_bits,
    two_bit_bytes,
    two_bit_codes,
)
from lt_tuner.problems.formats import FORMAT_SPECS


class Q3K(LargeBlocks):
    decoder, block_bytes, scale_at, own_bytes, group, zero, largest = "Q3K", 110, 108, 2, 16, 4, 31

    def parse(self, blocks: torch.Tensor) -> Fields:
        tops, codes, low, high, d = blocks.split([32, 64, 8, 4, 2], -1)
        scales = nibbles_in(low) | bit_fields(high, 2, -2).flatten(-2) << 4
        return Fields(two_bit_codes(codes) | top_bits(tops) << 2, scales - 32, d)

    def serialize(self, fields: Fields) -> Sequence[torch.Tensor]:
        codes, scales = fields.codes, fields.own + 32
        high = joined_fields(scales.unflatten(-1, (4, 4)) >> 4, 2, -2)
        return (
            top_bit_bytes(codes >> 2),
            two_bit_bytes(codes),
            nibble_bytes(scales),
            high,
            fields.shared[..., :2],
        )


FORMAT = Q3K(FORMAT_SPECS["q3k"])
