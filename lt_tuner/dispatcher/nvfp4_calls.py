"""Understands calls to `nvfp4_gemv`."""

from dataclasses import dataclass

import torch

from lt_tuner.dispatcher.call import Call, Tensors
from lt_tuner.dispatcher.four_bit_arguments import (
    alpha_numbers,
    check_scale_shape,
    check_together,
    in_shapes_of,
)
from lt_tuner.dispatcher.tallies import Miss
from lt_tuner.errors import InputError
from lt_tuner.formats import nvfp4
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems import Problem
from lt_tuner.problems.four_bit import FP4, four_bit_problem
from lt_tuner.problems.spelling import parse_scale_layout
from lt_tuner.solvers.base import Extras

_OPERATION = OPERATIONS["nvfp4_gemv"]


def describe_nvfp4_gemv(tensors: Tensors, scale_layout: object, alpha: object) -> Call:
    """A fifth tensor is alpha."""
    layout = parse_scale_layout(scale_layout)
    a, x = nvfp4.check_values("a", tensors[0]), nvfp4.check_values("x", tensors[1])
    scales = nvfp4.check_scales("scale_a", tensors[2]), nvfp4.check_scales("scale_x", tensors[3])
    check_together("nvfp4_gemv", tensors)
    if a.dim() not in (2, 3) or x.shape != (*a.shape[:-2], a.shape[-1]):
        raise InputError(f"a {tuple(a.shape)} and x {tuple(x.shape)} are not (L, M, K/2) and (L, K/2)")
    batched, m, k = a.dim() == 3, a.shape[-2], 2 * a.shape[-1]
    problem = four_bit_problem("nvfp4_gemv", m, 1, k, FP4, len(a) if batched else 1, scale_layout=layout)
    check_scale_shape("scale_a", scales[0], a, layout)
    check_scale_shape("scale_x", scales[1], x, layout, is_vector=True)
    (number,) = alpha_numbers((alpha,), tensors[4:])

    gemv = _Gemv(problem, tuple(a.shape[:-1]), number)
    if not a.numel():
        return Call(through_torch=gemv.of_nothing, problem=problem, untunable=Miss.EMPTY)
    batches = [each if batched else each[None] for each in (a, x, *scales)]
    return Call(
        through_torch=gemv.in_float64,
        problem=problem,
        shape=gemv.shape,
        dtype=torch.float16,
        arrange=gemv.arrange,
        ready=all(each[0].is_contiguous() for each in batches)
        and all(each.dtype == torch.float32 for each in tensors[4:]),
        worth_copying=True,
        extras=Extras(
            (gemv.alpha,), tuple(each.stride(0) for each in batches) if problem.batch > 1 else None
        ),
    )


@dataclass(frozen=True)
class _Gemv:
    """One call in plain torch."""

    problem: Problem
    shape: tuple[int, ...]
    alpha: float | None  # None if it is among the tensors

    def arrange(self, *tensors: torch.Tensor) -> Tensors:
        return in_shapes_of(_OPERATION.operand_specs(self.problem), tensors)

    def in_float64(self, *tensors: torch.Tensor) -> torch.Tensor:
        operands = self.arrange(*tensors)
        alpha = operands[4].float() if self.alpha is None else torch.tensor(self.alpha, device="cpu").float()
        out = tensors[0].new_empty((self.problem.batch, self.problem.m, 1), dtype=torch.float16)
        _OPERATION.reference(self.problem, (*operands[:4], alpha), out)
        return out.view(self.shape)

    def of_nothing(self, *tensors: torch.Tensor) -> torch.Tensor:
        return tensors[0].new_zeros(self.shape, dtype=torch.float16)
