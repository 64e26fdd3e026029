"""A quantised product in plain torch, for CPU tensors, gradients and the reference."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from lt_tuner.adapters import pytorch
from lt_tuner.formats.blocks import Ranges, row_ranges
from lt_tuner.formats.operands import alphas_of, weights_of
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.formats.table import format_of
from lt_tuner.ops.call import Matmul
from lt_tuner.ops.product import combined
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands


def decode(problem: Problem, operands: Operands, name: str, at: Ranges, dtype: torch.dtype) -> torch.Tensor:
    """Returns a (batch, rows, K) block of the tokens or of a weight matrix, before any alpha."""
    shape = [part.stop - part.start for part in at]
    if f"scale_{name}" not in operands:
        return operands[name][at].to(dtype)
    if 0 in shape:
        return operands[name].new_zeros(shape, dtype=dtype)
    format = format_of(problem)
    packed = format.as_given(operands[name], operands[f"scale_{name}"], problem.scale_layout, at[0])
    return format.decode(packed, at[1], at[2], dtype).reshape(shape)


def combine(
    sums: Sequence[torch.Tensor], alphas: Sequence[torch.Tensor | float], bias: torch.Tensor | None
) -> torch.Tensor:
    """Applies the epilogue to x's product with each weight matrix."""
    scaled = [each * alpha for each, alpha in zip(sums, alphas, strict=True)] if alphas else sums
    return combined(scaled, "silu" if len(sums) > 1 else None, bias)


def product_in_torch(
    problem: Problem,
    shape: tuple[int, ...],
    arrange: Callable[..., Operands],
    numbers: Mapping[str, float],
    matmul: Matmul,
    *tensors: torch.Tensor,
) -> torch.Tensor:
    """Multiplies in fp32, by a few decoded rows at a time."""
    operands, dtype = arrange(*tensors), TORCH_DTYPES[problem.out_dtype]

    def decoded(name: str, rows: slice) -> torch.Tensor:
        at = slice(0, problem.batch), rows, slice(0, problem.k)
        return decode(problem, operands, name, at, torch.float32)

    def columns(x: torch.Tensor, rows: slice) -> torch.Tensor:
        return combine(
            [matmul(x, decoded(name, rows).mT) for name in weights_of(problem)],
            [operands[name].float() if name in operands else numbers[name] for name in alphas_of(problem)],
            operands["bias"][rows].to(dtype) if problem.has_bias else None,
        ).to(dtype)

    # Autograd would otherwise keep every decoded weight until the backward pass.
    decodes_twice = pytorch.needs_grad(tensors) and not pytorch.is_observed()
    with pytorch.autocast_off(tensors[0].device.type):
        x = decoded("a", slice(0, problem.m))
        parts = [
            checkpoint(columns, x, rows, use_reentrant=False, preserve_rng_state=False)
            if decodes_twice
            else columns(x, rows)
            for rows in row_ranges(problem.n, problem.batch * problem.k) or [slice(0, problem.n)]
        ]
        return torch.cat(parts, -1).view(shape)
