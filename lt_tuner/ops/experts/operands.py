"""The layer's operands, and how its kernels are told of them.

They are x, each stack's codes, the ids and the routing weights, and then any scales, alphas and biases.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from lt_tuner.formats.base import WeightFormat
from lt_tuner.formats.spec import DTYPE_NAMES, TORCH_DTYPES, Spec
from lt_tuner.formats.table import format_in
from lt_tuner.kernels.arguments import Arguments, ScaleGrid
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import Stack, stacks_of
from lt_tuner.problems.problem import problem_of
from lt_tuner.solvers.base import Bindings
from lt_tuner.solvers.kernel import C_TYPES

BIASES = ("bias_gate_up", "bias_down")
SWIGLU = {"limit": 7.0, "alpha": 1.702}  # gpt-oss's, and so those that the gates try


def format_of_stack(stack: Stack) -> WeightFormat | None:
    return None if stack.scale_mode == "none" else format_in(stack.scale_mode)


def product_of(stack: Stack, dtype: str, m: int = 1) -> Problem:
    """Returns the ordinary product with one of the stack's matrices."""
    format = format_of_stack(stack)
    op, dtype_b = (format.spec.ops[-1], format.spec.dtype) if format else ("matmul", dtype)
    return problem_of(op, (m, stack.n, stack.k), dtype, "nt", dtype_b=dtype_b, scale_mode=stack.scale_mode)


@cache
def matrix_specs(stack: Stack, dtype: str) -> tuple[Spec, ...]:
    """Returns the codes and any scales of one expert."""
    if not (format := format_of_stack(stack)):
        return (Spec.dense((stack.n, stack.k), TORCH_DTYPES[dtype]),)
    specs = format.specs(product_of(stack, dtype), stack.n)
    codes, scales = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in specs)
    return tuple(
        Spec.dense(each.shape, each.dtype) for each in format.as_given(codes, scales, "plain", 0)[:2]
    )


def operand_names(stacks: Sequence[Stack], has_bias: bool) -> list[str]:
    formats = {each.name: format for each in stacks if (format := format_of_stack(each))}
    alphas = (f"alpha_{name}" for name, format in formats.items() if format.has_alpha)
    return [
        "a",
        *(each.name for each in stacks),
        "ids",
        "weights",
        *(f"scale_{name}" for name in formats),
        *alphas,
        *BIASES * has_bias,
    ]


def operand_specs(problem: Problem) -> dict[str, Spec]:
    stacks, dtype, count = stacks_of(problem), TORCH_DTYPES[problem.dtype], problem.experts
    specs = {
        "a": Spec.dense((1, problem.m, problem.k), dtype),
        "ids": Spec.dense((problem.m, problem.top_k), torch.int64),
        "weights": Spec.dense((problem.m, problem.top_k), torch.float32),
        **{
            name: Spec.dense((count, n), dtype)
            for name, n in zip(BIASES, (problem.n, problem.k), strict=True)
        },
    }
    for stack in stacks:
        specs[f"alpha_{stack.name}"] = Spec.dense((count,), torch.float32)
        for name, each in zip(
            (stack.name, f"scale_{stack.name}"), matrix_specs(stack, problem.dtype), strict=False
        ):
            specs[name] = Spec.dense((count, *each.shape), each.dtype)
    return {name: specs[name] for name in operand_names(stacks, problem.has_bias)}


def places_of(problem: Problem, *names: str) -> list[int]:
    """Returns where each of these is among a launch's operands, or -1 if the layer lacks it."""
    own = operand_names(stacks_of(problem), problem.has_bias)
    return [own.index(name) if name in own else -1 for name in names]


def weight_operands(stacks: Sequence[Stack]) -> list[str]:
    """Names the codes of these stacks, then their scales, and then their alphas."""
    return [prefix + each.name for prefix in ("", "scale_", "alpha_") for each in stacks]


def routing_defines(problem: Problem, bindings: Bindings) -> dict[str, int | str]:
    """Returns the macros of routing.cuh."""
    dtypes = {"ids": torch.int64, "weights": torch.float32} | {
        name: each.dtype for name, each in bindings.specs.items()
    }
    ids, weights = (C_TYPES[DTYPE_NAMES[dtypes[name]]] for name in ("ids", "weights"))
    return {"TOP": problem.top_k, "EXPERTS": problem.experts, "ID": ids, "ROUTING_WEIGHT": weights}


def swiglu_numbers(bindings: Bindings) -> dict[str, float]:
    return {name: bindings.numbers.get(name, each) for name, each in SWIGLU.items()}


@dataclass(frozen=True, kw_only=True)
class StackArguments(Arguments):
    """A launch's product with these stacks, whose experts are its batches. Gate and up may be one, twice."""

    stacks: Sequence[Stack]

    @property
    def siblings(self) -> Sequence[Arguments]:
        if len(self.stacks) == 1:
            return [self]
        halves = (
            replace(product_of(each, self.problem.dtype), n=self.problem.n // 2) for each in self.stacks
        )
        return [StackArguments(half, stacks=[each]) for half, each in zip(halves, self.stacks, strict=True)]

    @property
    def alphas(self) -> list[float]:
        return [1.0] * len(self.stacks)

    @property
    def matrix_strides(self) -> list[int]:
        return [matrix_specs(each, self.problem.dtype)[at].nbytes for at in (0, -1) for each in self.stacks]

    def grid(self, name: str) -> ScaleGrid | None:
        return Arguments(product_of(self.stacks[0], self.problem.dtype)).grid(name)

    def strides(self, *names: str) -> list[int]:
        """Returns the bytes between rows of x, between experts' codes, or between their scales."""
        strides = {"a": 2 * self.problem.k, "b": self.matrix_strides[0], "scale_b": self.matrix_strides[-1]}
        return [strides.get(name, 0) for name in names]
