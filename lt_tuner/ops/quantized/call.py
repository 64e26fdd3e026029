"""Understands calls to `q4k_linear`, `q6k_linear`, `nvfp4_linear`, `nvfp4_matmul` and `nvfp4_dual_gemm`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import torch
from torch.utils.checkpoint import checkpoint

from lt_tuner.adapters import pytorch
from lt_tuner.errors import InputError
from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.operands import alphas_of, combine, decode, operand_specs, weights_of
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.spec import ALIGNMENT, DTYPE_NAMES, TORCH_DTYPES
from lt_tuner.ops.blocks import slices
from lt_tuner.ops.call import Call, Function, Matmul, Miss, Tensors, check_tensors, check_together, fallback
from lt_tuner.ops.quantized.arguments import (
    NVFP4_OPTIONS,
    alpha_numbers,
    check_scale_shape,
    in_shapes_of,
    named,
)
from lt_tuner.problems import Problem
from lt_tuner.problems.problem import FP4
from lt_tuner.problems.rules import RULES, quantised_problem
from lt_tuner.problems.spelling import parse_scale_layout
from lt_tuner.solvers.base import Bindings, Operands

_WEIGHTS_AT_ONCE = 2**22


def _describe_k_quant_linear(op: str, tensors: Tensors) -> Call:
    """Of x, a KQuantWeight's two tensors, and any bias."""
    check_tensors("x weight weight bias", tensors)
    steps, n, _ = tensors[1].shape
    return _linear(op, tensors, (n, steps * q4k.STEP), has_bias=len(tensors) > 3)


def _describe_nvfp4_linear(tensors: Tensors, scale_layout: object, alpha: object) -> Call:
    """Of x, the weight, its scale, any bias, and any alpha."""
    layout, has_bias = parse_scale_layout(scale_layout), len(tensors) > 3 + (alpha is None)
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
    (m, dtype), (*batches, n, k) = linear_rows(op, tensors, weight_shape, has_bias), weight_shape
    problem = quantised_problem(op, m, n, k, dtype, prod(batches), has_bias, scale_layout)
    return call_of(problem, tensors, (*tensors[0].shape[:-1], n), alphas)


def linear_rows(op: str, tensors: Tensors, weight_shape: tuple[int, ...], has_bias: bool) -> tuple[int, str]:
    """M and the type of x, once it and the bias are known to suit the weights."""
    check_together(op, tensors)
    x, (*batches, n, k) = tensors[0], weight_shape
    if (dtype := DTYPE_NAMES.get(x.dtype, "")) not in RULES[op].x_dtypes:
        raise InputError(f"{op} takes x in {' or '.join(RULES[op].x_dtypes)}, not {x.dtype}")
    if x.shape[-1:] != (k,) or (batches and x.shape[:-2] != tuple(batches)):
        wanted = f"({batches[0]}, M, {k})" if batches else f"(..., {k})"
        raise InputError(f"weights of {weight_shape} need x of {wanted}, not {tuple(x.shape)}")
    if has_bias and ((bias := tensors[3]).shape != (n,) or not bias.is_floating_point()):
        raise InputError(f"bias must be floating-point ({n},), not {bias.dtype} {tuple(bias.shape)}")
    return prod(x.shape[len(batches) : -1]), dtype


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
    problem = quantised_problem(op, m, n, 2 * half_k, FP4, prod(batches), scale_layout=layout)
    return call_of(problem, tensors, (*batches, m, n), alphas)


