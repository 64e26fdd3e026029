"""Understands calls to `fp8_linear`."""

from dataclasses import replace
from functools import partial

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.fp8.scale_grid import SCALE_DTYPES, grid_specs, other_grids
from lt_tuner.ops.call import Call, Function, Tensors, check_tensors
from lt_tuner.ops.quantized.call import call_of, fake, linear_rows
from lt_tuner.problems.problem import ceil_div
from lt_tuner.problems.rules import fp8_linear_problem
from lt_tuner.solvers.base import Bindings


def _describe(op: str, tensors: Tensors) -> Call:
    check_tensors("x weight scale bias", tensors)
    (x, weight, scale), has_bias = tensors[:3], len(tensors) > 3
    mode, (n, k) = scale_mode_of(weight, scale), weight.shape
    m, dtype = linear_rows(op, tensors, (n, k), has_bias)
    problem = fp8_linear_problem(op, m, n, k, dtype, has_bias, mode)
    call = call_of(problem, tensors, (*x.shape[:-1], n))
    if call.untunable:
        return call
    grid = scale.reshape(grid_specs(problem)["scale_b"].shape)  # always a view
    ready = all(each.is_contiguous() for each in (x, weight, *tensors[3:])) and (
        not has_bias or tensors[3].dtype == x.dtype
    )
    scales = other_grids(problem, scale_b=grid)
    return replace(call, ready=ready, bindings=Bindings(specs=scales) if scales else None)


def scale_mode_of(weight: torch.Tensor, scale: torch.Tensor) -> str:
    if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
        raise InputError(f"weight must be float8_e4m3fn (N, K), not {weight.dtype} {tuple(weight.shape)}")
    n, k = weight.shape
    if scale.dtype not in SCALE_DTYPES:
        raise InputError(f"scale must be float32, bfloat16, float16 or float8_e8m0fnu, not {scale.dtype}")
    blocks = ceil_div(n, 128), ceil_div(k, 128)
    if scale.numel() == 1:
        return "tensor"
    if scale.shape in ((n,), (n, 1)):
        return "row"
    if scale.shape == blocks:
        return "128x128"
    raise InputError(
        f"weights of {(n, k)} take one scale, {(n,)} or {(n, 1)} for their rows, "
        f"or {blocks} for blocks of 128x128, not {tuple(scale.shape)}"
    )


FP8_LINEAR, W8A16_LINEAR = (
    Function(op, partial(_describe, op), "", partial(fake, None)) for op in ("fp8_linear", "w8a16_linear")
)
