"""GGML's Q2_K blocks.

A block has 256 weights in 84 bytes: a nibble of scale and one of min for each group of 16, the codes, and
fp16 `d` and `dmin`. A weight is `d * scale * code - dmin * min`.
"""

from collections.abc import Sequence

import torch

from lt_tuner.formats.base import Tensors
from lt_tuner.formats.narrow_ggml import Fields, LargeBlocks, two_bit_bytes, two_bit_codes
from lt_tuner.problems.formats import FORMAT_SPECS


class Q2K(LargeBlocks):
    decoder, block_bytes, scale_at, own_bytes, group, largest = "Q2K", 84, 80, 2, 16, 15

    def parse(self, blocks: torch.Tensor) -> Fields:
        own, codes, shared = blocks.split([16, 64, 4], -1)
        return Fields(two_bit_codes(codes), own, shared)

    def serialize(self, fields: Fields) -> Sequence[torch.Tensor]:
        return fields.own, two_bit_bytes(fields.codes), fields.shared

    def integers(self, own: torch.Tensor) -> Tensors:
        return own & 15, own >> 4

    def own_of(self, scales: torch.Tensor, mins: torch.Tensor) -> torch.Tensor:
        return scales | mins << 4


FORMAT = Q2K(FORMAT_SPECS["q2k"])