def call_of(
    problem: Problem, tensors: Tensors, shape: tuple[int, ...], alphas: Sequence[object] = ()
) -> Call:
    specs, numbers = operand_specs(problem), alpha_numbers(alphas_of(problem), alphas, tensors)
    arrange = partial(in_shapes_of, specs, numbers)
    in_torch = fallback(_TorchProduct(problem, shape, arrange, numbers).compute)
    if not prod(shape) * problem.k:
        return Call(**in_torch, problem=problem, untunable=Miss.EMPTY)
    given = named(specs, numbers, tensors)
    converted = [name for name in given if name == "bias" or name in alphas_of(problem)]
    batched = [name for name in given if name not in converted and problem.batch > 1]
    return Call(
        **in_torch,
        problem=problem,
        shape=shape,
        dtype=TORCH_DTYPES[problem.out_dtype],
        arrange=arrange,
        ready=all(
            _is_evenly_batched(each) if name in batched else each.is_contiguous()
            for name, each in given.items()
        )
        and all(given[name].dtype == specs[name].dtype for name in converted),
        worth_copying=True,
        bindings=Bindings(numbers, {name: given[name].stride(0) for name in batched}),
    )


def _is_evenly_batched(tensor: torch.Tensor) -> bool:
    aligned = tensor.stride(0) * tensor.element_size() % ALIGNMENT == 0
    return tensor.is_contiguous() or (aligned and tensor[0].is_contiguous())


@dataclass(frozen=True)
class _TorchProduct:
    """In plain torch, for CPU tensors and for calls that need gradients."""

    problem: Problem
    shape: tuple[int, ...]
    arrange: Callable[..., Operands]
    numbers: dict[str, float]

    def compute(self, matmul: Matmul, *tensors: torch.Tensor) -> torch.Tensor:
        problem, operands = self.problem, self.arrange(*tensors)
        # Autograd would otherwise keep every decoded weight until the backward pass.
        decodes_twice = pytorch.needs_grad(tensors) and not pytorch.is_observed()
        step = max(1, _WEIGHTS_AT_ONCE // max(1, problem.batch * problem.k))
        with pytorch.autocast_off(tensors[0].device.type):
            x = self._decoded(operands, "a", slice(0, problem.m))
            multiply = partial(self._columns, matmul)
            columns = [
                checkpoint(multiply, x, operands, rows, use_reentrant=False, preserve_rng_state=False)
                if decodes_twice
                else multiply(x, operands, rows)
                for rows in slices(problem.n, step) or [slice(0, 0)]
            ]
            return torch.cat(columns, -1).view(self.shape)

    def _columns(self, matmul: Matmul, x: torch.Tensor, operands: Operands, rows: slice) -> torch.Tensor:
        problem, dtype = self.problem, TORCH_DTYPES[self.problem.out_dtype]
        return combine(
            [matmul(x, self._decoded(operands, name, rows).mT) for name in weights_of(problem)],
            [
                operands[name].float() if name in operands else self.numbers[name]
                for name in alphas_of(problem)
            ],
            operands["bias"][rows].to(dtype) if problem.has_bias else None,
        ).to(dtype)

    def _decoded(self, operands: Operands, name: str, rows: slice) -> torch.Tensor:
        batch, k = self.problem.batch, self.problem.k
        shape = (batch, rows.stop - rows.start, k)
        if 0 in shape and f"scale_{name}" in operands:
            return operands[name].new_zeros(shape, dtype=torch.float32)
        return decode(self.problem, operands, name, (slice(0, batch), rows, slice(0, k)), torch.float32)


def fake(dtype: torch.dtype | None, tensors: Tensors, *_: object) -> torch.Tensor:
    return tensors[0].new_empty((*tensors[0].shape[:-1], tensors[1].shape[-2]), dtype=dtype)


def _products(op: str, options: str, *names: str) -> Function:
    return Function(op, partial(_describe_products, op, names), options, partial(fake, torch.float16))


Q4K_LINEAR, Q6K_LINEAR = (
    Function(op, partial(_describe_k_quant_linear, op), "", partial(fake, None))
    for op in ("q4k_linear", "q6k_linear")
)
NVFP4_LINEAR = Function("nvfp4_linear", _describe_nvfp4_linear, NVFP4_OPTIONS, partial(fake, None))
NVFP4_MATMUL = _products("nvfp4_matmul", NVFP4_OPTIONS, "a", "b")
NVFP4_DUAL_GEMM = _products("nvfp4_dual_gemm", f"{NVFP4_OPTIONS}, float? alpha2", "a", "b1", "b2")
