"""MXFP4, in the layout of narrow.py. A weight is an e2m1 code times the power of two of its 32.

The standard tensors are those of compressed-tensors: bytes (N, K/2), and exponents plus 127 as bytes
(N, K/32). On the device all exponents are raised until the largest is 254, and the alpha undoes that. Where
some are still too low for fp16, the scale mode is `mxfp4_wide`, whose kernels take only bf16.
"""

from collections.abc import Sequence

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats import e2m1
from lt_tuner.formats.base import STEP, Packed, Rows, Tensors, WeightFormat
from lt_tuner.formats.blocks import Ranges, row_ranges
from lt_tuner.formats.narrow import LANE, NarrowLayout, bit_fields, in_steps, joined_fields
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.problem import Problem

_LAYOUT = NarrowLayout(4, 1)
_BIAS, _TOP, _ONE = (
    127,
    254,
    245,
)  # the last is the device's exponent of a scale of 1, with the decoder's GAIN
_FP16_SPAN, _BF16_SPAN = 24, 100  # of exponents, over which all weights decode exactly
_NEGLIGIBLE = _BIAS - 60  # an exponent whose weights may be read as zeros
_MODES = dict(
    zip((torch.int32, torch.uint8), FORMAT_SPECS["mxfp4"].scale_modes, strict=True)
)  # by the scales' type


