"""NVFP4 weights, which kernels read as checkpoints store them."""

from collections.abc import Sequence

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats import e2m1, scale_tiles
from lt_tuner.formats.base import Packed, Rows, Tensors, WeightFormat, indices
from lt_tuner.formats.blocks import Ranges, row_ranges
from lt_tuner.formats.damage import check_unscaled, has_zero_scale, value_range
from lt_tuner.formats.nvfp4 import codec
from lt_tuner.formats.nvfp4.arguments import check_scale_shape
from lt_tuner.formats.nvfp4.codec import BLOCK, SCALE_DTYPE
from lt_tuner.formats.spec import Spec
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.problem import Problem, ceil_div


class Nvfp4(WeightFormat):
    """As in ModelOpt: bytes (N, K/2), e4m3 scales (N, K/16), and one fp32 scale that multiplies all."""

    decoder, bits, step_bytes, solver = "Nvfp4", 4, 72, "four_bit"
    stored = ("weight", "weight_scale", "weight_scale_2")
    has_alpha = has_quantizer = True

    def pack(self, *stored: torch.Tensor) -> Packed:
        codes, scales = codec.check_values("weight", stored[0]), codec.check_scales("weight_scale", stored[1])
        n, k = len(codes), 2 * codes.shape[-1]
        if codes.dim() != 2 or scales.shape != (n, k // BLOCK) or stored[2].numel() != 1:
            shapes = ", ".join(str(tuple(each.shape)) for each in stored)
            raise InputError(
                f"NVFP4 has weights (N, K/2), scales (N, K/16) and one global scale, not {shapes}"
            )
        return Packed(codes, scales, stored[2].float().reshape(()))

    def unpack(self, packed: Packed) -> Tensors:
        return packed.codes, packed.scales, torch.as_tensor(packed.alpha, device=packed.codes.device)

    def check_values(self, packed: Packed, keys: Sequence[str]) -> None:
        codes, bits = packed.codes, packed.scales.view(torch.uint8)
        if has_zero_scale(keys[2], torch.as_tensor(packed.alpha)):
            check_unscaled(keys[2], codes & 0x77)
        low, high = value_range(bits)
        if (low > 0 and high < 0x7F) or not has_zero_scale(keys[1], packed.scales.float()):
            return
        # ModelOpt divides by a scale that has underflowed, so each code of a tiny block is 0 or the largest.
        may_underflow = bool((bits & 0x7F).any())
        for rows in row_ranges(*codes.shape):
            blocks = codes[rows].unflatten(1, (-1, BLOCK // 2))[bits[rows] & 0x7F == 0]
            sizes = torch.stack([blocks & 7, blocks >> 4 & 7])
            check_unscaled(keys[1], sizes % 7 if may_underflow else sizes)

    def quantize(self, weights: torch.Tensor) -> Tensors:
        alpha = codec.alpha_for(float(torch.linalg.vector_norm(weights, torch.inf)))
        parts = [codec.quantize(weights[rows], alpha=alpha) for rows in row_ranges(*weights.shape)]
        codes, scales = torch.cat([each[0] for each in parts]), torch.cat([each[1] for each in parts])
        return codes, scales, codes.new_tensor(alpha, dtype=torch.float32)

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return *codes.shape[:-1], 2 * codes.shape[-1]

    def check(self, codes: torch.Tensor, scales: torch.Tensor, scale_layout: str) -> str:
        if (codes := codec.check_values("weight", codes)).dim() not in (2, 3):
            raise InputError(f"weight must be (N, K/2) or (L, N, K/2), not {tuple(codes.shape)}")
        check_scale_shape("scale", codec.check_scales("scale", scales), codes, scale_layout)
        return "nvfp4"

    def decode(self, packed: Packed, rows: Rows, ks: slice, dtype: torch.dtype) -> torch.Tensor:
        codes, raw = packed.codes, packed.scales.view(torch.uint8)
        columns = slice(ks.start // BLOCK, ceil_div(ks.stop, BLOCK))
        if packed.layout == "plain":
            raw = raw[..., rows, columns]
        else:
            down, across = indices(rows, raw.device), indices(columns, raw.device)
            places = scale_tiles.places(down[:, None], across, self.shape(codes)[-1] // BLOCK)
            raw = raw.flatten(codes.dim() - 2)[..., places]
        own = codes.view(torch.uint8)[..., rows, columns.start * BLOCK // 2 : columns.stop * BLOCK // 2]
        values = torch.unflatten(e2m1.unpack(own), -1, (-1, BLOCK)) * raw.view(SCALE_DTYPE).float()[..., None]
        return values.flatten(-2).to(dtype).narrow(-1, ks.start % BLOCK, ks.stop - ks.start)

    def specs(self, problem: Problem, rows: int) -> tuple[Spec, Spec]:
        count = codec.scale_count(rows, problem.k, problem.scale_layout)
        codes = Spec.dense((problem.batch, rows, problem.k // 2), torch.uint8)
        return codes, Spec.dense((problem.batch, count), SCALE_DTYPE)

    def as_given(
        self, codes: torch.Tensor, scales: torch.Tensor, layout: str, batches: slice | int
    ) -> Packed:
        if layout == "plain":
            scales = scales.reshape(*codes.shape[:-1], -1)
        return Packed(codes[batches], scales[batches], layout=layout)

    def write_test_data(
        self, packed: Packed, at: Ranges, values: torch.Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        packed.codes[at[0], at[1], at[2].start // 2 : at[2].stop // 2] = e2m1.pack(values)


FORMAT = Nvfp4(FORMAT_SPECS["nvfp4"])
