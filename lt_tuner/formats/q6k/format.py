"""GGML's Q6_K blocks, and the layout that the kernels read in their place.

A block has 256 weights in 210 bytes: the codes' low four bits, their high two, an int8 scale for each group
of 16, and fp16 `d`. A weight is `d * scale * (code - 32)`. Repacking loses nothing.
"""

from typing import NamedTuple

import torch

from lt_tuner.formats.base import STEP, Packed, Tensors, fill_scales
from lt_tuner.formats.ggml import GgmlFormat, halves_in
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import FORMAT_SPECS

BLOCK, GROUP, MIDDLE_CODE = 256, 16, 32


class Groups(NamedTuple):
    codes: torch.Tensor  # integers (rows, groups, 16)
    scales: torch.Tensor  # integers (rows, groups, 1)
    d: torch.Tensor  # fp16 (rows, groups, 1)


class Q6K(GgmlFormat):
    decoder, bits, step_bytes, solver = "Q6K", 6, 112, "four_bit"
    block_bytes, scale_at = 210, 208

    def packed_specs(self, n: int, k: int) -> tuple[Spec, Spec]:
        """Each two scales come with a copy of `d`."""
        return Spec.dense((k // STEP, n, 48), torch.int16), Spec.dense((k // STEP, n, 8), torch.int16)

    def repack(self, blocks: torch.Tensor) -> Tensors:
        low, high, scales, d = blocks.split([128, 64, 16, 2], -1)
        low, high = low.unflatten(-1, (2, 64)), high.unflatten(-1, (2, 32))
        tops = torch.cat([high >> shift & 3 for shift in (0, 2, 4, 6)], -1)
        codes = torch.cat([low & 15, low >> 4], -1) | tops << 4
        factors = scales.view(torch.int8), halves_in(d).expand_as(scales)
        in_groups = codes.flatten(1).unflatten(1, (-1, GROUP))
        groups = Groups(in_groups, *(each.flatten(1)[..., None] for each in factors))
        return *_pack(groups), MIDDLE_CODE * groups.d.float() * groups.scales

    def blocks_of(self, packed: Packed, rows: slice) -> torch.Tensor:
        groups = _unpack(packed.codes[:, rows], packed.scales[:, rows])
        codes = groups.codes.byte().flatten(1).unflatten(1, (-1, 2, 4, 32))
        low, high = codes & 15, (codes >> 4).unbind(-2)
        fields = [
            (low[..., :2, :] | low[..., 2:, :] << 4).flatten(2),
            (high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6).flatten(2),
            groups.scales.char().view(torch.uint8).flatten(1).unflatten(1, (-1, BLOCK // GROUP)),
            groups.d[:, :: BLOCK // GROUP].clone(memory_format=torch.contiguous_format).view(torch.uint8),
        ]
        return torch.cat(fields, -1)

    def values(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        groups = _unpack(codes, scales)
        return groups.codes.to(dtype).sub_(MIDDLE_CODE).mul_(groups.d.to(dtype) * groups.scales).flatten(1)

    def test_chunk(self, values: torch.Tensor, exact: bool, generator: torch.Generator) -> Tensors:
        values = values.unflatten(1, (-1, BLOCK // GROUP, GROUP))
        sizes, signs = (values.new_empty((*values.shape[:3], 1)) for _ in range(2))
        fill_scales(sizes, 0.5 if exact else 2**-4, exact, generator)
        signs.random_(2, generator=generator).mul_(2).sub_(1)
        # A size is d times an int8, and d takes another share of it in each block.
        d = 2 ** values.new_empty((*values.shape[:2], 1, 1)).random_(-6, 0, generator=generator)
        if not exact:
            values, d = values * 10, (1 + d) * 2**-10
        drawn = (values * signs + MIDDLE_CODE).round_().clamp_(0, 63)
        fields = drawn, (signs * sizes / d).trunc_(), d.half().expand_as(sizes)
        return _pack(Groups(*(each.flatten(1, 2) for each in fields)))

    def factors(self, scales: torch.Tensor) -> torch.Tensor:
        return scales.view(torch.float16)[..., 1::2]  # d


def _pack(groups: Groups) -> tuple[torch.Tensor, torch.Tensor]:
    """A group is three pairs of 16 bits, as decoder.cuh reads them. The thirds end a step's row."""
    steps = (-1, STEP // GROUP)
    a, b, c, d = groups.codes.short().unflatten(1, steps).unflatten(-1, (2, 4, 2)).unbind(-2)
    (c0, c1), (d0, d1) = c.unbind(-2), (d >> 4).unbind(-2)
    codes = [(a | b << 6 | d << 12).flatten(2), (c0 | c1 << 6 | d0 << 12 | d1 << 14).flatten(2)]
    both = groups.scales[:, 0::2].short() & 255 | groups.scales[:, 1::2].short() << 8
    scales = torch.cat([both, groups.d[:, 0::2].view(torch.int16)], -1).flatten(1).unflatten(1, steps)
    return torch.cat(codes, -1).transpose(0, 1), scales.transpose(0, 1)


def _unpack(codes: torch.Tensor, scales: torch.Tensor) -> Groups:
    """Undoes `_pack`, for any range of steps and rows."""
    own, third = (each.unflatten(-1, (8, -1, 2)) for each in codes.transpose(0, 1).split([32, 16], -1))
    shared, tops = (torch.cat([third >> bit for bit in bits], -2) for bits in ((0, 6), (8, 10)))
    values = torch.stack([own, own >> 6, shared, own >> 12 & 15 | tops & 48], -2) & 63
    both, d = scales.transpose(0, 1).flatten(1).unflatten(1, (-1, 2)).unbind(-1)
    return Groups(
        values.flatten(1).unflatten(1, (-1, GROUP)),
        torch.stack([both << 8 >> 8, both >> 8], -1).flatten(1)[..., None],
        torch.stack([d, d], -1).view(torch.float16).flatten(1)[..., None],
    )


FORMAT = Q6K(FORMAT_SPECS["q6k"])
