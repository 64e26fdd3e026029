"""Grouped int4, in the layout of narrow.py. A weight is `scale * (code - zero)`.

The standard tensors are those of compressed-tensors. On the device, each group of a step has an fp32 scale
with its zero in the last four bits, which holds an fp16 or a bf16 scale exactly. A power of two, the alpha,
keeps those within fp16's range. Columns whose groups are scattered are sorted, and their order follows the
scales as further steps. The scale mode `q4_0` has only fp16 scales.
"""

from collections.abc import Sequence
from math import frexp
from typing import Any, NamedTuple

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.base import STEP, Packed, Rows, WeightFormat, fill_scales
from lt_tuner.formats.blocks import Ranges, row_ranges
from lt_tuner.formats.int4.fit import fit_groups
from lt_tuner.formats.int4.standard import MIDDLE_CODE, Groups, packed_words, unpacked_words
from lt_tuner.formats.narrow import LANE, NarrowLayout, in_steps
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import DESC_ACT, FORMAT_SPECS, FormatSpec
from lt_tuner.problems.problem import Problem, ceil_div

_HALF_SCALES = "q4_0"
_SCALE_BITS = 11  # the largest scale is just below this power of two, so that fp16 holds 15 times it


class Extra(NamedTuple):
    """What the standard tensors had that the device layout does not show."""

    group: int
    dtype: torch.dtype  # of the scales
    has_zeros: bool


