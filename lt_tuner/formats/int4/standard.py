"""int4's standard tensors, which are those of compressed-tensors' `pack-quantized` format."""

from typing import Any, NamedTuple

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.narrow import LANE, bit_fields, in_steps, joined_fields
from lt_tuner.problems.problem import ceil_div

MIDDLE_CODE = 8
GROUP_SIZES = tuple(LANE << bits for bits in range(26))


class Groups(NamedTuple):
    words: torch.Tensor  # int32 (N, K / 8)
    scales: torch.Tensor  # (N, groups)
    zeros: torch.Tensor | None  # int32 (N / 8, groups), packed along N. Without them each is 8
    g_idx: torch.Tensor | None  # each column's group, where they are scattered
    size: int  # a power of two, which is at least K if a row is one group

    @staticmethod
    def of(
        words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, g_idx: torch.Tensor | None
    ) -> tuple[Any, ...]:
        """Returns the standard tensors. `zeros` are not packed yet."""
        shape = torch.tensor([len(words), 8 * words.shape[1]], device=words.device)
        zero_words = None if zeros is None else packed_words(zeros.T).T.contiguous()
        return words, scales, shape, zero_words, None if g_idx is None else g_idx.int()

    @classmethod
    def checked(
        cls,
        words: torch.Tensor,
        scales: torch.Tensor,
        shape: torch.Tensor,
        zeros: torch.Tensor | None = None,
        g_idx: torch.Tensor | None = None,
    ) -> "Groups":
        if words.dtype != torch.int32 or words.dim() != 2 or words.shape[1] % (LANE // 8):
            raise InputError(
                f"weight_packed must be int32 (N, K / 8), with K a multiple of {LANE}, not {_said(words)}"
            )
        n, k = len(words), 8 * words.shape[1]
        if shape.tolist() != [n, k]:
            raise InputError(
                f"weight_shape must be {[n, k]}, as weight_packed has it, not {str(shape.tolist())[:60]}"
            )
        sizes = [each for each in GROUP_SIZES if scales.shape == (n, ceil_div(k, each))]
        if not (sizes and scales.is_floating_point() and scales.element_size() > 1):
            raise InputError(
                f"weights of {(n, k)} take floating-point scales (N, groups), with groups of a whole row or "
                f"of a power of two from {LANE}, not {_said(scales)}"
            )
        if not scales.float().isfinite().all():
            raise InputError("it has a scale that is not finite")
        if zeros is not None and (zeros.dtype, zeros.shape) != (
            torch.int32,
            wanted := (ceil_div(n, 8), scales.shape[1]),
        ):
            raise InputError(f"weight_zero_point must be int32 {wanted}, not {_said(zeros)}")
        if g_idx is not None and (g_idx.dtype not in (torch.int32, torch.int64) or g_idx.shape != (k,)):
            raise InputError(f"weight_g_idx must be int32 ({k},), not {_said(g_idx)}")
        return cls(words, scales, zeros, g_idx, sizes[0])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.words), 8 * self.words.shape[1]

    def zero_codes(self) -> torch.Tensor:
        """Returns the zeros as (N, groups)."""
        if self.zeros is None:
            return torch.full_like(self.scales, MIDDLE_CODE, dtype=torch.uint8)
        return unpacked_words(self.zeros.T).T[: len(self.words)]

    def order(self) -> torch.Tensor | None:
        """Returns the columns sorted by their groups, or None if they are so already."""
        if self.g_idx is None:
            return None
        groups, order = self.g_idx.sort(stable=True)
        if (groups != torch.arange(len(order), device=order.device) // self.size).any():
            raise InputError(f"its g_idx must give each group {self.size} columns, and the last the rest")
        return None if (groups == self.g_idx).all() else order


def unpacked_words(words: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Splits rows of int32 into uint8 codes, the lowest bits first."""
    return bit_fields(words.clone(memory_format=torch.contiguous_format).view(torch.uint8), bits).flatten(1)


def packed_words(codes: torch.Tensor) -> torch.Tensor:
    """Undoes `unpacked_words` for 4-bit codes, and pads each row with zeros."""
    pairs = in_steps(codes, 8).flatten(1).unflatten(1, (-1, 2))
    return joined_fields(pairs, 4).clone(memory_format=torch.contiguous_format).view(torch.int32)


def _said(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"
