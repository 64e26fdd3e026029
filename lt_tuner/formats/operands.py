"""The operands of the quantised products: their names, how they lie in memory, and their values.

`a` holds the tokens, and `b` the weights; a gated product has `b2` too. Each may have a `scale_` and an
`alpha_` of its name. Alphas are last, since a call leaves off those that are numbers.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from lt_tuner.formats import e2m1, scale_tiles
from lt_tuner.formats.fp8.scale_grid import grid_specs, spread
from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.q6k import format as q6k
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.ops.blocks import Ranges
from lt_tuner.problems import Problem
from lt_tuner.problems.problem import FP4, FP8, bias_dtype, ceil_div
from lt_tuner.solvers.base import Operands

K_QUANTS = {"q4_k": q4k, "q6_k": q6k}  # by scale mode


def is_fp8(problem: Problem) -> bool:
    return problem.dtype_b in FP8


def weights_of(problem: Problem) -> tuple[str, ...]:
    return ("b", "b2") if problem.op == "nvfp4_dual_gemm" else ("b",)


def alphas_of(problem: Problem) -> list[str]:
    return [f"alpha_{name}" for name in weights_of(problem)] if problem.scale_mode == "nvfp4" else []


def matrices_of(problem: Problem) -> list[str]:
    """The weights' codes, and then their scales."""
    return [*weights_of(problem), *(f"scale_{name}" for name in weights_of(problem))]


def operand_specs(problem: Problem) -> dict[str, Spec]:
    batch, k = problem.batch, problem.k
    values, scales = {"a": Spec.dense((batch, problem.m, k), TORCH_DTYPES[problem.dtype])}, {}
    if is_fp8(problem):
        values["b"] = Spec.dense((batch, problem.n, k), TORCH_DTYPES[problem.dtype_b])
        bias = Spec.dense((problem.n,), TORCH_DTYPES[bias_dtype(problem)])
        return values | grid_specs(problem) | ({"bias": bias} if problem.has_bias else {})
    for name in (*["a"] * (problem.dtype == FP4), *weights_of(problem)):
        rows = problem.m if name == "a" else problem.n
        if layout := K_QUANTS.get(problem.scale_mode):
            values[name], scales[f"scale_{name}"] = layout.packed_specs(rows, k)
        else:
            count = nvfp4.scale_count(rows, k, problem.scale_layout)
            values[name] = Spec.dense((batch, rows, k // 2), torch.uint8)
            scales[f"scale_{name}"] = Spec.dense((batch, count), nvfp4.SCALE_DTYPE)
    biases = {"bias": Spec.dense((problem.n,), TORCH_DTYPES[problem.out_dtype])} if problem.has_bias else {}
    return values | scales | biases | dict.fromkeys(alphas_of(problem), Spec.dense((), torch.float32))


def decode(problem: Problem, operands: Operands, name: str, at: Ranges, dtype: torch.dtype) -> torch.Tensor:
    """A (batch, rows, K) block of the tokens or of a weight matrix, before any alpha."""
    codes, scales = operands[name], operands.get(f"scale_{name}")
    if scales is None:
        return codes[at].to(dtype)
    if is_fp8(problem):
        return codes[at].to(dtype) * spread(scales, problem.scale_mode, f"scale_{name}", at)
    batches, rows, ks = at
    layout = K_QUANTS.get(problem.scale_mode)
    unit = q4k.STEP if layout else nvfp4.BLOCK
    units = slice(ks.start // unit, ceil_div(ks.stop, unit))
    values: torch.Tensor
    if layout:
        values = layout.unpack(codes[units, rows], scales[units, rows]).weights(dtype)[None]
    else:
        codes = codes[batches, rows, units.start * unit // 2 : units.stop * unit // 2]
        factors = nvfp4_scales(problem, scales[batches], rows, units)
        values = (e2m1.unpack(codes).unflatten(-1, (-1, unit)) * factors[..., None]).flatten(-2).to(dtype)
    return values.narrow(-1, ks.start % unit, ks.stop - ks.start)


def nvfp4_scales(problem: Problem, scales: torch.Tensor, rows: slice, columns: slice) -> torch.Tensor:
    """That block of scales (batch, bytes) in the problem's layout, as fp32."""
    width = problem.k // nvfp4.BLOCK
    if problem.scale_layout == "plain":
        return scales.reshape(len(scales), -1, width)[:, rows, columns].float()
    down, across = (torch.arange(part.start, part.stop, device=scales.device) for part in (rows, columns))
    codes = scales.view(torch.uint8)[:, scale_tiles.places(down[:, None], across, width)]
    return codes.view(nvfp4.SCALE_DTYPE).float()


def combine(
    sums: Sequence[torch.Tensor], alphas: Sequence[torch.Tensor | float], bias: torch.Tensor | None
) -> torch.Tensor:
    """The result, from x's product with each weight matrix."""
    first, *gated = [each * alpha for each, alpha in zip(sums, alphas, strict=True)] if alphas else sums
    if gated:
        return F.silu(first) * gated[0]
    return first if bias is None else first + bias
