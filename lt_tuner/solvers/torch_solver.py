"""torch's own operation, as a candidate like any other."""

from collections.abc import Callable
from functools import partial

import torch

from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Listed, Operands, Plan, Solver, Space
from lt_tuner.store.record import TORCH, Config

Compute = Callable[[Problem, Operands, torch.Tensor], object]


class TorchSolver(Solver):
    name = TORCH

    def __init__(self, compute: Compute) -> None:
        self._compute = compute

    def space(self, problem: Problem, device: torch.device) -> Space:
        return Listed([{}])

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        compute = partial(self._compute, problem)
        return Plan(lambda out, operands, workspace: compute(operands, out), summary=TORCH)
