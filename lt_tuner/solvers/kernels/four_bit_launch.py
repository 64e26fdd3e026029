"""What the launches of the 4-bit kernels share: their types, and where their arguments come from."""

from dataclasses import dataclass
from functools import cached_property

from lt_tuner.cuda.device import Card
from lt_tuner.formats import four_bit
from lt_tuner.problems.four_bit import FP4, Places, is_q4k
from lt_tuner.problems.problem import Problem
from lt_tuner.solvers.base import Extras

STEP = 128

# Places in (*operands, 0).
X, NULL = 0, -1


def most_shared_bytes(gpu: Card) -> int:
    """That one block may have."""
    return {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(gpu.capability, 99) * 2**10


@dataclass(frozen=True)
class Arguments:
    problem: Problem
    extras: Extras

    @cached_property
    def places(self) -> Places:
        return Places.of(self.problem)

    @property
    def decoder(self) -> dict[str, int | str]:
        """The macros of four_bit.cuh."""
        problem = self.problem
        return {
            "FORMAT": "Q4K" if is_q4k(problem) else "Nvfp4",
            "HALF": "bf16" if problem.dtype == "bf16" else "fp16",
            "TILED": problem.scale_layout == "tiled",
            "ACCESS": 8 if problem.k % 32 else 16,
        }

    @property
    def x_type(self) -> str:
        return "Nvfp4" if self.problem.dtype == FP4 else self.problem.dtype

    @property
    def bias(self) -> int:
        return self.places.bias or NULL

    @property
    def alpha_numbers(self) -> list[float]:
        return [self.extras.number(index) for index in range(len(self.places.alphas))] or [1.0]

    @property
    def alpha_places(self) -> list[int]:
        given = iter(self.places.alphas)
        return [
            next(given) if self.extras.on_device(index) else NULL for index in range(len(self.places.alphas))
        ] or [NULL]

    def strides(self, *places: int) -> list[int]:
        """In bytes, from one batch to the next."""
        specs = four_bit.operand_specs(self.problem)
        strides = self.extras.batch_strides or [spec.strides[0] for spec in specs if spec.shape]
        return [0 if place == NULL else strides[place] * specs[place].dtype.itemsize for place in places]