class Mxfp4(WeightFormat):
    decoder, bits, step_bytes = "Mxfp4", 4, _LAYOUT.step_bytes
    stored = ("weight_packed", "weight_scale")
    has_alpha = has_quantizer = True
    largest_weight = 2**50

    def pack(self, *stored: torch.Tensor) -> Packed:
        given, exponents = (each.view(torch.uint8) if each.element_size() == 1 else each for each in stored)
        kinds = given.dtype, exponents.dtype, given.dim(), exponents.dim()
        if kinds != (torch.uint8, torch.uint8, 2, 2) or given.shape != (
            len(exponents),
            exponents.shape[1] * LANE // 2,
        ):
            said = " and ".join(f"{each.dtype} {tuple(each.shape)}" for each in stored)
            raise InputError(f"MXFP4 has bytes of weights (N, K/2) and of scales (N, K/{LANE}), not {said}")
        (n, k), largest = (
            (len(given), 2 * given.shape[1]),
            int(exponents.max()) if exponents.numel() else _BIAS,
        )
        if largest > _TOP:
            raise InputError("it has a scale that is NaN")
        words, side = (each.zeros(given.device) for each in _LAYOUT.specs(n, k))
        packed, lowest = Packed(words, side), largest
        for rows in row_ranges(n, k):
            codes, own = bit_fields(given[rows], 4).flatten(1), exponents[rows]
            counts = (codes & 7).unflatten(1, (-1, LANE)).any(-1).bool() & (own > _NEGLIGIBLE)
            lowest = min(lowest, int(own.where(counts, _TOP).min()))
            _write(packed, rows, slice(0, k), codes, own + (_TOP - largest))
        if largest - lowest > _BF16_SPAN:
            raise InputError(
                f"its scales run from 2^{lowest - _BIAS} to 2^{largest - _BIAS}, "
                f"and may differ by at most 2^{_BF16_SPAN}"
            )
        scales = packed.scales.view(torch.uint8 if largest - lowest > _FP16_SPAN else torch.int32)
        return Packed(
            packed.codes,
            scales,
            given.new_tensor(2.0 ** (largest - _BIAS - _TOP + _ONE), dtype=torch.float32),
        )

    def unpack(self, packed: Packed) -> Tensors:
        (n, k), alpha = self.shape(packed.codes), torch.as_tensor(packed.alpha, device=packed.codes.device)
        given, exponents = packed.codes.new_empty(n, k // 2), packed.codes.new_empty(n, k // LANE)
        shift = torch.frexp(alpha.double()).exponent - 1 + _BIAS - _ONE
        for rows in row_ranges(n, k):
            codes, raised = _read(packed, rows, slice(0, k))
            given[rows], exponents[rows] = joined_fields(codes.unflatten(1, (-1, 2)), 4), raised.int() + shift
        return given, exponents

    def alike(self, matrices: Sequence[Packed]) -> Sequence[Packed]:
        dtype = max((each.scales.dtype for each in matrices), key=list(_MODES).index)
        return [each._replace(scales=each.scales.view(dtype)) for each in matrices]

    def quantize(self, weights: torch.Tensor) -> Tensors:
        """Gives each block the better of the two scales next to its largest weight."""
        n, k = weights.shape
        given, exponents = (weights.new_empty((n, k // each), dtype=torch.uint8) for each in (2, LANE))
        for rows in row_ranges(n, k):
            blocks = weights[rows].float().unflatten(1, (-1, LANE))
            if not (sizes := blocks.abs().amax(-1, keepdim=True)).max() <= self.largest_weight:
                raise InputError(f"{self} weights must be finite and at most {self.largest_weight:.5g}")
            low = (torch.frexp(sizes).exponent - 3).where(sizes > 0, -_BIAS).clamp_(min=1 - _BIAS)
            errors = [
                (e2m1.unpack(e2m1.pack(own := torch.ldexp(blocks, -low - more))) - own)
                .square()
                .sum(-1, keepdim=True)
                * 4**more
                for more in (0, 1)
            ]
            chosen = low + (errors[1] < errors[0])
            given[rows], exponents[rows] = (
                e2m1.pack(torch.ldexp(blocks, -chosen)).flatten(1),
                chosen[..., 0] + _BIAS,
            )
        return given, exponents

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return _LAYOUT.shape(codes)

    def check(self, codes: torch.Tensor, scales: torch.Tensor, scale_layout: str) -> str:
        is_matrix = codes.dim() == 2 and codes.dtype == torch.uint8 and codes.shape[1] % (LANE // 2) == 0
        if not (
            is_matrix
            and scales.dtype in _MODES
            and scales.shape == _side(len(codes), 2 * codes.shape[1], scales.dtype).shape
        ):
            raise InputError("these are not the codes and scales that `from_stored` makes of MXFP4 weights")
        return _MODES[scales.dtype]

    def decode(self, packed: Packed, rows: Rows, ks: slice, dtype: torch.dtype) -> torch.Tensor:
        codes, raised = _read(packed, rows, ks)
        values = e2m1.unpack(joined_fields(codes.unflatten(1, (-1, 2)), 4)).unflatten(1, (-1, LANE))
        scales = ((raised.int() - _ONE + _BIAS).clamp_(min=0) << 23).view(torch.float32)
        weights = torch.flatten(values * scales[..., None], 1)
        return weights.narrow(1, ks.start % STEP, ks.stop - ks.start).to(dtype)

    def specs(self, problem: Problem, rows: int) -> tuple[Spec, Spec]:
        dtype = next(dtype for dtype, mode in _MODES.items() if mode == problem.scale_mode)
        return _LAYOUT.specs(rows, problem.k)[0], _side(rows, problem.k, dtype)

    def write_test_data(
        self, packed: Packed, at: Ranges, values: torch.Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        codes = bit_fields(e2m1.pack(values[0]), 4).flatten(1)
        raised = codes.new_empty(len(codes), codes.shape[1] // LANE).random_(
            _ONE - 1, _ONE + 1, generator=generator
        )
        _write(packed, at[1], at[2], codes, raised)

    def draw_test_scales(self, scales: torch.Tensor, exact: bool, generator: torch.Generator) -> None:
        pass

    def scale_rows(self, packed: Packed, rows: slice, power: int) -> None:
        raised = packed.scales.view(torch.uint8)[:, rows]
        raised.copy_((raised.int() + power) * (raised > 0))  # the padding stays


def _side(n: int, k: int, dtype: torch.dtype) -> Spec:
    return Spec.dense((*_LAYOUT.specs(n, k)[1].shape[:2], 4 // dtype.itemsize), dtype)


def _write(packed: Packed, rows: slice, ks: slice, codes: torch.Tensor, raised: torch.Tensor) -> None:
    words = in_steps(raised, STEP // LANE).clone(memory_format=torch.contiguous_format)
    _LAYOUT.write(
        Packed(packed.codes, packed.scales.view(torch.int32)), rows, ks, codes, words.view(torch.int32)
    )


def _read(packed: Packed, rows: Rows, ks: slice) -> Tensors:
    """Returns the codes and the device's exponents, of the steps that cover `ks`."""
    codes, words = _LAYOUT.read(Packed(packed.codes, packed.scales.view(torch.int32)), rows, ks)
    raised = words.clone(memory_format=torch.contiguous_format).view(torch.uint8).flatten(1)
    return codes, raised[:, : codes.shape[1] // LANE]


FORMAT = Mxfp4(FORMAT_SPECS["mxfp4"])
