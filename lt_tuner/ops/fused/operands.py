"""How a fused product's operands, results and bindings relate to those of its single products.

`a` comes first. Then come each matrix's own operands with its index, as in `b0`, `bias0` and `b1`, and then
any addends, `norm` and `residual`. Several results are dense matrices that follow each other in one buffer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import TypeVar

import torch
import torch.nn.functional as F

from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.ops.base import Operation
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import SPEC_OF_SCALE_MODE
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.problems.rules import RULES

Value = TypeVar("Value")


def singles_of(problem: Problem) -> list[Problem]:
    """Returns the product of each weight matrix."""
    single, fusion = replace(problem, op=RULES[problem.op].fuses, fusion=""), fusion_of(problem)
    singles = [replace(single, n=width) for width in fusion.widths]
    for at, mode in enumerate(fusion.modes):
        spec = SPEC_OF_SCALE_MODE[mode]
        singles[at] = replace(singles[at], op=spec.op, dtype_b=spec.dtype, scale_mode=mode)
    return singles


def joined(singles: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    """Merges the single products' operands, or anything else kept by operand, under the fused names."""
    return {
        name if name == "a" else f"{name}{index}": value
        for index, single in enumerate(singles)
        for name, value in single.items()
    }


def of_single(fused: Mapping[str, Value], index: int) -> dict[str, Value]:
    """Picks one single product's values out of what `joined` made."""
    digit = str(index)
    return {
        name.removesuffix(digit): value
        for name, value in fused.items()
        if name == "a" or name.endswith(digit)
    }


def operand_specs(singles: Mapping[str, Operation], problem: Problem) -> dict[str, Spec]:
    fusion, dtype = fusion_of(problem), TORCH_DTYPES[problem.dtype]
    specs = joined([singles[each.op].operand_specs(each) for each in singles_of(problem)])
    for index, width in enumerate(fusion.widths * fusion.addend):
        specs[f"addend{index}"] = Spec.dense((1, problem.m, width), dtype)
    if fusion.norm:
        specs["norm"] = Spec.dense((problem.k,), dtype)
    if fusion.residual:
        specs["residual"] = Spec.dense((1, problem.m, fusion.results[0]), dtype)
    return specs


def results_in(buffer: torch.Tensor, rows: Sequence[int], widths: Sequence[int]) -> list[torch.Tensor]:
    """Views each result in the shared buffer, as (*rows, width)."""
    flat, count = buffer.view(-1), prod(rows)
    return [
        flat.narrow(0, count * before, count * width).view(*rows, width)
        for before, width in zip(accumulate(widths, initial=0), widths, strict=False)
    ]


def normalised(x: torch.Tensor, weight: torch.Tensor, eps: float, offset: float) -> torch.Tensor:
    """Computes an RMSNorm in at least fp32, and rounds once to x's type."""
    if weight.dtype == x.dtype and not offset:
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    return F.rms_norm(x.float(), x.shape[-1:], weight.float() + offset, eps).to(x.dtype)
