"""The scaled GEMM's operands, test data, reference and solvers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.formats import scale_tiles
from lt_tuner.formats.base import fill_scales, indices
from lt_tuner.formats.blocks import Ranges
from lt_tuner.formats.fp8.scale_grid import grid_specs
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.formats.table import FORMATS
from lt_tuner.kernels.decoding_solver import DecodingSolver
from lt_tuner.kernels.fp8_cublaslt.fp8_operands import ROW_MULTIPLE
from lt_tuner.kernels.fp8_cublaslt.solver import Fp8CublasLtSolver
from lt_tuner.ops import scripts
from lt_tuner.ops.call import Request
from lt_tuner.ops.product import ProductOperation, activate, matrices
from lt_tuner.ops.product_data import Data
from lt_tuner.ops.scaled_matmul.aten import of_scaled_mm, of_scaled_mm_v2
from lt_tuner.ops.scaled_matmul.call import function_of, scaled_mm
from lt_tuner.problems.problem import Problem, bias_dtype, canonical_layout
from lt_tuner.problems.scale_modes import BLOCKS, TILED, grid_shapes, scales_of
from lt_tuner.solvers.base import Operands, Solver

_TILED_DTYPES = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
_CUBLASLT = Fp8CublasLtSolver()


class ScaledMatmul(ProductOperation):
    name = "scaled_matmul"
    spare_rows = ROW_MULTIPLE - 1

    def __init__(
        self, solvers: Sequence[Solver] = (_CUBLASLT, DecodingSolver(FORMATS["fp8"].solver, _CUBLASLT))
    ) -> None:
        super().__init__(solvers)
        self.functions = [function := function_of(self)]
        self.aten = {
            "_scaled_mm": partial(of_scaled_mm, function),
            "_scaled_mm_v2": partial(of_scaled_mm_v2, function),
        }

    def scale_specs(self, problem: Problem) -> dict[str, Spec]:
        """Returns the layouts in which cuBLASLt reads the scales."""
        mode = problem.scale_mode
        if mode in TILED:
            scales = scales_of(mode, (problem.m, problem.n, problem.k))
            a, b = (Spec.dense(scale.shape, _TILED_DTYPES[mode]) for scale in scales)
            return {"scale_a": a, "scale_b": b}
        grid_a, grid_b = grid_specs(problem).values()
        return {"scale_a": grid_a, "scale_b": Spec(grid_b.shape[::-1], grid_b.strides[::-1], grid_b.dtype)}

    def untuned_form(self, problem: Problem) -> Problem:
        is_nt = problem.layout == canonical_layout("nt", problem.m, problem.n, problem.k)
        return problem if is_nt else replace(problem, layout="nt")

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        super().fill(problem, replace(data, unit=1.0), operands, generator)
        fill_scales(operands["scale_a"], 2 * data.unit, data.whole, generator)
        fill_scales(operands["scale_b"], 0.25, data.whole, generator)

    def factor(self, problem: Problem, operands: Operands, side: str, at: Ranges) -> torch.Tensor:
        mode, scale, index = problem.scale_mode, operands[f"scale_{side}"], "ab".index(side)
        if mode in TILED:
            grid = scale_tiles.untile(scale, *grid_shapes(mode, (problem.m, problem.n, problem.k))[index])
        else:
            grid = scale if side == "a" else scale.t()
        rows, ks = (
            indices(part, grid.device) // size for part, size in zip(at[1:], BLOCKS[mode][index], strict=True)
        )
        return super().factor(problem, operands, side, at).mul_(grid.float()[rows[:, None], ks])

    def example(self, problem: Problem, operands: Operands) -> Request:
        a, b = matrices(problem, operands)
        options = problem.activation, TORCH_DTYPES[problem.out_dtype], problem.scale_mode, problem.fast_accum
        return self.functions[0], options, list({**operands, "a": a, "b": b}.values())

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        for a, b, result in zip(operands["a"], operands["b"], out, strict=True):
            scaled_mm(
                problem, a, b, operands["scale_a"], operands["scale_b"], operands.get("bias"), out=result
            )
        return activate(out, problem.activation)

    def script_lines(self, problem: Problem) -> list[str]:
        """Returns the script for one matrix of a batch. Tiled scales are all 1, so it needs no tiling."""
        lines, tiled = scripts.factors(problem, 1), problem.scale_mode in TILED
        scales = self.scale_specs(problem)
        for name, spec in scales.items():
            drawn = f"torch.empty_strided({spec.shape}, {spec.strides}).random_(1, 3)"
            lines.append(f"{name} = {f'torch.ones({spec.shape}).to({spec.dtype})' if tiled else drawn}")
        arguments = [scripts.cast("a", problem.dtype), scripts.cast("b", problem.dtype_b), *scales]
        if problem.dtype == "fp4_e2m1":
            lines.append("codes = [torch.tensor([12, 10, 0, 2, 4]).byte()[x.long() + 2] for x in (a, b.mT)]")
            lines.append(
                "packed = [(x[:, ::2] | x[:, 1::2] << 4).view(torch.float4_e2m1fn_x2) for x in codes]"
            )
            arguments[:2] = "packed[0]", "packed[1].mT"
        if problem.has_bias:
            lines.append(f"bias = draw({problem.n})")
            arguments.append(scripts.cast("bias", bias_dtype(problem)))
        arguments += [f"out_dtype={TORCH_DTYPES[problem.out_dtype]}", f"use_fast_accum={problem.fast_accum}"]
        lines.append(f"result = torch._scaled_mm({', '.join(arguments)})")
        sides = zip(("a", "b.mT"), ("scale_a", "scale_b.mT"), BLOCKS[problem.scale_mode], strict=True)
        for matrix, scale, (down, along) in () if tiled else sides:
            rows, ks = f"torch.arange(len({matrix}))[:, None]", f"torch.arange({problem.k})"
            at = f"{rows} // {min(down, max(problem.m, problem.n))}, {ks} // {min(along, problem.k)}"
            lines.append(f"{matrix}.mul_({scale}[{at}])")
        return [*lines, f"expected = a @ b{' + bias' * problem.has_bias}"]
