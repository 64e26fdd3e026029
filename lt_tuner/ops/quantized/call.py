"""Describes calls to a linear product in any weight format, to `nvfp4_matmul` and to `nvfp4_dual_gemm`."""

from collections.abc import Sequence
from functools import partial
from math import prod

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.base import WeightFormat
from lt_tuner.formats.nvfp4 import codec
from lt_tuner.formats.nvfp4.arguments import NVFP4_OPTIONS, alpha_numbers, check_scale_shape, with_alphas
from lt_tuner.formats.operands import alphas_of, operand_specs
from lt_tuner.formats.spec import ALIGNMENT, DTYPE_NAMES, TORCH_DTYPES
from lt_tuner.formats.table import FORMATS, format_of
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.ops.call import Call, Function, Miss, Request, Tensors, fallback, in_shapes_of, named
from lt_tuner.ops.quantized.in_torch import product_in_torch
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import type_objection
from lt_tuner.problems.problem import FP4
from lt_tuner.problems.rules import quantized_problem
from lt_tuner.problems.spelling import parse_scale_layout
from lt_tuner.solvers.base import Bindings


def linear_request(x: torch.Tensor, weight: QuantizedWeight, bias: torch.Tensor | None) -> Request:
    function = _BY_FORMAT[weight.format][1 if weight.quantize_x else 0]  # Dynamo 2.11 takes no bool
    codes, scales = weight.codes, weight.scales
    tensors = (x, codes, scales) if bias is None else (x, codes, scales, bias)
    if not function.options:
        return function, (), tensors
    alphas, with_alpha = with_alphas(tensors, weight.alpha)
    return function, (weight.scale_layout, *alphas), with_alpha


def _describe_linear(
    op: str, format: WeightFormat, tensors: Tensors, scale_layout: object = "plain", *alphas: object
) -> Call:
    """The tensors are x, the codes, their scales, any bias, and any alpha that is not a number."""
    layout = parse_scale_layout(scale_layout)
    has_bias = len(tensors) > 3 + sum(each is None for each in alphas)
    check_tensors("x weight scale bias", tensors)
    x, mode = tensors[0], format.check(tensors[1], tensors[2], layout)
    check_together(op, tensors)
    *batches, n, k = shape = format.shape(tensors[1])
    if (dtype := DTYPE_NAMES.get(x.dtype, "")) not in format.spec.x_dtypes:
        raise InputError(f"{op} takes x in {' or '.join(format.spec.x_dtypes)}, not {x.dtype}")
    if x.shape[-1:] != (k,) or (batches and x.shape[:-2] != tuple(batches)):
        wanted = f"({batches[0]}, M, {k})" if batches else f"(..., {k})"
        raise InputError(f"weights of {shape} need x of {wanted}, not {tuple(x.shape)}")
    if has_bias and ((bias := tensors[3]).shape != (n,) or not bias.is_floating_point()):
        raise InputError(f"bias must be floating-point ({n},), not {bias.dtype} {tuple(bias.shape)}")
    sizes = prod(x.shape[len(batches) : -1]), n, k
    problem = quantized_problem(op, sizes, dtype, mode, prod(batches), has_bias, layout)
    return _call_of(problem, tensors, (*x.shape[:-1], n), alphas)


def _describe_gemm(
    op: str, names: Sequence[str], tensors: Tensors, scale_layout: object, *alphas: object
) -> Call:
    """The tensors are the NVFP4 matrices in `names`, their scales, and any alphas that are not numbers."""
    layout = parse_scale_layout(scale_layout)
    a, b, *others = matrices = list(map(codec.check_values, names, tensors))
    scales = [
        codec.check_scales(f"scale_{name}", each)
        for name, each in zip(names, tensors[len(names) :], strict=False)
    ]
    check_together(op, tensors)
    like_a = b.dim() == a.dim() and (b.shape[:-2], b.shape[-1]) == (a.shape[:-2], a.shape[-1])
    if a.dim() not in (2, 3) or not like_a or any(other.shape != b.shape for other in others):
        given = ", ".join(f"{name} {tuple(each.shape)}" for name, each in zip(names, matrices, strict=True))
        raise InputError(
            f"{given} are not (L, M, K/2) and (L, N, K/2); for batch-last tensors, permute(2, 0, 1)"
        )
    for name, scale, values in zip(names, scales, matrices, strict=True):
        check_scale_shape(f"scale_{name}", scale, values, layout)
    (*batches, m, half_k), n = a.shape, b.shape[-2]
    problem = quantized_problem(op, (m, n, 2 * half_k), FP4, "nvfp4", prod(batches), scale_layout=layout)
    return _call_of(problem, tensors, (*batches, m, n), alphas)


def _call_of(problem: Problem, tensors: Tensors, shape: tuple[int, ...], alphas: Sequence[object]) -> Call:
    specs, numbers = operand_specs(problem), alpha_numbers(alphas_of(problem), alphas, tensors)
    arrange = partial(in_shapes_of, specs, numbers)
    in_torch = fallback(partial(product_in_torch, problem, shape, arrange, numbers))
    if not prod(shape) * problem.k:
        return Call(**in_torch, problem=problem, untunable=Miss.EMPTY)
    if type_objection(problem.scale_mode, problem.dtype):
        return Call(**in_torch, untunable=Miss.UNSUPPORTED)
    given = named(specs, numbers, tensors)
    converted = [name for name in given if name == "bias" or name in alphas_of(problem)]
    batched = [name for name in given if name not in converted and problem.batch > 1]
    scales = format_of(problem).bound_scales(problem, given["scale_b"])
    bound = {"scale_b": scales} if scales else {}
    return Call(
        **in_torch,
        problem=problem,
        shape=shape,
        dtype=TORCH_DTYPES[problem.out_dtype],
        arrange=arrange,
        ready=all(
            name in bound or (_is_evenly_batched(each) if name in batched else each.is_contiguous())
            for name, each in given.items()
        )
        and all(given[name].dtype == specs[name].dtype for name in converted),
        worth_copying=True,
        bindings=Bindings(numbers, {name: given[name].stride(0) for name in batched}, bound),
    )


def _is_evenly_batched(tensor: torch.Tensor) -> bool:
    aligned = tensor.stride(0) * tensor.element_size() % ALIGNMENT == 0
    return tensor.is_contiguous() or (aligned and tensor[0].is_contiguous())


def _fake(dtype: torch.dtype | None, tensors: Tensors, *_: object) -> torch.Tensor:
    return tensors[0].new_empty((*tensors[0].shape[:-1], tensors[1].shape[-2]), dtype=dtype)


def _gemm(op: str, options: str, *names: str) -> Function:
    return Function(op, partial(_describe_gemm, op, names), options, partial(_fake, torch.float16))


# By the names of their operations.
LINEARS = {
    op: Function(
        op,
        partial(_describe_linear, op, each),
        NVFP4_OPTIONS * each.has_alpha,
        partial(_fake, None),
        row_places=lambda *_: (0,),
    )
    for each in FORMATS.values()
    for op in each.spec.ops
}
# The function that never rounds x, and the one that may.
_BY_FORMAT = {name: (LINEARS[each.spec.ops[-1]], LINEARS[each.spec.op]) for name, each in FORMATS.items()}
NVFP4_MATMUL = _gemm("nvfp4_matmul", NVFP4_OPTIONS, "a", "b")
NVFP4_DUAL_GEMM = _gemm("nvfp4_dual_gemm", f"{NVFP4_OPTIONS}, float? alpha2", "a", "b1", "b2")
