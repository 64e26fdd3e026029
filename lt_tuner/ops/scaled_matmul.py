"""activation((a * scale_a) @ (b * scale_b) + bias), for FP8 and FP4 operands."""

from collections.abc import Sequence

import torch

from lt_tuner.errors import UnsupportedError, first_line
from lt_tuner.formats import scale_modes
from lt_tuner.formats.dtypes import TORCH_DTYPES
from lt_tuner.formats.spec import Spec
from lt_tuner.ops import scripts
from lt_tuner.ops.product import ProductOperation, activate, bias_of, fill_scales
from lt_tuner.ops.product_data import Data
from lt_tuner.problems.problem import Problem, bias_dtype, ceil_div
from lt_tuner.solvers.base import Operands, Solver
from lt_tuner.solvers.cublaslt import CublasLtSolver

SCALE_A, SCALE_B = 2, 3


class ScaledMatmul(ProductOperation):
    name = "scaled_matmul"

    def __init__(self, solvers: Sequence[Solver] = (CublasLtSolver(),)) -> None:
        super().__init__(solvers)

    def scale_specs(self, problem: Problem) -> tuple[Spec, ...]:
        return scale_modes.scale_specs(problem.scale_mode, problem.m, problem.n, problem.k)

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        self.fill_matrices(problem, data, operands, generator, 1.0)
        fill_scales(operands[SCALE_A], 2 * data.unit, data, generator)
        fill_scales(operands[SCALE_B], 0.25, data, generator)

    def factor(
        self, problem: Problem, operands: Operands, side: int, at: tuple[slice, slice, slice]
    ) -> torch.Tensor:
        grid = scale_modes.grids(
            problem.scale_mode, problem.m, problem.n, problem.k, operands[SCALE_A], operands[SCALE_B]
        )[side]
        rows, ks = (
            torch.arange(part.start, part.stop, device=grid.device) // size
            for part, size in zip(at[1:], scale_modes.BLOCKS[problem.scale_mode][side], strict=True)
        )
        return super().factor(problem, operands, side, at).mul_(grid[rows[:, None], ks])

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        a, b, scale_a, scale_b = operands[:4]
        for index in range(problem.batch):
            scaled_mm(problem, a[index], b[index], bias_of(problem, operands), scale_a, scale_b, out[index])
        return activate(out, problem.activation)

    def script_lines(self, problem: Problem) -> list[str]:
        """For one matrix of a batch. Scales in tiles are all 1, so that the script needs no word of tiles."""
        lines, tiled = scripts.factors(problem, 1), problem.scale_mode in scale_modes.TILED_DTYPES
        for name, spec in zip("ab", self.scale_specs(problem), strict=True):
            drawn = f"torch.empty_strided({spec.shape}, {spec.strides}).random_(1, 3)"
            lines.append(f"scale_{name} = {f'torch.ones({spec.shape}).to({spec.dtype})' if tiled else drawn}")
        arguments = [
            scripts.cast("a", problem.dtype),
            scripts.cast("b", problem.dtype_b),
            "scale_a",
            "scale_b",
        ]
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
        sides = zip(
            ("a", "b.mT"), ("scale_a", "scale_b.mT"), scale_modes.BLOCKS[problem.scale_mode], strict=True
        )
        for matrix, scale, (down, along) in () if tiled else sides:
            rows, ks = f"torch.arange(len({matrix}))[:, None]", f"torch.arange({problem.k})"
            at = f"{rows} // {min(down, max(problem.m, problem.n))}, {ks} // {min(along, problem.k)}"
            lines.append(f"{matrix}.mul_({scale}[{at}])")
        return [*lines, f"expected = a @ b{' + bias' * problem.has_bias}"]


def scaled_mm(
    problem: Problem,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`torch._scaled_mm` on one pair of matrices, with scales that are as their specs say."""
    if not a.is_cuda:
        raise UnsupportedError("torch's scaled product needs a GPU")
    if problem.scale_mode == "128x128" and ceil_div(problem.k, 128) % 4:
        # torch insists on unpadded scales, and hands them to cuBLASLt, which reads them as padded.
        raise UnsupportedError("torch's 128x128 scales need ceil(K / 128) to be a multiple of 4")
    if problem.dtype == "fp4_e2m1":
        a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2)
    try:
        if out is None:
            return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, problem.fast_accum)
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, out.dtype, problem.fast_accum, out=out)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"torch refuses it: {first_line(error)}") from None
