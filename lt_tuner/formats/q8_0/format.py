"""GGML's Q8_0 blocks, and the layout that the kernels read in their place.

A block has 32 weights in 34 bytes: fp16 `d`, and int8 codes. A weight is `d * code`. On the device the codes
are (N, K), and the scales (steps, N, 4) with zeros past the end of K. Repacking loses nothing.
"""

import torch
import torch.nn.functional as F

from lt_tuner.formats.base import STEP, Packed, Rows, Tensors, fill_scales
from lt_tuner.formats.ggml import GgmlFormat, halves_in
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.problem import ceil_div, round_up

BLOCK = 32
_LARGEST_CODE, _BLOCKS_A_STEP = 127, STEP // BLOCK


class Q8(GgmlFormat):
    decoder, bits, step_bytes = "Q8", 8, 136
    block_bytes, packed_dimensions, has_quantizer = 34, 2, True

    def packed_specs(self, n: int, k: int) -> tuple[Spec, Spec]:
        return Spec.dense((n, k), torch.uint8), Spec.dense(
            (ceil_div(k, STEP), n, _BLOCKS_A_STEP), torch.float16
        )

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return tuple(codes.shape)

    def chunk(self, codes: torch.Tensor, scales: torch.Tensor, rows: Rows, ks: slice) -> Tensors:
        first = ks.start // STEP
        return codes[rows, first * STEP : round_up(ks.stop, BLOCK)], scales[
            first : ceil_div(ks.stop, STEP), rows
        ]

    def repack(self, blocks: torch.Tensor) -> Tensors:
        d = halves_in(blocks[..., :2])
        return *_pack(blocks[..., 2:], d), (_LARGEST_CODE + 1) * d.float()

    def blocks_of(self, packed: Packed, rows: slice) -> torch.Tensor:
        return blocks_from(*_unpack(packed.codes[rows], packed.scales[:, rows]))

    def fit(self, weights: torch.Tensor) -> torch.Tensor:
        blocks = weights.unflatten(1, (-1, BLOCK))
        d = (blocks.abs().amax(-1, keepdim=True) / _LARGEST_CODE).half()
        codes = torch.where(d > 0, blocks / d, 0).round_().clamp_(-_LARGEST_CODE, _LARGEST_CODE)
        return blocks_from(codes.char(), d)

    def values(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        codes, d = _unpack(codes, scales)
        return codes.to(dtype).mul_(d).flatten(1)

    def test_chunk(self, values: torch.Tensor, exact: bool, generator: torch.Generator) -> Tensors:
        blocks = values.unflatten(1, (-1, BLOCK))
        sizes, gains = (blocks.new_empty((*blocks.shape[:2], 1)) for _ in range(2))
        fill_scales(sizes, 0.5, exact, generator)
        # Each block trades another power of two between its codes and its scale, so that all bits are used.
        gains.random_(0 if exact else 5, 6, generator=generator).exp2_()
        codes = (blocks * gains).round_().clamp_(-_LARGEST_CODE - 1, _LARGEST_CODE)
        return _pack(codes.char().view(torch.uint8), (sizes / gains).half())


def _swapped(codes: torch.Tensor) -> torch.Tensor:
    """Adds 128 and swaps the middle two of each four bytes, as decoder.cuh reads them; or undoes that."""
    return torch.unflatten(codes.flatten(1), 1, (-1, 2, 2)).mT.flatten(1) ^ 0x80


def _pack(codes: torch.Tensor, d: torch.Tensor) -> Tensors:
    scales = F.pad(d.flatten(1), (0, -d.shape[1] % _BLOCKS_A_STEP))
    return _swapped(codes), scales.unflatten(1, (-1, _BLOCKS_A_STEP)).transpose(0, 1)


def _unpack(codes: torch.Tensor, scales: torch.Tensor) -> Tensors:
    """Returns int8 codes (rows, blocks, 32) and their scales (rows, blocks, 1)."""
    blocks = _swapped(codes).view(torch.int8).unflatten(1, (-1, BLOCK))
    return blocks, scales.transpose(0, 1).flatten(1)[:, : blocks.shape[1], None]


def blocks_from(codes: torch.Tensor, d: torch.Tensor) -> torch.Tensor:
    """Joins signed bytes (rows, blocks, 32) and fp16 scales (rows, blocks, 1)."""
    return torch.cat(
        [d.clone(memory_format=torch.contiguous_format).view(torch.uint8), codes.view(torch.uint8)], -1
    )


FORMAT = Q8(FORMAT_SPECS["q8_0"])
