"""The NVFP4 GEMV's operands, test data, reference and solvers."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lt_tuner.formats.base import fill_scales
from lt_tuner.formats.blocks import Ranges
from lt_tuner.formats.spec import Spec
from lt_tuner.formats.table import format_of
from lt_tuner.ops.call import Request
from lt_tuner.ops.nvfp4_gemv.call import function_of
from lt_tuner.ops.nvfp4_gemv.solver import Nvfp4GemvSolver
from lt_tuner.ops.product import ProductOperation
from lt_tuner.ops.product_data import Data
from lt_tuner.problems.problem import Problem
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
        a, b = (format_of(problem).specs(problem, rows)[1] for rows in (problem.m, 1))
        return {"scale_a": a, "scale_b": b, "alpha": Spec.dense((), torch.float32)}

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        super().fill(problem, replace(data, unit=1.0), operands, generator)
        fill_scales(operands["scale_a"], 2.0, data.whole, generator)
        fill_scales(operands["scale_b"], 0.25, data.whole, generator)
        operands["alpha"].fill_(data.unit)

    def factor(self, problem: Problem, operands: Operands, side: str, at: Ranges) -> torch.Tensor:
        format, codes = format_of(problem), operands["a"] if side == "a" else operands["b"].mT
        packed = format.as_given(codes, operands[f"scale_{side}"], problem.scale_layout, at[0])
        values = format.decode(packed, at[1], at[2], torch.float64)
        return values if side == "a" else values * operands["alpha"]

    def example(self, problem: Problem, operands: Operands) -> Request:
        tensors = {**operands, "b": operands["b"][..., 0]}
        if problem.scale_layout == "plain":
            tensors["scale_a"] = operands["scale_a"].view(problem.batch, problem.m, -1)
        return self.functions[0], (problem.scale_layout, None), list(tensors.values())
