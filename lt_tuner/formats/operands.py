"""The operands of a product with quantised weights: their names, and how they lie in memory.

`a` holds the tokens, and `b` the weights; the dual GEMM has `b2` too. Each may have a `scale_` and an
`alpha_` of its name. Alphas are last, since a call leaves off those that are numbers.
"""

import torch

from lt_tuner.formats.fp8.scale_grid import grid_specs
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.formats.table import format_of
from lt_tuner.problems.problem import FP4, FP8, Problem, bias_dtype


def weights_of(problem: Problem) -> tuple[str, ...]:
    return ("b", "b2") if problem.op == "nvfp4_dual_gemm" else ("b",)


def alphas_of(problem: Problem) -> list[str]:
    return [f"alpha_{name}" for name in weights_of(problem)] if format_of(problem).has_alpha else []


def matrices_of(problem: Problem) -> list[str]:
    """Returns the names of the weights' codes, and then of their scales."""
    return [*weights_of(problem), *(f"scale_{name}" for name in weights_of(problem))]


def operand_specs(problem: Problem) -> dict[str, Spec]:
    values = {"a": Spec.dense((problem.batch, problem.m, problem.k), TORCH_DTYPES[problem.dtype])}
    scales = {"scale_a": grid_specs(problem)["scale_a"]} if problem.dtype in FP8 else {}
    for name in (*["a"] * (problem.dtype == FP4), *weights_of(problem)):
        rows = problem.m if name == "a" else problem.n
        values[name], scales[f"scale_{name}"] = format_of(problem).specs(problem, rows)
    biases = {"bias": Spec.dense((problem.n,), TORCH_DTYPES[bias_dtype(problem)])} if problem.has_bias else {}
    return values | scales | biases | dict.fromkeys(alphas_of(problem), Spec.dense((), torch.float32))
