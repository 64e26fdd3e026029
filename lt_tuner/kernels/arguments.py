"""What the launches of the decoding kernels share: their types, and where their arguments come from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import gcd
from operator import itemgetter

from lt_tuner.formats.fp8.scale_grid import grid_constants
from lt_tuner.formats.operands import is_fp8, operand_specs, weights_of
from lt_tuner.problems.problem import ACTIVATIONS, FP4, Problem, bias_dtype
from lt_tuner.problems.scale_modes import BLOCKWISE
from lt_tuner.solvers.base import Bindings

STEP = 128
# The scale modes that are not FP8's -> the decoder, and its `step_bytes`.
_DECODERS = {"q4_k": ("Q4K", 80), "q6_k": ("Q6K", 112), "nvfp4": ("Nvfp4", 72)}


def family(problem: Problem) -> str:
    """The name of the solver, with which those of the kernels begin in its configs."""
    return "fp8" if is_fp8(problem) else "four_bit"


def step_bytes(problem: Problem) -> int:
    """Of one row of weights and its scales, as a stage holds them."""
    return 136 if is_fp8(problem) else _DECODERS[problem.scale_mode][1]


@dataclass(frozen=True)
class Arguments:
    problem: Problem
    bindings: Bindings = field(default_factory=Bindings)

    @property
    def siblings(self) -> Sequence["Arguments"]:
        """Those of each weight matrix's own product."""
        return [self]

    @property
    def decoder(self) -> dict[str, int | str]:
        """The macros of decoders.cuh, and the type of x."""
        problem = self.problem
        return {
            "FORMAT": problem.dtype_b if is_fp8(problem) else _DECODERS[problem.scale_mode][0],
            "IN": "Nvfp4" if problem.dtype == FP4 else problem.dtype,
            "HALF": "bf16" if problem.dtype == "bf16" else "fp16",
            "TILED": problem.scale_layout == "tiled",
            "ACCESS": gcd(problem.k if is_fp8(problem) else problem.k // 2, 16),
            "BLOCKWISE": problem.scale_mode in BLOCKWISE,
        }

    @property
    def epilogue(self) -> dict[str, int | str]:
        problem = self.problem
        return {
            "OUT": problem.out_dtype,
            "BIAS": bias_dtype(problem) if is_fp8(problem) else problem.out_dtype,
            "ACTIVATION": ACTIVATIONS.index(problem.activation),
        }

    def grid(self, name: str) -> tuple[int, ...]:
        return grid_constants(self.problem, self.bindings, name)

    @property
    def alphas(self) -> list[str]:
        """One for each matrix, whether or not the problem has any."""
        return [f"alpha_{name}" for name in weights_of(self.problem)]

    @property
    def alpha_numbers(self) -> list[float]:
        return [self.bindings.numbers.get(name, 1.0) for name in self.alphas]

    def picker(self, *names: str) -> Callable[[Sequence[int]], tuple[int, ...]]:
        """Takes these from a launch's addresses. After those comes a null, for any that the call lacks."""
        given = [name for name in operand_specs(self.problem) if name not in self.bindings.numbers]
        return itemgetter(*(given.index(name) if name in given else -1 for name in names))

    def strides(self, *names: str) -> list[int]:
        """In bytes, from one batch to the next."""
        specs, given = operand_specs(self.problem), self.bindings.batch_strides
        if is_fp8(self.problem):  # whose batches share their scales
            given = {**given, "scale_a": 0, "scale_b": 0}
        return [
            given.get(name, specs[name].strides[0]) * specs[name].dtype.itemsize if name in specs else 0
            for name in names
        ]
