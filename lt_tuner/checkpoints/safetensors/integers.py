"""Reads a matrix of packed whole numbers, as int4 or Q8_0 where those hold it exactly, or else widened.

AWQ packs codes (K, N) along N, in an order of its own. GPTQ packs them along K. Both have zeros and scales
as (groups, N), with the zeros packed along N. compressed-tensors has the transposes of GPTQ's tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import gcd, prod
from typing import Any

import torch

from lt_tuner.checkpoints.base import StoredWeight
from lt_tuner.checkpoints.safetensors.files import Unread, read
from lt_tuner.checkpoints.safetensors.scheme import Integers
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.formats.base import STEP
from lt_tuner.formats.blocks import slices
from lt_tuner.formats.int4.standard import GROUP_SIZES, MIDDLE_CODE, Groups, packed_words, unpacked_words
from lt_tuner.formats.narrow import LANE
from lt_tuner.formats.q8_0.format import blocks_from
from lt_tuner.problems.problem import ceil_div

_CPU = torch.device("cpu")
_ROWS_AT_ONCE = 2048  # a multiple of the codes in a word
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's outputs
_GPTQ_NAMES = ("qweight", "scales", "qzeros", "g_idx")
# The names of the codes, the scales, the zeros and each column's group.
PACKINGS = {
    **dict.fromkeys(("awq", "gptq", "gptqmodel", "gptq_v2"), _GPTQ_NAMES),
    "compressed-tensors": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
}


class PackedMatrix:
    """One layer's tensors, whose names, types and shapes have been checked against its (N, K)."""

    def __init__(
        self, members: Mapping[str, Unread], candidates: Sequence[Integers], shape: Sequence[int], title: str
    ) -> None:
        """`candidates` are the checkpoint's schemes, first the one that its settings give this layer."""
        (self.n, self.k), self._title, self._members = shape, title, members
        self._scheme = next((each for each in candidates if not self._misfit(each)), candidates[0])
        if misfit := self._misfit(self._scheme):
            raise InputError(misfit)
        self._names, self._size = PACKINGS[self._scheme.packing], self._scheme.group_size or self.k
        self.key, self.kind = members[self._names[0]].key, f"int{self._scheme.bits}"
        self.nbytes = sum(
            prod(members[name].shape) * size for name, size in zip(self._names, (4, 2), strict=False)
        )

    def stored(self) -> StoredWeight | None:
        """Returns the quantised weight, or None if no format holds it."""
        g_idx, is_one_group = self._g_idx(_CPU), self._size >= self.k
        if self.k % LANE or (self._size % LANE and not is_one_group):
            return None
        keys = tuple(self._members[name].key for name in self._names[:2])
        if self._scheme.bits == 8:
            scales = self._scales(_CPU)
            is_exact = (scales.half() == scales).all() and scales.abs().max() < 2**8
            is_centred = g_idx is None and (self._zeros(_CPU) == 128).all()
            return StoredWeight("q8_0", keys, self._as_q8_0) if is_exact and is_centred else None
        if g_idx is not None and (
            self._size not in GROUP_SIZES or (g_idx.sort()[0] != self._in_order(_CPU)).any()
        ):
            return None
        return StoredWeight("int4", keys, self._as_int4)

    def widened(self, dtype: torch.dtype) -> torch.Tensor:
        scales, zeros, g_idx = self._scales(_CPU).float(), self._zeros(_CPU), self._g_idx(_CPU)
        groups = self._in_order(_CPU) if g_idx is None else g_idx

        def decoded(rows: slice, codes: torch.Tensor) -> torch.Tensor:
            return ((codes.float() - zeros[rows][:, groups]) * scales[rows][:, groups]).to(dtype)

        return self._by_rows(_CPU, decoded)

    def _as_int4(self, device: torch.device) -> Sequence[Any]:
        scales, zeros = self._scales(device), self._zeros(device)
        if self._size < self.k and self._size not in GROUP_SIZES:
            scales, zeros = (self._regrouped(each, gcd(self._size, STEP)) for each in (scales, zeros))
        words = self._by_rows(device, lambda _, codes: packed_words(codes))
        return Groups.of(words, scales, None if (zeros == MIDDLE_CODE).all() else zeros, self._g_idx(device))

    def _as_q8_0(self, device: torch.device) -> Sequence[Any]:
        d = self._regrouped(self._scales(device), LANE).half()[..., None]
        return [
            self._by_rows(
                device, lambda rows, codes: blocks_from((codes ^ 128).unflatten(1, (-1, LANE)), d[rows])
            )
        ]

    def _regrouped(self, of_groups: torch.Tensor, size: int) -> torch.Tensor:
        return of_groups[:, self._in_order(of_groups.device)[::size]]

    def _in_order(self, device: torch.device) -> torch.Tensor:
        return torch.arange(self.k, device=device) // self._size

    def _by_rows(
        self, device: torch.device, convert: Callable[[slice, torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """Converts the uint8 codes of a few rows at a time."""
        words = self._read(0, device)

        def codes(rows: slice) -> torch.Tensor:
            if self._scheme.packing == "awq":
                return self._unpacked(words[:, rows.start // 8 : ceil_div(rows.stop, 8)]).T[
                    : rows.stop - rows.start
                ]
            return self._unpacked((words.T if self._names is _GPTQ_NAMES else words)[rows])[:, : self.k]

        return torch.cat([convert(rows, codes(rows)) for rows in slices(self.n, _ROWS_AT_ONCE)])

    def _unpacked(self, words: torch.Tensor) -> torch.Tensor:
        codes = unpacked_words(words, self._scheme.bits)
        return (
            codes.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)
            if self._scheme.packing == "awq"
            else codes
        )

    def _scales(self, device: torch.device) -> torch.Tensor:
        if not (scales := self._read(1, device)).isfinite().all():
            raise InputError(f"{self._said(1)} has a scale that is not finite")
        return scales.T if self._names is _GPTQ_NAMES else scales

    def _zeros(self, device: torch.device) -> torch.Tensor:
        """Returns uint8 (N, groups)."""
        packing, bits = self._scheme[:2]
        if self._names[2] not in self._members:
            return torch.full(
                (self.n, ceil_div(self.k, self._size)), 1 << bits - 1, dtype=torch.uint8, device=device
            )
        if (words := self._read(2, device)).dtype == torch.int8:  # as older compressed-tensors saved them
            return (words.int() + (1 << bits - 1)).byte()
        if packing == "gptqmodel":  # which took 1 from each zero by one subtraction, with any borrows
            words = words + (2**32 - 1) // (2**bits - 1)
        zeros = self._unpacked(words if self._names is _GPTQ_NAMES else words.T).T[: self.n]
        if packing == "gptq" and (zeros == 2**bits - 1).any():
            raise UnsupportedError(
                f"{self._said(2)} has a zero point that GPTQ's first format cannot hold, and that its "
                f"readers take for 0 or for {2**bits}: quantise it again, to gptq_v2"
            )
        return zeros + (packing == "gptq")

    def _g_idx(self, device: torch.device) -> torch.Tensor | None:
        """Returns each column's group, or None if the groups follow each other."""
        if self._names[3] not in self._members:
            return None
        g_idx = self._read(3, device)
        if (g_idx == self._in_order(device)).all() or (
            self._names is not _GPTQ_NAMES and (g_idx == -1).all()
        ):
            return None
        if not 0 <= g_idx.min() <= g_idx.max() < (count := ceil_div(self.k, self._size)):
            raise InputError(f"{self._said(3)} is damaged: it names groups beyond the {count} that there are")
        return g_idx

    def _said(self, index: int) -> str:
        return f"{self._members[self._names[index]].key!r} of {self._title}"

    def _read(self, index: int, device: torch.device) -> torch.Tensor:
        (tensor,) = read([self._members[self._names[index]]], device)
        return tensor

    def _misfit(self, scheme: Integers) -> str:
        """Says why the tensors are not those of the scheme, or else is empty."""
        n, k, names, members = self.n, self.k, PACKINGS[scheme.packing], self._members
        owner, groups = (
            next(iter(members.values())).key.rpartition(".")[0],
            ceil_div(k, scheme.group_size or k),
        )
        words = partial(ceil_div, divisor=32 // scheme.bits)
        if names is not _GPTQ_NAMES:
            is_unpacked = names[2] in members and members[names[2]].dtype == "I8"
            shapes = [[n, words(k)], [n, groups], [n if is_unpacked else words(n), groups], [k]]
        else:
            codes = [k, words(n)] if scheme.packing == "awq" else [words(k), n]
            # AutoRound fills the last group up.
            padded = [words(groups * (scheme.group_size or k)), n]
            codes = padded if names[0] in members and members[names[0]].shape == padded else codes
            is_unpacked, shapes = False, [codes, [groups, n], [groups, words(n)], [k]]
        types = ("I32",), ("F16", "BF16", "F32"), ("I8" if is_unpacked else "I32",), ("I32", "I64")
        needed = 2 if scheme.is_symmetric and names is not _GPTQ_NAMES else 3
        if absent := [f"{owner}.{name}" for name in names[:needed] if name not in members]:
            return f"{self._title} lacks {' and '.join(absent)}; that layer has {sorted(members)}"
        for name, shape, allowed in zip(names, shapes, types, strict=True):
            if (found := members.get(name)) and (found.shape != shape or found.dtype not in allowed):
                return (
                    f"{found.key!r} of {self._title} is {found.dtype} {found.shape}, where the config's "
                    f"{n}x{k} weights of {scheme.bits} bits in {groups} groups "
                    f"need {' or '.join(allowed)} {shape}"
                )
        return ""
