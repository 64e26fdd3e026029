"""The operation's operands, test data, reference and solvers."""

from collections.abc import Sequence

import torch

from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.operands import nvfp4_scales
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.blocks import Ranges
from lt_tuner.ops.call import Request
from lt_tuner.ops.nvfp4_gemv.call import function_of
from lt_tuner.ops.nvfp4_gemv.solver import Nvfp4GemvSolver
from lt_tuner.ops.product import ProductOperation, fill_scales
from lt_tuner.ops.product_data import Data
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.base import Operands, Solver


class Nvfp4Gemv(ProductOperation):
    """A product with N = 1, so `b` is the vector. A call whose alpha is a number leaves that operand off."""

    name = "nvfp4_gemv"

    def __init__(self, solvers: Sequence[Solver] = (Nvfp4GemvSolver(),)) -> None:
        super().__init__(solvers)
        self.functions = [function_of(self)]

    def rotated(self, problem: Problem) -> Sequence[str]:
        return ["a"]

    def arithmetic(self, problem: Problem) -> str | None:
        return None

    def scale_specs(self, problem: Problem) -> dict[str, Spec]:
        a, b = (
            Spec.dense(
                (problem.batch, nvfp4.scale_count(rows, problem.k, problem.scale_layout)), nvfp4.SCALE_DTYPE
            )
            for rows in (problem.m, 1)
        )
        return {"scale_a": a, "scale_b": b, "alpha": Spec.dense((), torch.float32)}

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        self.fill_matrices(problem, data, operands, generator, 1.0)
        fill_scales(operands["scale_a"], 2.0, data, generator)
        fill_scales(operands["scale_b"], 0.25, data, generator)
        operands["alpha"].fill_(data.unit)

    def factor(self, problem: Problem, operands: Operands, side: str, at: Ranges) -> torch.Tensor:
        batches, rows, ks = at
        columns = slice(ks.start // nvfp4.BLOCK, ceil_div(ks.stop, nvfp4.BLOCK))
        scales = nvfp4_scales(problem, operands[f"scale_{side}"][batches], rows, columns)
        scales = scales.repeat_interleave(nvfp4.BLOCK, -1).narrow(
            -1, ks.start % nvfp4.BLOCK, ks.stop - ks.start
        )
        values = super().factor(problem, operands, side, at).mul_(scales)
        return values if side == "a" else values * operands["alpha"]

    def example(self, problem: Problem, operands: Operands) -> Request:
        tensors = {**operands, "b": operands["b"][..., 0]}
        if problem.scale_layout == "plain":
            tensors["scale_a"] = operands["scale_a"].view(problem.batch, problem.m, -1)
        return self.functions[0], (problem.scale_layout, None), list(tensors.values())
