"""From a problem and its operands back to the public call that a user would make."""

from collections.abc import Callable
from functools import partial

import torch

from lt_tuner.dispatcher import four_bit_calls
from lt_tuner.dispatcher.call import Call, Tensors
from lt_tuner.dispatcher.cumsum_calls import describe_cumsum
from lt_tuner.dispatcher.four_bit_arguments import ON_DEVICE
from lt_tuner.dispatcher.matmul_calls import describe_linear, describe_matmul
from lt_tuner.dispatcher.nvfp4_calls import describe_nvfp4_gemv
from lt_tuner.dispatcher.scaled_calls import describe_scaled_matmul
from lt_tuner.formats.dtypes import TORCH_DTYPES
from lt_tuner.problems import Problem
from lt_tuner.problems.four_bit import Places

Example = tuple[Call, Tensors]


def example_of(problem: Problem, operands: Tensors) -> Example:
    """The call, and its tensors, which are views of `operands`. fp32 follows torch's TF32 switch."""
    return _EXAMPLES[problem.op](problem, operands)


def _matmul(problem: Problem, operands: Tensors) -> Example:
    a, b = _matrices(problem, operands)
    out_dtype = TORCH_DTYPES[problem.out_dtype]
    asked = None if out_dtype in (a.dtype, torch.int32) else out_dtype
    if problem.epilogue == "none" and problem.layout != "nt":
        return describe_matmul((a, b), asked), (a, b)
    tensors = (a, b.mT, *operands[2:])
    return describe_linear(tensors, problem.activation, asked), tensors


def _scaled_matmul(problem: Problem, operands: Tensors) -> Example:
    tensors = (*_matrices(problem, operands), *operands[2:])
    options = (problem.activation, TORCH_DTYPES[problem.out_dtype], problem.scale_mode, problem.fast_accum)
    return describe_scaled_matmul(tensors, *options), tensors


def _nvfp4_gemv(problem: Problem, operands: Tensors) -> Example:
    a, x, scale_a, scale_x, alpha = operands
    if problem.scale_layout == "plain":
        scale_a = scale_a.view(problem.batch, problem.m, -1)
    tensors = (a, x[..., 0], scale_a, scale_x, alpha)
    return describe_nvfp4_gemv(tensors, problem.scale_layout, ON_DEVICE), tensors


def _q4k_linear(problem: Problem, operands: Tensors) -> Example:
    return four_bit_calls.describe_q4k_linear(operands), operands


def _nvfp4_product(describe: Callable[..., Call], problem: Problem, operands: Tensors) -> Example:
    places, tensors = Places.of(problem), list(operands)
    if problem.scale_layout == "plain":
        for values, scales in places.scales.items():
            tensors[scales] = operands[scales].view(*operands[values].shape[:-1], -1)
    return describe(tensors, problem.scale_layout, *[ON_DEVICE] * len(places.alphas)), tensors


def _cumsum(problem: Problem, operands: Tensors) -> Example:
    return describe_cumsum(operands, 1, TORCH_DTYPES[problem.out_dtype]), operands


def _matrices(problem: Problem, operands: Tensors) -> Tensors:
    return [each[0] if problem.batch == 1 else each for each in operands[:2]]


_EXAMPLES: dict[str, Callable[[Problem, Tensors], Example]] = {
    "matmul": _matmul,
    "scaled_matmul": _scaled_matmul,
    "nvfp4_gemv": _nvfp4_gemv,
    "cumsum": _cumsum,
    "q4k_linear": _q4k_linear,
    "nvfp4_linear": partial(_nvfp4_product, four_bit_calls.describe_nvfp4_linear),
    "nvfp4_matmul": partial(_nvfp4_product, four_bit_calls.describe_nvfp4_matmul),
    "nvfp4_dual_gemm": partial(_nvfp4_product, four_bit_calls.describe_nvfp4_dual_gemm),
}
