"""FP8 weights, which kernels read as checkpoints store them."""

from collections.abc import Sequence

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.base import STEP, Packed, Rows, Tensors, WeightFormat, indices
from lt_tuner.formats.blocks import Ranges, row_ranges
from lt_tuner.formats.damage import check_unscaled, has_zero_scale
from lt_tuner.formats.fp8.scale_grid import SCALE_DTYPES, grid_specs, other_grids
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.problem import Problem, ceil_div

_E4M3 = torch.float8_e4m3fn


class Fp8(WeightFormat):
    """e4m3 codes (N, K) or (E, N, K), times one scale, one for each row, or one for each 128x128 block."""

    decoder, bits, step_bytes, solver = "fp8_e4m3", 8, 136, "fp8"
    stored = ("weight", "weight_scale")
    has_quantizer = packs_stacks = scales_sums = True

    def pack(self, *stored: torch.Tensor) -> Packed:
        codes, scales = stored
        if codes.dim() == 3 and len(codes) and scales.shape[:1] == codes.shape[:1]:
            self.check(codes[0], scales[0], "plain")
            return Packed(codes, _grid(codes, scales).float())
        shapes = {"tensor": (), "row": (-1, 1), "128x128": scales.shape}
        return Packed(codes, scales.reshape(shapes[self.check(codes, scales, "plain")]).float())

    def unpack(self, packed: Packed) -> Tensors:
        return packed.codes, packed.scales

    def check_values(self, packed: Packed, keys: Sequence[str]) -> None:
        codes, k = packed.codes, packed.codes.shape[-1]
        if not codes.numel():
            return
        # e4m3's two NaNs are the largest byte with a sign, and the largest without.
        if (codes.view(torch.uint8).amax() == 0xFF) | (codes.view(torch.int8).amax() == 0x7F):
            raise InputError(f"{keys[0]!r} has codes that are NaN")
        if has_zero_scale(keys[1], packed.scales):
            unscaled = Packed(codes, packed.scales == 0)
            for rows in row_ranges(codes.shape[-2], codes.shape[:-2].numel() * k):
                check_unscaled(keys[1], self.decode(unscaled, rows, slice(0, k), torch.float32))

    def quantize(self, weights: torch.Tensor) -> Tensors:
        largest = torch.finfo(_E4M3).max
        sizes = torch.linalg.vector_norm(weights, torch.inf, 1, keepdim=True).float()
        scales = (sizes / largest).clamp_(min=torch.finfo().tiny)
        codes = weights.new_empty(weights.shape, dtype=_E4M3)
        for rows in row_ranges(*weights.shape):
            codes[rows] = (weights[rows] / scales[rows]).clamp_(-largest, largest)
        return codes, scales

    def shape(self, codes: torch.Tensor) -> tuple[int, ...]:
        return tuple(codes.shape)

    def check(self, codes: torch.Tensor, scales: torch.Tensor, scale_layout: str) -> str:
        if codes.dtype != _E4M3 or codes.dim() != 2:
            raise InputError(f"weight must be float8_e4m3fn (N, K), not {codes.dtype} {tuple(codes.shape)}")
        if scales.dtype not in SCALE_DTYPES:
            raise InputError(
                f"scale must be float32, bfloat16, float16 or float8_e8m0fnu, not {scales.dtype}"
            )
        n, k = codes.shape
        blocks = ceil_div(n, STEP), ceil_div(k, STEP)
        if scales.numel() == 1:
            return "tensor"
        if scales.shape in ((n,), (n, 1)):
            return "row"
        if scales.shape == blocks:
            return "128x128"
        raise InputError(
            f"weights of {(n, k)} take one scale, {(n,)} or {(n, 1)} for their rows, "
            f"or {blocks} for blocks of 128x128, not {tuple(scales.shape)}"
        )

    def decode(self, packed: Packed, rows: Rows, ks: slice, dtype: torch.dtype) -> torch.Tensor:
        codes, grid = packed.codes, _grid(packed.codes, packed.scales).float()
        down, along = (
            indices(part, grid.device) // (1 if count == size else STEP) % count
            for size, count, part in zip(codes.shape[-2:], grid.shape[-2:], (rows, ks), strict=True)
        )
        return codes[..., rows, ks].to(dtype) * grid[..., down[:, None], along]

    def specs(self, problem: Problem, rows: int) -> tuple[Spec, Spec]:
        codes = Spec.dense((problem.batch, rows, problem.k), TORCH_DTYPES[problem.dtype_b])
        return codes, grid_specs(problem)["scale_b"]

    def bound_scales(self, problem: Problem, scales: torch.Tensor) -> Spec | None:
        grid = scales.reshape(grid_specs(problem)["scale_b"].shape)  # always a view
        return other_grids(problem, scale_b=grid).get("scale_b")

    def as_given(
        self, codes: torch.Tensor, scales: torch.Tensor, layout: str, batches: slice | int
    ) -> Packed:
        return Packed(codes[0], scales)

    def write_test_data(
        self, packed: Packed, at: Ranges, values: torch.Tensor, exact: bool, generator: torch.Generator
    ) -> None:
        packed.codes[at] = values

    def scale_rows(self, packed: Packed, rows: slice, power: int) -> None:
        packed.codes[rows] = packed.codes[rows].float() * 2.0**power  # since rows may share a scale


def _grid(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Views the scales with as many dimensions as the codes have."""
    return scales.reshape((*scales.shape, 1, 1)[: codes.dim()])


FORMAT = Fp8(FORMAT_SPECS["fp8"])
