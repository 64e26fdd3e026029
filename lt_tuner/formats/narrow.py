"""The device layout of codes of 2 to 5 bits, which narrow.cuh describes.

The codes have the shape (N, bytes of a row), but in memory each step has all rows together, and the last step
may be shorter. The side words are (steps, N padded to four, words).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from lt_tuner.formats.base import STEP, Packed, Rows, Tensors
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.problem import ceil_div, round_up

LANE = 32  # values of a step that one lane has


class NarrowLayout(NamedTuple):
    bits: int
    scale_words: int  # of a row's step
    in_order: bool = False  # whether a register's nibbles are, or its halves have the even and the odd values

    @property
    def step_bytes(self) -> int:
        return self._code_bytes + 4 * round_up(self._side_words, 2)

    @property
    def _code_bytes(self) -> int:
        return self.bits // 2 * 32

    @property
    def _side_words(self) -> int:
        return self.bits % 2 * 4 + self.scale_words

    def specs(self, n: int, k: int) -> tuple[Spec, Spec]:
        side = ceil_div(k, STEP), round_up(n, 4), self._side_words
        return Spec.dense((n, k * self._code_bytes // STEP), torch.uint8), Spec.dense(side, torch.int32)

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return *codes.shape[:-1], codes.shape[-1] * STEP // self._code_bytes

    def scales(self, side: torch.Tensor) -> torch.Tensor:
        return side[..., self.bits % 2 * 4 :]

    def write(
        self, packed: Packed, rows: slice, ks: slice, codes: torch.Tensor, scales: torch.Tensor
    ) -> None:
        """Stores uint8 codes (rows, K) and int32 scales (rows, steps, words), from the start of a step on."""
        (whole, last, side), registers = self._parts(packed, ks), self._registers(codes)
        even = registers[..., : self.bits & ~1].contiguous().view(torch.uint8).flatten(1)
        count = whole.shape[1] * self._code_bytes
        whole[rows], last[rows] = even[:, :count].unflatten(1, whole.shape[1:]), even[:, count:]
        if self.bits % 2:
            scales = torch.cat([in_steps(registers[..., -1], 4), scales], -1)
        side[rows] = scales

    def read(self, packed: Packed, rows: Rows, ks: slice) -> Tensors:
        """Returns what `write` takes, for the steps that cover `ks`."""
        whole, last, side = (each[rows] for each in self._parts(packed, ks))
        registers = (
            torch.cat([whole.flatten(1), last], 1).view(torch.int32).unflatten(1, (-1, self.bits & ~1))
        )
        if self.bits % 2:
            registers = torch.cat([registers, side[..., :4].flatten(1)[:, : registers.shape[1], None]], -1)
        return self._codes(registers), self.scales(side)

    def _parts(self, packed: Packed, ks: slice) -> Tensors:
        """Views the codes of whole steps, those of a shorter last one, and the side words, each by row."""
        (n, width), size = packed.codes.shape, self._code_bytes
        steps, count = slice(ks.start // STEP, ceil_div(ks.stop, STEP)), width // size
        flat = packed.codes.reshape(-1)
        whole, last = (
            flat[: count * n * size].view(count, n, size),
            flat[count * n * size :].view(n, width % size),
        )
        side = packed.scales[steps, :n].transpose(0, 1)
        return whole[steps].transpose(0, 1), last if steps.stop > count else last[:, :0], side

    def _shifts(self, like: torch.Tensor) -> torch.Tensor:
        """Returns where each of a register's whole codes starts."""
        at = torch.arange(16 // self.bits * 2, dtype=torch.int32, device=like.device)
        return 4 * at if self.in_order else at // 2 * self.bits + at % 2 * 16

    def _registers(self, codes: torch.Tensor) -> torch.Tensor:
        lanes, shifts = codes.unflatten(1, (-1, LANE)).int(), self._shifts(codes)
        whole = lanes[..., : self.bits * len(shifts)].unflatten(-1, (self.bits, -1))
        registers: torch.Tensor = (whole << shifts).sum(-1, dtype=torch.int32)
        if self.bits % 2:
            even, odd = (lanes[..., -2:, None] >> _places(self.bits, codes) & 1).unbind(-2)
            registers |= even << 15 | odd << 31
        return registers

    def _codes(self, registers: torch.Tensor) -> torch.Tensor:
        lanes: torch.Tensor = (
            (registers[..., None] >> self._shifts(registers) & (1 << self.bits) - 1).flatten(-2).byte()
        )
        if self.bits % 2:
            spare = torch.stack([registers >> 15, registers >> 31], -2) & 1
            lanes = torch.cat([lanes, (spare << _places(self.bits, registers)).sum(-1).byte()], -1)
        return torch.flatten(lanes, 1)


def in_steps(values: torch.Tensor, count: int) -> torch.Tensor:
    """Cuts rows into steps of so many values, and pads the last with zeros."""
    return torch.unflatten(F.pad(values, (0, -values.shape[1] % count)), 1, (-1, count))


def bit_fields(words: torch.Tensor, bits: int, dim: int = -1) -> torch.Tensor:
    """Splits integers into their fields of so many bits, the lowest first, along a new dimension."""
    shifts = range(0, 8 * words.element_size(), bits)
    return torch.stack([words >> shift & (1 << bits) - 1 for shift in shifts], dim)


def joined_fields(fields: torch.Tensor, bits: int, dim: int = -1) -> torch.Tensor:
    """Undoes `bit_fields`."""
    shifted = [each << bits * at for at, each in enumerate(fields.unbind(dim))]
    return sum(shifted[1:], shifted[0])


def _places(count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)
