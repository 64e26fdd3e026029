"""The data on which a layer of experts is verified."""

from collections.abc import Callable, Sequence
from itertools import product
from math import ceil, log2

import torch

from lt_tuner.formats.base import Packed
from lt_tuner.formats.blocks import slices
from lt_tuner.ops.experts.operands import BIASES, format_of_stack, product_of
from lt_tuner.ops.routings import Routing, empty, even
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import FP8_EXPERTS, stacks_of
from lt_tuner.problems.fusion import SWIGLU_OAI, fusion_of
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.base import Operands

AT_ONCE = 2**23  # weights that are drawn or widened

# These are for gate, up and down, whose exact weights are 0, or 0.5 or 1 times a power of two.
# Sums stay small, so that one lost term shows. With the fewer, FP8 holds the GLU's result.
_TERMS, _FP8_TERMS = (24, 24, 24), (1, 4, 24)
# On multiples of 128 every activation is ReLU to the last bit. The others keep the results within fp16, and
# take gpt-oss's up to both sides of its clamp.
_POWERS, _CLAMPED_POWERS = (8, -8, -1), (8, 0, -1)


def fill_exact(problem: Problem, routing: Routing, operands: Operands, generator: torch.Generator) -> None:
    """Draws whole numbers, times powers of two that every type of weights holds."""
    x, ids, weights = (operands[name] for name in ("a", "ids", "weights"))
    terms = _FP8_TERMS if problem.op == FP8_EXPERTS else _TERMS
    powers = _CLAMPED_POWERS if fusion_of(problem).glu == SWIGLU_OAI else _POWERS

    def whole(shape: torch.Size, low: int, high: int) -> torch.Tensor:
        return weights.new_empty(shape).random_(low, high + 1, generator=generator)

    def signs(shape: torch.Size) -> torch.Tensor:
        return whole(shape, 0, 1).mul_(2).sub_(1)

    def sparse(projection: int, rows: slice, k: int) -> torch.Tensor:
        # Any `period` neighbouring rows have every place along K between them.
        period = max(1, ceil_div(k, terms[projection]))
        is_term = (
            torch.arange(k, device=x.device) % period
            == torch.arange(rows.start, rows.stop, device=x.device)[:, None] % period
        )
        return signs(is_term.shape).mul_(is_term)

    x.copy_(signs(x.shape) * whole(x.shape, 1, 2))
    ids.copy_(routing(problem.m, problem.top_k, problem.experts, generator))
    weights.copy_(signs(weights.shape) * whole(weights.shape, -2, 0).exp2_())
    _fill_stacks(problem, operands, sparse, powers, True, generator)
    if problem.has_bias:
        first, last = (operands[name] for name in BIASES)
        for bias, power in zip((*first.chunk(2, 1), last), powers, strict=True):
            bias.copy_(whole(bias.shape, -3, 3) * 2.0**power)
    if routing is empty:
        _poison_the_unused(problem, operands)


def fill_random(problem: Problem, operands: Operands, generator: torch.Generator) -> None:
    """Draws Gaussian operands, scaled so that every product's outputs are about 1 or less."""
    weights = operands["weights"]

    def normal(projection: int, rows: slice, k: int) -> torch.Tensor:
        return weights.new_empty(rows.stop - rows.start, k).normal_(generator=generator)

    operands["a"].normal_(generator=generator)
    operands["ids"].copy_(even(problem.m, problem.top_k, problem.experts, generator))
    weights.copy_(weights.normal_(generator=generator).softmax(1))
    powers = [-ceil(log2(k) / 2) for k in (problem.k, problem.k, problem.n // 2)]
    _fill_stacks(problem, operands, normal, powers, False, generator)
    for name in BIASES * problem.has_bias:
        operands[name].normal_(0, 0.5, generator=generator)


def _fill_stacks(
    problem: Problem,
    operands: Operands,
    draw: Callable[[int, slice, int], torch.Tensor],
    powers: Sequence[int],
    exact: bool,
    generator: torch.Generator,
) -> None:
    """Gives each projection the values that it draws, under scales from 0.5 to 1 times its power of two."""
    *first, down = stacks_of(problem)
    inner = down.k
    parts = (first[0], 0, inner), (first[-1], first[-1].n - inner, inner), (down, 0, down.n)
    for stack in (*first, down):
        if format := format_of_stack(stack):
            format.draw_test_scales(operands[f"scale_{stack.name}"], exact, generator)
            if format.has_alpha:
                operands[f"alpha_{stack.name}"].copy_((1 + torch.arange(problem.experts) % 2) / (2 - exact))
    for expert, (projection, (stack, start, count)) in product(range(problem.experts), enumerate(parts)):
        format, codes = format_of_stack(stack), operands[stack.name][expert]
        for part in slices(count, max(1, AT_ONCE // stack.k)):
            rows, values = slice(start + part.start, start + part.stop), draw(projection, part, stack.k)
            if not format:
                codes[rows] = values * 2.0 ** (powers[projection] - exact)
                continue
            scales, spec = (
                operands[f"scale_{stack.name}"][expert],
                format.specs(product_of(stack, problem.dtype), stack.n)[0],
            )
            at = slice(0, 1), rows, slice(0, stack.k)
            format.write_test_data(Packed(codes.view(spec.shape), scales), at, values[None], exact, generator)
            format.scale_rows(Packed(codes, scales), rows, powers[projection])


def _poison_the_unused(problem: Problem, operands: Operands) -> None:
    ids = operands["ids"]
    is_empty = (ids < 0) | (ids >= problem.experts)
    operands["weights"].masked_fill_(is_empty, torch.nan)
    operands["a"].masked_fill_(is_empty.all(1, keepdim=True), torch.nan)
    unused = ids.new_tensor(sorted(set(range(problem.experts)).difference(ids.unique().tolist())))
    for name in operands.keys() - {"a", "ids", "weights"}:
        operands[name].view(problem.experts, -1).view(torch.uint8).index_fill_(
            0, unused, 0xFF
        )  # NaN in every type
