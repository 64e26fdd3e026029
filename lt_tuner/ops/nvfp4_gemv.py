"""alpha * (a @ x) for each batch, where both are NVFP4."""

from collections.abc import Sequence

import torch

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats import nvfp4
from lt_tuner.formats.four_bit import nvfp4_scales
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.product import A, ProductOperation, fill_scales
from lt_tuner.ops.product_data import Data
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.base import Operands, Solver
from lt_tuner.solvers.kernels.nvfp4_gemv import Nvfp4GemvSolver

SCALE_A, SCALE_X, ALPHA = 2, 3, 4


class Nvfp4Gemv(ProductOperation):
    """A product with N = 1. A call whose alpha is a plain number leaves that last operand off."""

    name = "nvfp4_gemv"

    def __init__(self, solvers: Sequence[Solver] = (Nvfp4GemvSolver(),)) -> None:
        super().__init__(solvers)

    def rotated(self, problem: Problem) -> Sequence[int]:
        return [A]

    def arithmetic(self, problem: Problem) -> str | None:
        return None

    def scale_specs(self, problem: Problem) -> tuple[Spec, ...]:
        counts = (nvfp4.scale_count(rows, problem.k, problem.scale_layout) for rows in (problem.m, 1))
        scales = (Spec.dense((problem.batch, count), nvfp4.SCALE_DTYPE) for count in counts)
        return (*scales, Spec.dense((), torch.float32))

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        self.fill_matrices(problem, data, operands, generator, 1.0)
        fill_scales(operands[SCALE_A], 2.0, data, generator)
        fill_scales(operands[SCALE_X], 0.25, data, generator)
        operands[ALPHA].fill_(data.unit)

    def factor(
        self, problem: Problem, operands: Operands, side: int, at: tuple[slice, slice, slice]
    ) -> torch.Tensor:
        batches, rows, ks = at
        columns = slice(ks.start // nvfp4.BLOCK, ceil_div(ks.stop, nvfp4.BLOCK))
        scales = nvfp4_scales(problem, operands[SCALE_A + side][batches], rows, columns)
        scales = scales.repeat_interleave(nvfp4.BLOCK, -1).narrow(
            -1, ks.start % nvfp4.BLOCK, ks.stop - ks.start
        )
        values = super().factor(problem, operands, side, at).mul_(scales)
        return values if side == A else values * operands[ALPHA]

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        raise UnsupportedError("torch has no NVFP4 gemv")
