"""Describes calls to `nvfp4_gemv`."""

from functools import partial

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_together
from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.nvfp4.arguments import NVFP4_OPTIONS, alpha_numbers, check_scale_shape
from lt_tuner.ops.base import Operation
from lt_tuner.ops.call import Call, Function, Miss, Tensors, in_shapes_of
from lt_tuner.problems.problem import FP4
from lt_tuner.problems.rules import quantized_problem
from lt_tuner.problems.spelling import parse_scale_layout
from lt_tuner.solvers.base import Bindings


def function_of(operation: Operation) -> Function:
    return Function(operation.name, partial(_describe, operation), NVFP4_OPTIONS, _fake)


def _fake(tensors: Tensors, *_: object) -> torch.Tensor:
    return tensors[0].new_empty(tensors[0].shape[:-1], dtype=torch.float16)


def _describe(operation: Operation, tensors: Tensors, scale_layout: object, alpha: object) -> Call:
    """Describes a call whose tensors are a, x, their scales, and any alpha that is not a number."""
    layout = parse_scale_layout(scale_layout)
    a, x = nvfp4.check_values("a", tensors[0]), nvfp4.check_values("x", tensors[1])
    scales = nvfp4.check_scales("scale_a", tensors[2]), nvfp4.check_scales("scale_x", tensors[3])
    check_together("nvfp4_gemv", tensors)
    if a.dim() not in (2, 3) or x.shape != (*a.shape[:-2], a.shape[-1]):
        raise InputError(f"a {tuple(a.shape)} and x {tuple(x.shape)} are not (L, M, K/2) and (L, K/2)")
    batched, m, k = a.dim() == 3, a.shape[-2], 2 * a.shape[-1]
    problem = quantized_problem(
        "nvfp4_gemv", (m, 1, k), FP4, "nvfp4", len(a) if batched else 1, scale_layout=layout
    )
    check_scale_shape("scale_a", scales[0], a, layout)
    check_scale_shape("scale_x", scales[1], x, layout, is_vector=True)
    specs = operation.operand_specs(problem)
    numbers = alpha_numbers(["alpha"], [alpha], tensors)
    shape = a.shape[:-1]
    arrange = partial(in_shapes_of, specs, numbers)

    def in_float64(*given: torch.Tensor) -> torch.Tensor:
        operands = arrange(*given)
        alpha = torch.tensor(numbers["alpha"], device="cpu") if numbers else operands["alpha"]
        out = given[0].new_empty((problem.batch, m, 1), dtype=torch.float16)
        operation.reference(problem, {**operands, "alpha": alpha.float()}, out)
        return out.view(shape)

    if not a.numel():
        return Call(through_torch=lambda *given: _fake(given).zero_(), problem=problem, untunable=Miss.EMPTY)
    batches = {
        name: each if batched else each[None] for name, each in zip(specs, (a, x, *scales), strict=False)
    }
    return Call(
        through_torch=in_float64,
        problem=problem,
        shape=tuple(shape),
        dtype=torch.float16,
        arrange=arrange,
        ready=all(each[0].is_contiguous() for each in batches.values())
        and (bool(numbers) or tensors[-1].dtype == torch.float32),
        worth_copying=True,
        bindings=Bindings(
            numbers, {name: each.stride(0) for name, each in batches.items() if problem.batch > 1}
        ),
    )