class Int4(WeightFormat):
    bits = 4
    stored, optional = (
        ("weight_packed", "weight_scale", "weight_shape"),
        ("weight_zero_point", "weight_g_idx"),
    )
    has_alpha = has_quantizer = is_rounded = True
    largest_weight = 2**14

    def __init__(self, spec: FormatSpec, mode: str) -> None:
        super().__init__(spec)
        self._has_halves, self._has_order = mode == _HALF_SCALES, mode.endswith(DESC_ACT)
        self._group = LANE if self._has_halves else int(mode.removesuffix(DESC_ACT).removeprefix("g"))
        self._layout = NarrowLayout(4, 2 if self._has_halves else STEP // self._group)
        self.decoder = "Int4Half" if self._has_halves else f"Int4G{self._group}"
        self.step_bytes = self._layout.step_bytes

    def in_mode(self, scale_mode: str) -> "Int4":
        return _MODES[scale_mode]

    def pack(self, *stored: Any) -> Packed:
        groups = Groups.checked(*stored)
        return self._pack(groups, groups.order())

    def alike(self, matrices: Sequence[Packed]) -> Sequence[Packed]:
        """Gives all zero points or an order of columns, if any has those."""
        if len({(_of(each), each.extra) for each in matrices}) < 2:
            return matrices
        has_order = any(_of(each)._has_order for each in matrices)
        has_zeros = any(Extra(*each.extra).has_zeros for each in matrices)

        def repacked(packed: Packed) -> Packed:
            groups = Groups.checked(*self.unpack(packed))
            if has_order and groups.g_idx is None:
                groups = groups._replace(
                    g_idx=torch.arange(groups.shape[1], device=packed.codes.device) // groups.size
                )
            if has_zeros:
                groups = groups._replace(zeros=packed_words(groups.zero_codes().T).T)
            return self._pack(groups, None if groups.g_idx is None else groups.g_idx.argsort(stable=True))

        return list(map(repacked, matrices))

    def _pack(self, groups: Groups, order: torch.Tensor | None) -> Packed:
        (n, k), scales = groups.shape, groups.scales.float()
        largest = float(scales.abs().max()) if scales.numel() else 0
        has_halves = (groups.size, groups.scales.dtype) == (LANE, torch.float16) and largest < 2**_SCALE_BITS
        if has_halves and groups.zeros is None and order is None:
            own, alpha = _MODES[_HALF_SCALES], 1.0
        else:
            own = _MODES[f"g{min(groups.size, STEP)}{DESC_ACT * (order is not None)}"]
            alpha = 2.0 ** max(frexp(largest)[1] - _SCALE_BITS, -126)
        codes, side = (each.zeros(scales.device) for each in own._specs(n, k))
        packed = Packed(codes, side)
        zeros, repeats = groups.zero_codes(), groups.size // own._group
        for rows in row_ranges(n, k):
            codes = unpacked_words(groups.words[rows])
            factors = (
                each[rows].repeat_interleave(repeats, 1)[:, : ceil_div(k, own._group)]
                for each in (scales / alpha, zeros)
            )
            own._write(packed, rows, slice(0, k), codes if order is None else codes[:, order], *factors)
        if order is not None:
            own._order(packed).copy_(order)
        extra = Extra(groups.size, groups.scales.dtype, groups.zeros is not None)
        return packed._replace(alpha=scales.new_tensor(alpha), extra=tuple(extra))

    def unpack(self, packed: Packed) -> tuple[Any, ...]:
        own, extra, (n, k) = _of(packed), Extra(*packed.extra), self.shape(packed.codes)
        words = packed.scales.new_empty((n, k // 8), dtype=torch.int32)
        scales, zeros = (
            words.new_empty((n, ceil_div(k, extra.group)), dtype=each) for each in (extra.dtype, torch.uint8)
        )
        places = own._order(packed).argsort() if own._has_order else None
        for rows in row_ranges(n, k):
            codes, *factors = own._read(packed, rows, slice(0, k))
            words[rows] = packed_words(codes if places is None else codes[:, places])
            sizes, zeros[rows] = (
                each[:, :: extra.group // own._group][:, : zeros.shape[1]] for each in factors
            )
            scales[rows] = sizes * (1 if packed.alpha is None else packed.alpha)
        return Groups.of(
            words,
            scales,
            zeros if extra.has_zeros else None,
            None if places is None else places // extra.group,
        )

    def row_shape(self, k: int) -> tuple[int, ...]:
        return (k // 8,)

    def check_values(self, packed: Packed, keys: Sequence[str]) -> None:
        own, (n, k) = _of(packed), self.shape(packed.codes)
        if not (packed.scales[: ceil_div(k, STEP)] & ~(0 if own._has_halves else 15)).any():
            codes = own._read(packed, slice(0, min(n, 64)), slice(0, k))[0]
            if (codes != codes[:1, :1]).any():
                raise InputError(f"{keys[1]!r} has only scales of zero, for weights that differ")

    def quantize(self, weights: torch.Tensor) -> tuple[Any, ...]:
        (n, k), dtype = weights.shape, weights.dtype if weights.element_size() == 2 else torch.bfloat16
        size = next(
            each for each in (STEP, 64, LANE) if k % each == 0
        )  # other tools refuse a part of a group
        words = weights.new_empty((n, k // 8), dtype=torch.int32)
        scales, zeros = (weights.new_empty((n, k // size), dtype=each) for each in (dtype, torch.uint8))
        for rows in row_ranges(n, k):
            codes, scales[rows], zeros[rows] = fit_groups(
                weights[rows].float().unflatten(1, (-1, size)), dtype
            )
            words[rows] = packed_words(codes.flatten(1))
        return Groups.of(words, scales, zeros, None)

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return self._layout.shape(codes)

    def check(self, codes: torch.Tensor, scales: torch.Tensor, scale_layout: str) -> str:
        if codes.dim() == 2 and codes.dtype == torch.uint8 and codes.shape[1] % (LANE // 2) == 0:
            for mode, each in _MODES.items():
                spec = each._specs(*self.shape(codes))[1]
                if (spec.shape, spec.dtype) == (scales.shape, scales.dtype):
                    return mode
        raise InputError("these are not the codes and scales that `from_stored` makes of int4 weights")

    def decode(self, packed: Packed, rows: Rows, ks: slice, dtype: torch.dtype) -> torch.Tensor:
        own = _of(packed)
        codes, scales, zeros = own._read(
            packed, rows, slice(0, self.shape(packed.codes)[1]) if own._has_order else ks
        )
        values = (
            in_steps(codes, own._group).to(dtype)
            - zeros[:, : (count := ceil_div(codes.shape[1], own._group)), None]
        ) * scales[:, :count, None]
        if own._has_order:
            return values.flatten(1)[:, own._order(packed).argsort()[ks]].to(dtype)
        return values.flatten(1).narrow(1, ks.start % STEP, ks.stop - ks.start).to(dtype)

    def specs(self, problem: Problem, rows: int) -> tuple[Spec, Spec]:
        return _MODES[problem.scale_mode]._specs(rows, problem.k)

    def order_at(self, n: int, k: int) -> int:
        return self._layout.specs(n, k)[1].nbytes * self._has_order

    def write_test_data(
        self, packed: Packed, at: Ranges, values: torch.Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        own, (_, rows, ks) = _of(packed), at
        groups = in_steps(values[0] * (1 if exact else 2.5), own._group)
        scales = fill_scales(groups.new_empty(groups.shape[:2]), 0.5 if exact else 0.25, exact, generator)
        zeros = torch.empty_like(scales).random_(*(8, 9) if own._has_halves else (3, 13), generator=generator)
        codes = (groups + zeros[..., None]).round_().clamp_(0, 15).byte().flatten(1)[:, : values.shape[-1]]
        own._write(packed, rows, ks, codes, scales, zeros.byte())
        if own._has_order and rows.start == ks.start == 0:
            order = own._order(packed)
            order.copy_(torch.randperm(len(order), generator=generator, device=order.device))

    def draw_test_scales(self, scales: torch.Tensor, exact: bool, generator: torch.Generator) -> None:
        pass

    def scale_rows(self, packed: Packed, rows: slice, power: int) -> None:
        entries = packed.scales[: ceil_div(self.shape(packed.codes)[1], STEP), rows]
        entries.view(torch.float16 if _of(packed)._has_halves else torch.float32).mul_(2.0**power)

    def _specs(self, n: int, k: int) -> tuple[Spec, Spec]:
        codes, side = self._layout.specs(n, k)
        steps, rows, words = side.shape
        further = ceil_div(k, max(rows, 1) * words) * self._has_order
        return codes, Spec.dense(
            (steps + further, rows, 2 * words if self._has_halves else words),
            torch.int16 if self._has_halves else side.dtype,
        )

    def _order(self, packed: Packed) -> torch.Tensor:
        """Views the column of x that each of the device's columns multiplies."""
        k = self.shape(packed.codes)[1]
        return packed.scales[ceil_div(k, STEP) :].reshape(-1)[:k]

    def _write(
        self,
        packed: Packed,
        rows: slice,
        ks: slice,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor,
    ) -> None:
        if self._has_halves:
            entries = scales.half().view(torch.int16)
        else:
            entries = scales.contiguous().view(torch.int32) + 8 & ~15 | zeros
        self._layout.write(packed, rows, ks, codes, in_steps(entries, STEP // self._group))

    def _read(self, packed: Packed, rows: Rows, ks: slice) -> tuple[torch.Tensor, ...]:
        """Returns the codes, and each group's scale and zero, of the steps that cover `ks`."""
        codes, entries = self._layout.read(packed, rows, ks)
        entries = entries.flatten(1)
        if self._has_halves:
            return codes, entries.view(torch.float16).float(), torch.full_like(entries, MIDDLE_CODE)
        return codes, (entries & ~15).view(torch.float32), entries & 15


def scheme_of(packed: Packed) -> dict[str, Any]:
    """Returns compressed-tensors' settings for the weight's standard tensors."""
    extra = Extra(*packed.extra)
    is_grouped = extra.group < FORMAT.shape(packed.codes)[1]
    return {
        "num_bits": 4,
        "type": "int",
        "symmetric": not extra.has_zeros,
        "strategy": "group" if is_grouped else "channel",
        "group_size": extra.group if is_grouped else None,
        "actorder": "group" if _of(packed)._has_order else None,
    }


def _of(packed: Packed) -> Int4:
    return _MODES[FORMAT.check(packed.codes, packed.scales, "plain")]


_MODES = {mode: Int4(FORMAT_SPECS["int4"], mode) for mode in FORMAT_SPECS["int4"].scale_modes}
FORMAT = next(iter(_MODES.values()))
