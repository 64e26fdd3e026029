"""Understands calls to `nvfp4_gemv`."""

from dataclasses import dataclass
from math import prod
from numbers import Real

import torch

from lt_tuner.dispatcher.call import Call, Tensors, is_ordinary
from lt_tuner.dispatcher.tallies import Miss
from lt_tuner.errors import InputError
from lt_tuner.formats import nvfp4
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems import Problem
from lt_tuner.problems.rules import nvfp4_gemv_problem
from lt_tuner.problems.spelling import parse_scale_layout
from lt_tuner.solvers.base import Extras

_OPERATION = OPERATIONS["nvfp4_gemv"]


def describe_nvfp4_gemv(tensors: Tensors, alpha: object, scale_layout: object) -> Call:
    """A fifth tensor is alpha."""
    layout = parse_scale_layout(scale_layout)
    a, x = nvfp4.check_values("a", tensors[0]), nvfp4.check_values("x", tensors[1])
    scales = nvfp4.check_scales("scale_a", tensors[2]), nvfp4.check_scales("scale_x", tensors[3])
    if not is_ordinary(tensors):
        places = sorted({str(tensor.device) for tensor in tensors})
        raise InputError(f"nvfp4_gemv takes dense tensors on one device; these are on {' and '.join(places)}")
    if a.dim() not in (2, 3) or x.shape != (*a.shape[:-2], a.shape[-1]):
        raise InputError(f"a {tuple(a.shape)} and x {tuple(x.shape)} are not (L, M, K/2) and (L, K/2)")
    batched, m, k = a.dim() == 3, a.shape[-2], 2 * a.shape[-1]
    problem = nvfp4_gemv_problem(m, k, len(a) if batched else 1, layout)
    check_scale_shape("scale_a", scales[0], a, layout)
    check_scale_shape("scale_x", scales[1], x, layout, is_vector=True)
    if not isinstance(alpha, Real) or any(
        each.numel() != 1 or not each.is_floating_point() for each in tensors[4:]
    ):
        raise InputError("alpha must be a number, or a floating-point tensor with one element")

    gemv = _Gemv(problem, tuple(a.shape[:-1]), float(alpha))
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


def check_scale_shape(
    name: str, scale: torch.Tensor, values: torch.Tensor, layout: str, is_vector: bool = False
) -> None:
    """`values` are bytes, with or without a batch."""
    k = 2 * values.shape[-1]
    if layout == "plain":
        wanted = (*values.shape[:-1], k // nvfp4.BLOCK)
        if scale.shape != wanted:
            raise InputError(
                f"plain {name} must be {wanted}, not {tuple(scale.shape)}; tiles need scale_layout='tiled'"
            )
        return
    *batch, rows = (*values.shape[:-1], 1) if is_vector else values.shape[:-1]
    wanted = (*batch, nvfp4.scale_count(rows, k, "tiled"))
    if scale.numel() != prod(wanted) or scale.shape[: len(batch)] != tuple(batch):
        raise InputError(f"tiled {name} must be {wanted} or fold into that, not {tuple(scale.shape)}")


@dataclass(frozen=True)
class _Gemv:
    """One call in plain torch."""

    problem: Problem
    shape: tuple[int, ...]
    alpha: float

    def arrange(self, *tensors: torch.Tensor) -> Tensors:
        specs = _OPERATION.operand_specs(self.problem)
        pairs = zip(tensors[:4], specs, strict=False)
        operands = [tensor.view(spec.dtype).reshape(spec.shape) for tensor, spec in pairs]
        return (*operands, *(alpha.reshape(()) for alpha in tensors[4:]))

    def in_float64(self, *tensors: torch.Tensor) -> torch.Tensor:
        operands = self.arrange(*tensors)
        alpha = operands[4].float() if len(operands) > 4 else torch.tensor(self.alpha, device="cpu").float()
        out = tensors[0].new_empty((self.problem.batch, self.problem.m, 1), dtype=torch.float16)
        _OPERATION.reference(self.problem, (*operands[:4], alpha), out)
        return out.view(self.shape)

    def of_nothing(self, *tensors: torch.Tensor) -> torch.Tensor:
        return tensors[0].new_zeros(self.shape, dtype=torch.float16)
