"""Products whose weights are decoded in registers, on 16-bit tensor cores."""

from contextlib import suppress
from typing import Protocol

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.table import FORMATS, format_of, is_quantized
from lt_tuner.kernels import gather
from lt_tuner.kernels.arguments import UNQUANTISED, Arguments, decoder_header
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.schedule import LONGEST_K
from lt_tuner.kernels.tiled import launch as tiled
from lt_tuner.kernels.tiled import stage, wide
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import DESC_ACT, MIXED
from lt_tuner.problems.limits import MAX_SIZE
from lt_tuner.problems.problem import canonical_layout
from lt_tuner.solvers.base import Bindings, Plan, Solver, Space
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings

# Beyond it arithmetic limits a product, and FP8's is twice as fast as ours.
_MOST_TOKENS_TO_COMPETE = 256


class _Host(Protocol):
    """The module that launches one of the kernels."""

    def kernel(self, arguments: Arguments, gpu: Card, settings: Settings) -> Kernel: ...
    def plan(self, arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan: ...


_HOSTS: dict[str, _Host] = {"skinny": skinny, "wide": wide, "tiled": tiled}


class DecodingSolver(KernelSolver):
    """Serves the formats that name it as their `solver`. `rival` is one on FP8 tensor cores, if allowed."""

    files: tuple[str, ...] = (skinny.FILE, wide.FILE, tiled.FILE, stage.FILE)

    def __init__(self, name: str, rival: Solver | None = None) -> None:
        self.name, self._rival = name, rival
        own = [
            each for each in FORMATS.values() if each.solver == name or (name == MIXED and each.spec.mixes)
        ]
        self.headers = tuple(map(decoder_header, own)) or (UNQUANTISED,)
        if any(mode.endswith(DESC_ACT) for each in own for mode in each.spec.scale_modes):
            self.files = (*self.files, gather.FILE)

    def takes(self, problem: Problem) -> bool:
        layouts = ("nt", canonical_layout("nt", problem.m, problem.n, problem.k))
        return is_quantized(problem) and format_of(problem).solver == self.name and problem.layout in layouts

    def space(self, problem: Problem, device: torch.device) -> Space:
        with suppress(UnsupportedError):
            if self._rival and problem.m > _MOST_TOKENS_TO_COMPETE and self._rival.default(problem, device):
                return Space()
        return super().space(problem, device)

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        if problem.k > LONGEST_K or max(problem.m, problem.n) > MAX_SIZE:
            raise UnsupportedError(
                f"the {self.name} kernels take K up to {LONGEST_K:,}, and M and N up to {MAX_SIZE:,}"
            )
        many = [wide.choices(problem)] if wide.takes(problem, gpu) else []
        return [*self.other_choices(problem, gpu), *many]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        return (wide.guess if wide.is_fastest(problem, gpu) else self.other_guess)(problem, gpu)

    def other_choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        """Lists those of the kernels that every card runs."""
        few = [skinny.choices(problem, gpu)] if skinny.takes(problem) else []
        return [*few, tiled.choices(problem, gpu)]

    def other_guess(self, problem: Problem, gpu: Card) -> Settings:
        return (skinny.guess if skinny.takes(problem) else tiled.guess)(problem, gpu)

    def arguments(self, problem: Problem, bindings: Bindings) -> Arguments:
        return Arguments(problem, bindings)

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return _host_of(settings).kernel(self.arguments(problem, Bindings()), gpu, settings)

    def kernels(self, problem: Problem, gpu: Card, settings: Settings) -> list[Kernel]:
        arguments, host = self.arguments(problem, Bindings()), _host_of(settings)
        gathers = [gather.kernel(arguments, gpu)] if any(arguments.orders) else []
        stages = [each.stage_kernel(arguments, settings) for each in (wide, tiled) if each is host]
        return [host.kernel(arguments, gpu, settings), *stages, *gathers]

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        arguments = self.arguments(problem, bindings)
        return _host_of(settings).plan(arguments, card(device.index), settings, device)


def _host_of(settings: Settings) -> _Host:
    return _HOSTS[settings["kernel"].rpartition("_")[2]]
