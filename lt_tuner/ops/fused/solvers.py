"""The skinny and the wide kernels, compiled with the options of fusion.cuh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.errors import UnsupportedError
from lt_tuner.kernels.arguments import Arguments, Fields
from lt_tuner.kernels.decoding_solver import DecodingSolver
from lt_tuner.kernels.planes.solver import PlanesSolver
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.gemv import GemvSolver, gemv_kernel
from lt_tuner.kernels.tiled import stage, wide
from lt_tuner.ops.base import Operation
from lt_tuner.ops.fused import defaults
from lt_tuner.ops.fused.operands import of_single, operand_specs, singles_of
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import MIXED
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS, fusion_of, most_fused_tokens, suits_our_kernels
from lt_tuner.problems.problem import same_at_every_m
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings, summary_of

Singles = Mapping[str, Operation]  # the operations of a fused problem's products, by name


def solvers_for(singles: Singles) -> list[KernelSolver]:
    """Returns the fused counterparts of the solvers that have the single products' kernels."""
    first, *others = singles.values()
    for solver in first.solvers.values():
        if isinstance(solver, DecodingSolver):
            return [FusedDecodingSolver(singles, MIXED if others else solver.name)]
    return [QueuedSolver(singles, skinny.QUEUED), FusedGemvSolver(singles), PlanesSolver()]


@dataclass(frozen=True, kw_only=True)
class FusedArguments(Arguments):
    singles: Singles

    @cached_property
    def siblings(self) -> Sequence[Arguments]:
        numbers, _, specs = self.bindings
        return [
            Arguments(problem, Bindings(of_single(numbers, index), specs=of_single(specs, index)))
            for index, problem in enumerate(singles_of(self.problem))
        ]

    def fields(self, by_operand: Fields) -> list[str | None]:
        """Sends each matrix's operand to its element of an array, as `b1` to `codes[1]`."""

        def field(name: str) -> str | None:
            if not name[-1].isdigit():
                return by_operand[name]
            return (array := by_operand[name[:-1]]) and f"{array}[{name[-1]}]"

        names = _operands(self.problem, *self.singles.values())
        return [field(name) for name in names if name not in self.bindings.numbers]


@same_at_every_m
def _operands(problem: Problem, *singles: Operation) -> tuple[str, ...]:
    return tuple(operand_specs({each.name: each for each in singles}, problem))


class FusedGemvSolver(GemvSolver):
    def __init__(self, singles: Singles) -> None:
        self._singles = singles

    def takes(self, problem: Problem) -> bool:
        return suits_our_kernels(problem)

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        settings, fusion = super().guess(problem, gpu), fusion_of(problem)
        if settings["kernel"] == "gemv_mma":
            return defaults.for_tensor_cores(problem, gpu)
        if fusion.norm or fusion.glu:
            return defaults.for_one_row(problem, gpu)
        return defaults.for_one_row_and_residual(problem, gpu, settings) if fusion.residual else settings

    def beats_torch(self, problem: Problem) -> bool:
        return True  # torch needs several launches

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        arguments = FusedArguments(problem, bindings, singles=self._singles)
        fields = arguments.fields(skinny.FIELDS | {"b": "weights"})
        launch = gemv_kernel(problem, settings, bindings).launcher(device, None, "out", *fields)
        return Plan.of_launch(launch, device, summary_of(settings))


class FusedDecodingSolver(DecodingSolver):
    files = (skinny.FILE, wide.FILE, stage.FILE)

    def __init__(self, singles: Singles, name: str) -> None:
        super().__init__(name)
        self._singles = singles

    def takes(self, problem: Problem) -> bool:
        return suits_our_kernels(problem)

    def other_choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        if not suits_our_kernels(problem, gpu.has_wgmma):
            most = most_fused_tokens(problem.op, gpu.has_wgmma)
            raise UnsupportedError(f"on this card these weights are fused for up to {most} rows")
        return [skinny.choices(problem, gpu)] if problem.m <= MOST_SKINNY_TOKENS else []

    def other_guess(self, problem: Problem, gpu: Card) -> Settings:
        return next(each for each in defaults.for_decoding(problem, gpu) if self.fits(problem, gpu, each))

    def arguments(self, problem: Problem, bindings: Bindings) -> Arguments:
        return FusedArguments(problem, bindings, singles=self._singles)


class QueuedSolver(FusedDecodingSolver):
    """Runs 16-bit weights through the quantised kernels, whose tall blocks suit many tokens."""

    def takes(self, problem: Problem) -> bool:
        return suits_our_kernels(problem) and problem.m > 1 and problem.k % 8 == 0

    def other_guess(self, problem: Problem, gpu: Card) -> Settings:
        return next(each for each in defaults.for_queues(problem, gpu) if self.fits(problem, gpu, each))

    def beats_torch(self, problem: Problem) -> bool:
        return defaults.suits_queues(problem)
