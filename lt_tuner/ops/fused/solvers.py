"""The skinny kernels, compiled with the options of fusion.cuh."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.kernels.arguments import Arguments, Fields
from lt_tuner.kernels.decoding_solver import DecodingSolver
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.gemv import GemvSolver, gemv_kernel
from lt_tuner.ops.base import Operation
from lt_tuner.ops.fused import defaults
from lt_tuner.ops.fused.operands import of_single, operand_specs, singles_of
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import fusion_of, is_skinny
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings, summary_of


def solver_for(single: Operation) -> KernelSolver:
    """Returns the fused counterpart of the solver that has the single product's skinny kernel."""
    for solver in single.solvers.values():
        if isinstance(solver, DecodingSolver):
            return FusedDecodingSolver(single, solver.name)
    return FusedGemvSolver(single)


@dataclass(frozen=True, kw_only=True)
class FusedArguments(Arguments):
    single: Operation

    @property
    def siblings(self) -> Sequence[Arguments]:
        numbers, _, specs = self.bindings
        return [
            Arguments(problem, Bindings(of_single(numbers, index), specs=of_single(specs, index)))
            for index, problem in enumerate(singles_of(self.problem))
        ]

    def fields(self, by_operand: Fields) -> list[str | None]:
        """Sends each matrix's operand to its element of an array, as `b1` to `codes[1]`."""
        names = {"a": by_operand["a"], "norm": "norm", "residual": "residual"}
        return [
            names.get(name) or f"{by_operand[name[:-1]]}[{name[-1]}]"
            for name in operand_specs(self.single, self.problem)
            if name not in self.bindings.numbers
        ]


class FusedGemvSolver(GemvSolver):
    def __init__(self, single: Operation) -> None:
        self._single = single

    def takes(self, problem: Problem) -> bool:
        return is_skinny(problem)

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        settings, fusion = super().guess(problem, gpu), fusion_of(problem)
        if settings["kernel"] == "gemv_mma":
            return defaults.for_tensor_cores(problem, gpu)
        return defaults.for_one_row(problem, gpu) if fusion.norm or fusion.glu else settings

    def beats_torch(self, problem: Problem) -> bool:
        return True  # torch needs several launches

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        arguments = FusedArguments(problem, bindings, single=self._single)
        fields = arguments.fields({"a": "x", "b": "weights", "bias": "bias"})
        launch = gemv_kernel(problem, settings, bindings).launcher(device, None, "out", *fields)
        return Plan.of_launch(launch, device, summary_of(settings))


class FusedDecodingSolver(DecodingSolver):
    files = (skinny.FILE,)

    def __init__(self, single: Operation, name: str) -> None:
        super().__init__(name)
        self._single = single

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        return [skinny.choices(problem, gpu)]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        return next(each for each in defaults.for_decoding(problem, gpu) if self.fits(problem, gpu, each))

    def arguments(self, problem: Problem, bindings: Bindings) -> Arguments:
        return FusedArguments(problem, bindings, single=self._single)
