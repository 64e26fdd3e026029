"""GGML's IQ4_XS blocks.

A block has 256 weights in 136 bytes: fp16 `d`, the top two bits and the low four of a scale for each group
of 32, and the codes. A weight is `d * (scale - 32)` times one of 16 levels.
"""

from collections.abc import Sequence

import torch

from lt_tuner.formats.ggml import nibble_bytes, nibbles_in
from lt_tuner.formats.narrow import bit_fields, joined_fields
from lt_tuner.formats.narrow_ggml import Fields, LargeBlocks
from lt_tuner.problems.formats import FORMAT_SPECS


class Iq4Xs(LargeBlocks):
    decoder, block_bytes, own_bytes, largest, is_iq4 = "Iq4Xs", 136, 1, 31, True

    def parse(self, blocks: torch.Tensor) -> Fields:
        d, high, low, codes = blocks.split([2, 2, 4, 128], -1)
        scales = bit_fields(low, 4).flatten(-2) | bit_fields(high, 2).flatten(-2) << 4
        return Fields(nibbles_in(codes.unflatten(-1, (8, -1))).flatten(-2), scales - 32, d)

    def serialize(self, fields: Fields) -> Sequence[torch.Tensor]:
        scales, codes = fields.own + 32, nibble_bytes(fields.codes.unflatten(-1, (8, -1))).flatten(-2)
        high = joined_fields(scales.unflatten(-1, (2, 4)) >> 4, 2)
        return fields.shared[..., :2], high, joined_fields(scales.unflatten(-1, (4, 2)) & 15, 4), codes


FORMAT = Iq4Xs(FORMAT_SPECS["iq4_xs"])
