"""Understands calls to `q4k_linear`, `nvfp4_linear`, `nvfp4_matmul` and `nvfp4_dual_gemm`."""

from collections.abc import Sequence
from math import prod

import torch

from lt_tuner.dispatcher.call import Call, Tensors, check_tensors
from lt_tuner.dispatcher.four_bit_arguments import ON_DEVICE, alpha_numbers, check_scale_shape, check_together
from lt_tuner.dispatcher.four_bit_torch import TorchProduct
from lt_tuner.dispatcher.tallies import Miss
from lt_tuner.errors import InputError
from lt_tuner.formats import nvfp4, q4k
from lt_tuner.formats.dtypes import DTYPE_NAMES, TORCH_DTYPES
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.problems import Problem
from lt_tuner.problems.four_bit import ACTIVATIONS, FP4, Places, four_bit_problem
from lt_tuner.problems.spelling import parse_scale_layout
from lt_tuner.solvers.base import Extras


def describe_q4k_linear(tensors: Tensors) -> Call:
    """Of x, a Q4KWeight's two tensors, and any bias."""
    check_tensors("x weight weight bias", tensors)
    steps, n, _ = tensors[1].shape
    return _linear("q4k_linear", tensors, (n, steps * q4k.STEP), has_bias=len(tensors) > 3)


def describe_nvfp4_linear(tensors: Tensors, scale_layout: object, alpha: object) -> Call:
    """Of x, the weight, its scale, any bias, and any alpha."""
    layout, has_bias = parse_scale_layout(scale_layout), len(tensors) > 3 + (alpha is ON_DEVICE)
    check_tensors("x weight scale bias", tensors)
    weight = nvfp4.check_values("weight", tensors[1])
    if weight.dim() not in (2, 3):
        raise InputError(f"weight must be (N, K/2) or (L, N, K/2), not {tuple(weight.shape)}")
    check_scale_shape("scale", nvfp4.check_scales("scale", tensors[2]), weight, layout)
    shape = (*weight.shape[:-1], 2 * weight.shape[-1])
    return _linear("nvfp4_linear", tensors, shape, has_bias, layout, (alpha,))


def _linear(
    op: str,
    tensors: Tensors,
    weight_shape: tuple[int, ...],
    has_bias: bool,
    scale_layout: str = "plain",
    alphas: Sequence[object] = (),
) -> Call:
    check_together(op, tensors)
    x, (*batches, n, k) = tensors[0], weight_shape
    if (dtype := DTYPE_NAMES.get(x.dtype, "")) not in ACTIVATIONS[op]:
        raise InputError(f"{op} takes x in {' or '.join(ACTIVATIONS[op])}, not {x.dtype}")
    if x.shape[-1:] != (k,) or (batches and x.shape[:-2] != tuple(batches)):
        wanted = f"({batches[0]}, M, {k})" if batches else f"(..., {k})"
        raise InputError(f"weights of {weight_shape} need x of {wanted}, not {tuple(x.shape)}")
    if has_bias and ((bias := tensors[3]).shape != (n,) or not bias.is_floating_point()):
        raise InputError(f"bias must be floating-point ({n},), not {bias.dtype} {tuple(bias.shape)}")
    m = prod(x.shape[len(batches) : -1])
    problem = four_bit_problem(op, m, n, k, dtype, prod(batches), has_bias, scale_layout)
    return _call(problem, tensors, (*x.shape[:-1], n), alphas)


def _describe_products(
    op: str, names: Sequence[str], tensors: Tensors, scale_layout: object, *alphas: object
) -> Call:
    """Of the matrices in `names`, then their scales, and any alphas."""
    layout = parse_scale_layout(scale_layout)
    a, b, *others = matrices = list(map(nvfp4.check_values, names, tensors))
    scales = [
        nvfp4.check_scales(f"scale_{name}", each)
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
    problem = four_bit_problem(op, m, n, 2 * half_k, FP4, prod(batches), scale_layout=layout)
    return _call(problem, tensors, (*batches, m, n), alphas)


def describe_nvfp4_matmul(tensors: Tensors, *options: object) -> Call:
    return _describe_products("nvfp4_matmul", ("a", "b"), tensors, *options)


def describe_nvfp4_dual_gemm(tensors: Tensors, *options: object) -> Call:
    return _describe_products("nvfp4_dual_gemm", ("a", "b1", "b2"), tensors, *options)


def _call(problem: Problem, tensors: Tensors, shape: tuple[int, ...], alphas: Sequence[object]) -> Call:
    places, dtype = Places.of(problem), TORCH_DTYPES[problem.out_dtype]
    on_device = tensors[places.alphas.start :]
    numbers = alpha_numbers(alphas, on_device)
    in_torch = TorchProduct(problem, shape, numbers)
    if not prod(shape) * problem.k:
        return Call(through_torch=in_torch.compute, problem=problem, untunable=Miss.EMPTY)
    batched = tensors[: places.bias or places.alphas.start] if problem.batch > 1 else ()
    return Call(
        through_torch=in_torch.compute,
        problem=problem,
        shape=shape,
        dtype=dtype,
        arrange=in_torch.arrange,
        ready=all(map(_is_evenly_batched, batched))
        and all(each.is_contiguous() for each in tensors[len(batched) :])
        and all(alpha.dtype == torch.float32 for alpha in on_device)
        and (not places.bias or tensors[places.bias].dtype == dtype),
        worth_copying=True,
        extras=Extras(numbers, tuple(each.stride(0) for each in batched) or None),
    )


def _is_evenly_batched(tensor: torch.Tensor) -> bool:
    aligned = tensor.stride(0) * tensor.element_size() % ALIGNMENT == 0
    return tensor.is_contiguous() or (aligned and tensor[0].is_contiguous())
