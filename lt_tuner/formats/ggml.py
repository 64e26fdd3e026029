"""What GGML's block formats share. Their standard tensor is the blocks, as N rows of bytes."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.base import STEP, Packed, Rows, Tensors, WeightFormat
from lt_tuner.formats.blocks import Ranges, row_ranges
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.problem import Problem, ceil_div

_LARGEST = torch.finfo(torch.float16).max


class GgmlFormat(WeightFormat):
    """By default the device layout is (K / STEP, N, ...), so that a step's rows lie together."""

    block_bytes: int
    packed_dimensions = 3  # of a matrix's codes
    scale_at = 0  # the byte of a block at which its fp16 scale starts
    largest_weight = 2**14  # so that a group's scale and offset stay within fp16
    is_rounded = True

    @abstractmethod
    def packed_specs(self, n: int, k: int) -> tuple[Spec, Spec]: ...

    @abstractmethod
    def repack(self, blocks: torch.Tensor) -> Tensors:
        """Converts bytes (rows, blocks, block_bytes) to a `chunk` and bounds on the weights' sizes."""

    @abstractmethod
    def blocks_of(self, packed: Packed, rows: slice) -> torch.Tensor:
        """Converts those rows back to bytes (rows, blocks, block_bytes)."""

    @abstractmethod
    def values(self, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Decodes a `chunk` to (rows, K)."""

    @abstractmethod
    def test_chunk(self, values: torch.Tensor, exact: bool, generator: torch.Generator) -> Tensors:
        """Encodes values (rows, K) as a `chunk`, for `write_test_data`."""

    def fit(self, weights: torch.Tensor) -> torch.Tensor:
        """Quantises fp32 weights (rows, K) to bytes (rows, blocks, block_bytes), if `has_quantizer`."""
        return super().quantize(weights)[0]

    def chunk(self, codes: torch.Tensor, scales: torch.Tensor, rows: Rows, ks: slice) -> Tensors:
        """Returns the codes and scales of those rows, for the whole steps that cover `ks`."""
        steps = slice(ks.start // STEP, ceil_div(ks.stop, STEP))
        return codes[steps, rows], scales[steps, rows]

    def write_chunk(self, packed: Packed, rows: slice, ks: slice, chunk: Sequence[torch.Tensor]) -> None:
        for target, own in zip(self.chunk(packed.codes, packed.scales, rows, ks), chunk, strict=True):
            target.copy_(own)

    def row_shape(self, k: int) -> tuple[int, ...]:
        return (k // self.spec.block * self.block_bytes,)

    def pack(self, *stored: torch.Tensor) -> Packed:
        (given,), size, block = stored, self.block_bytes, self.spec.block
        if given.dtype != torch.uint8:
            raise InputError(f"{self} blocks must be uint8, not {given.dtype}")
        rows = given.flatten(1) if given.shape[2:] == (size,) else given
        if rows.dim() != 2 or rows.shape[1] % size:
            raise InputError(
                f"{self} blocks must be (N, K / {block} * {size}), with K a multiple of {block}, "
                f"not {tuple(given.shape)}"
            )
        n, k = len(rows), rows.shape[1] // size * block
        codes, scales = (each.zeros(rows.device) for each in self.packed_specs(n, k))
        for part in row_ranges(n, k):
            *own, bounds = self.repack(rows[part].unflatten(1, (-1, size)))
            self._check_range(bounds)
            self.write_chunk(Packed(codes, scales), part, slice(0, k), own)
        return Packed(codes, scales)

    def unpack(self, packed: Packed) -> Tensors:
        n, k = self.shape(packed.codes)
        blocks = packed.codes.new_empty((n, k // self.spec.block, self.block_bytes), dtype=torch.uint8)
        for rows in row_ranges(n, k):
            blocks[rows] = self.blocks_of(packed, rows)
        return (blocks.view(n, *self.row_shape(k)),)

    def quantize(self, weights: torch.Tensor) -> Tensors:
        n, k = weights.shape
        blocks = weights.new_empty((n, k // self.spec.block, self.block_bytes), dtype=torch.uint8)
        for rows in row_ranges(n, k):
            self._check_range(values := weights[rows].float())
            blocks[rows] = self.fit(values)
        return (blocks.flatten(1),)

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return *codes.shape[:-3], codes.shape[-2], codes.shape[-3] * STEP

    def check(self, codes: torch.Tensor, scales: torch.Tensor, scale_layout: str) -> str:
        specs = self.packed_specs(*self.shape(codes)) if codes.dim() == self.packed_dimensions else ()
        if [(each.shape, each.dtype) for each in specs] != [
            (each.shape, each.dtype) for each in (codes, scales)
        ]:
            raise InputError(f"these are not the codes and scales that `from_stored` makes of {self} blocks")
        return super().check(codes, scales, scale_layout)

    def decode(self, packed: Packed, rows: Rows, ks: slice, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = self.chunk(packed.codes, packed.scales, rows, ks)
        return self.values(codes, scales, dtype).narrow(-1, ks.start % STEP, ks.stop - ks.start)

    def specs(self, problem: Problem, rows: int) -> tuple[Spec, Spec]:
        return self.packed_specs(rows, problem.k)

    def write_test_data(
        self, packed: Packed, at: Ranges, values: torch.Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        self.write_chunk(packed, at[1], at[2], self.test_chunk(values[0], exact, generator))

    def draw_test_scales(self, scales: torch.Tensor, exact: bool, generator: torch.Generator) -> None:
        pass

    def _check_range(self, values: torch.Tensor) -> None:
        if not (values.abs() <= _LARGEST).all():
            raise InputError(f"{self} weights must be finite and within fp16's range, and some are not")


def nibbles_in(fields: torch.Tensor) -> torch.Tensor:
    """Unpacks bytes whose low nibbles are the first half of their codes, and whose high ones the second."""
    return torch.cat([fields & 15, fields >> 4], -1)


def nibble_bytes(codes: torch.Tensor) -> torch.Tensor:
    """Undoes `nibbles_in`, for the low four bits of codes."""
    low, high = codes.chunk(2, -1)
    return low & 15 | high << 4


def six_bit_factors(fields: torch.Tensor) -> Tensors:
    """Unpacks the eight scales and the eight mins in 12 bytes of a K type's block."""
    first, second, third = fields.split(4, -1)
    scales = torch.cat([first & 63, third & 15 | first >> 6 << 4], -1)
    return scales, torch.cat([second & 63, third >> 4 | second >> 6 << 4], -1)


def six_bit_bytes(scales: torch.Tensor, mins: torch.Tensor) -> torch.Tensor:
    """Undoes `six_bit_factors`."""
    (low_scales, high_scales), (low_mins, high_mins) = scales.split(4, -1), mins.split(4, -1)
    fields = (
        low_scales | high_scales >> 4 << 6,
        low_mins | high_mins >> 4 << 6,
        high_scales & 15 | high_mins << 4,
    )
    return torch.cat(fields, -1)


def halves_in(fields: torch.Tensor) -> torch.Tensor:
    """Reads fp16 values from a slice of blocks, whose bytes need not be aligned."""
    return fields.clone(memory_format=torch.contiguous_format).view(torch.float16)
