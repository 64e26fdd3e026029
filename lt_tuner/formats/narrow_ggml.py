"""GGML's types in the layout of narrow.py. Repacking only moves bits, so it loses nothing.

Their standard tensor is (N, blocks, bytes), by which a saved one tells its type.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from lt_tuner.formats.base import STEP, Packed, Rows, Tensors, fill_scales
from lt_tuner.formats.ggml import GgmlFormat, halves_in, nibble_bytes, nibbles_in
from lt_tuner.formats.narrow import LANE, NarrowLayout, bit_fields, in_steps, joined_fields
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import FormatSpec
from lt_tuner.problems.problem import ceil_div

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Fields(NamedTuple):
    """The bytes of blocks, each as (rows, blocks, bytes)."""

    codes: torch.Tensor
    own: torch.Tensor  # the scales of each 32 weights
    shared: torch.Tensor  # a large block's fp16 `d` and any `dmin`; a small block has none


class NarrowGgml(GgmlFormat):
    """A weight is `scale * level - min`, with both of a `group`. A code's level is itself less `zero`."""

    own_bytes: int
    packed_dimensions = 2
    group, zero = LANE, 0
    is_iq4 = False  # whether the levels are IQ4's table

    def __init__(self, spec: FormatSpec) -> None:
        super().__init__(spec)
        self.bits, self._has_shared = int(spec.dtype.removeprefix("int")), spec.block > LANE
        self._layout = NarrowLayout(self.bits, self.own_bytes + self._has_shared, self.is_iq4)
        self.step_bytes = self._layout.step_bytes

    @abstractmethod
    def parse(self, blocks: torch.Tensor) -> Fields: ...

    @abstractmethod
    def serialize(self, fields: Fields) -> Sequence[torch.Tensor]:
        """Returns the parts of the blocks, in their order."""

    @abstractmethod
    def group_factors(self, fields: Fields) -> Tensors:
        """Returns each group's fp32 scale and any min, as (rows, blocks, groups)."""

    @abstractmethod
    def nearest_fields(self, factors: Tensors, unit: float) -> Fields:
        """Encodes scales from `unit` to twice that, and mins, with no codes."""

    def row_shape(self, k: int) -> tuple[int, ...]:
        return k // self.spec.block, self.block_bytes

    def packed_specs(self, n: int, k: int) -> tuple[Spec, Spec]:
        return self._layout.specs(n, k)

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return self._layout.shape(codes)

    def chunk(self, codes: torch.Tensor, scales: torch.Tensor, rows: Rows, ks: slice) -> Tensors:
        return self._layout.read(Packed(codes, scales), rows, ks)

    def write_chunk(self, packed: Packed, rows: slice, ks: slice, chunk: Sequence[torch.Tensor]) -> None:
        self._layout.write(packed, rows, ks, *chunk)

    def repack(self, blocks: torch.Tensor) -> Tensors:
        scales, *mins = self.group_factors(fields := self.parse(blocks))
        ends = self._levels(blocks.new_tensor([0, (1 << self.bits) - 1])).view(2, 1, 1, 1)
        return *self._chunk_of(fields), scales * ends - sum(mins)

    def blocks_of(self, packed: Packed, rows: slice) -> torch.Tensor:
        codes, scales = self.chunk(packed.codes, packed.scales, rows, slice(0, self.shape(packed.codes)[1]))
        return torch.cat(tuple(self.serialize(self._fields_of(codes, scales, self.spec.block))), -1)

    def values(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        fields = self._fields_of(codes, scales, min(self.spec.block, STEP))
        sizes, *mins = (each[..., None] for each in self.group_factors(fields))
        weights: torch.Tensor = self._levels(fields.codes).unflatten(-1, (-1, self.group)) * sizes
        return (weights - mins[0] if mins else weights).flatten(1).to(dtype)

    def test_chunk(self, values: torch.Tensor, exact: bool, generator: torch.Generator) -> Tensors:
        groups = values.unflatten(1, (-1, self.spec.block // self.group, self.group))
        gain = 1 if exact else 32 if self.is_iq4 else 2 ** (self.bits - 2.5)
        sizes = fill_scales(groups.new_empty(groups.shape[:-1]), 0.5 / gain, exact, generator)
        dice, middle = torch.empty_like(sizes).uniform_(generator=generator), 1 << self.bits - 1
        if exact and self.is_iq4:
            # No level is zero, and most are large. So few groups count, and those have levels 1 and -10.
            sizes *= dice * (LANE + 100) < groups.square().sum(-1)
            places = torch.empty_like(sizes).random_(LANE, generator=generator)[..., None]
            groups = torch.where(torch.arange(LANE, device=values.device) == places, -10, 1)
        fields = self.nearest_fields((sizes, sizes * (middle - dice.round())), 0.5 / gain)
        scales, *mins = (each[..., None] for each in self.group_factors(fields))
        wanted = groups * gain + (mins[0] / scales if mins else 0)
        levels = self._levels(torch.arange(2 * middle, device=values.device))
        codes = torch.bucketize(wanted, (levels[1:] + levels[:-1]) / 2).byte()
        return self._chunk_of(fields._replace(codes=codes))

    def factors(self, scales: torch.Tensor) -> torch.Tensor:
        own = self._layout.scales(scales)
        return (own[..., -1:] if self._has_shared else own).view(torch.float16)

    def _levels(self, codes: torch.Tensor) -> torch.Tensor:
        if self.is_iq4:
            return torch.tensor(_IQ4_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]
        return codes.float() - self.zero

    def _chunk_of(self, fields: Fields) -> Tensors:
        side = in_steps(fields.own.flatten(1), 4 * self.own_bytes)
        if self._has_shared:  # each of a block's two steps has a copy
            shared = F.pad(fields.shared, (0, 4 - fields.shared.shape[-1]))
            side = torch.cat([side, shared.repeat_interleave(2, 1)], -1)
        return fields.codes.flatten(1), side.clone(memory_format=torch.contiguous_format).view(torch.int32)

    def _fields_of(self, codes: torch.Tensor, scales: torch.Tensor, block: int) -> Fields:
        """Undoes `_chunk_of`, in blocks of that size."""
        side, codes = (
            scales.clone(memory_format=torch.contiguous_format).view(torch.uint8),
            codes.unflatten(1, (-1, block)),
        )
        own = side[..., : 4 * self.own_bytes].flatten(1).unflatten(1, (-1, block // LANE * self.own_bytes))
        return Fields(
            codes, own[:, : codes.shape[1]], side[:, :: ceil_div(block, STEP), 4 * self.own_bytes :]
        )


class SmallBlocks(NarrowGgml):
    """A block is fp16 `d`, any fp16 `m`, which is minus the min, any fifth bits, and 32 nibbles."""

    def __init__(self, spec: FormatSpec, decoder: str, has_m: bool = False, is_iq4: bool = False) -> None:
        self.decoder, self.own_bytes, self.is_iq4 = decoder, 2 + 2 * has_m, is_iq4
        super().__init__(spec)
        self.block_bytes, self.zero = self.own_bytes + 4 * self.bits, 0 if has_m else 1 << self.bits - 1

    def parse(self, blocks: torch.Tensor) -> Fields:
        codes = nibbles_in(blocks[..., -16:])
        if self.bits == 5:
            codes |= bit_fields(blocks[..., self.own_bytes : -16], 1).flatten(-2) << 4
        return Fields(codes, blocks[..., : self.own_bytes], blocks[..., :0])

    def serialize(self, fields: Fields) -> Sequence[torch.Tensor]:
        fifths = [joined_fields(fields.codes.unflatten(-1, (4, 8)) >> 4, 1)] if self.bits == 5 else []
        return fields.own, *fifths, nibble_bytes(fields.codes)

    def group_factors(self, fields: Fields) -> Tensors:
        d, *m = halves_in(fields.own).float().split(1, -1)
        return d, *(-each for each in m)

    def nearest_fields(self, factors: Tensors, unit: float) -> Fields:
        own = torch.cat([factors[0], -factors[1]][: self.own_bytes // 2], -1)
        return Fields(own, own.half().view(torch.uint8), own[..., :0])


class LargeBlocks(NarrowGgml):
    """A block of 256 has whole numbers for each group, which multiply its `d` and any `dmin`."""

    largest: int  # of a group's scale

    def integers(self, own: torch.Tensor) -> Tensors:
        """Returns each group's whole scale, and any min."""
        return (own.view(torch.int8),)

    def own_of(self, scales: torch.Tensor, mins: torch.Tensor) -> torch.Tensor:
        """Undoes `integers`."""
        return scales

    def group_factors(self, fields: Fields) -> Tensors:
        units = halves_in(fields.shared).float().split(1, -1)
        return tuple(unit * each for unit, each in zip(units, self.integers(fields.own), strict=False))

    def nearest_fields(self, factors: Tensors, unit: float) -> Fields:
        d, dmin = 4 * unit / (self.largest + 1), unit
        own = self.own_of(
            *((each / size).round_().byte() for each, size in zip(factors, (d, dmin), strict=True))
        )
        shared = own.new_tensor([d, dmin], dtype=torch.float16).view(torch.uint8)
        return Fields(own, own, shared.expand(*own.shape[:2], 4))


def two_bit_codes(fields: torch.Tensor) -> torch.Tensor:
    """Unpacks the 64 bytes that hold the low two bits of a block's codes."""
    return bit_fields(fields.unflatten(-1, (2, LANE)), 2, -2).flatten(-3)


def two_bit_bytes(codes: torch.Tensor) -> torch.Tensor:
    return joined_fields(codes.unflatten(-1, (2, 4, LANE)) & 3, 2, -2).flatten(-2)


def top_bits(fields: torch.Tensor) -> torch.Tensor:
    """Unpacks the 32 bytes that hold the top bit of a block's codes."""
    return bit_fields(fields, 1, -2).flatten(-2)


def top_bit_bytes(bits: torch.Tensor) -> torch.Tensor:
    return joined_fields(bits.unflatten(-1, (8, LANE)), 1, -2)
