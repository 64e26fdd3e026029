"""Turns one device's records into plans."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from lt_tuner.cuda.driver import setting_up
from lt_tuner.dispatcher.tallies import Miss
from lt_tuner.errors import LtTunerError, LtTunerWarning, UnsupportedError
from lt_tuner.ops.base import Operation
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Plan
from lt_tuner.store.catalog import Catalog
from lt_tuner.store.record import TORCH, Record, Target

# Host times are noisy, so a plan gives way only when it clearly loses.
_HOST_SLACK = 1.05

_warned: set[str] = set()


def warn_once(error: Exception) -> None:
    if (message := f"lt-tuner passes over this: {error}") not in _warned:
        _warned.add(message)
        warnings.warn(message, LtTunerWarning, stacklevel=2)


@dataclass(frozen=True)
class Choice:
    """A plan, and the problem that it was verified for."""

    problem: Problem
    operation: Operation
    plan: Plan
    is_torch: bool = False
    graphs_only: bool = False  # launching it costs more than it saves
    batch_invariant: bool = False  # nothing else may stand in for it


class Plans:
    def __init__(
        self,
        device: torch.device,
        target: Target,
        directories: Sequence[Path],
        operations: Mapping[str, Operation],
    ) -> None:
        self._device = device
        self._operations = operations
        self._built: dict[Problem, Choice | str] = {}
        self._broken: set[str] = set()
        self.catalog = Catalog(directories, target, warn_once)

    def find(self, problem: Problem) -> Choice | str:
        """The plan on record for `problem`, or the reason for a miss."""
        if problem.layout[:1] == "t":
            # Copying a is the price of a row's bits not depending on its layout either.
            row_major = replace(problem, layout=f"n{problem.layout[1]}")
            problem = row_major if self.catalog.keeps_invariant(row_major) else problem
        if problem not in self._built:
            if not self.catalog.holds(problem):
                return Miss.NO_RECORD
            self._built[problem] = self._build(problem)
        return self._built[problem]

    def find_in_any_layout(self, problem: Problem) -> Choice | None:
        choices = (self.find(replace(problem, layout=layout)) for layout in ("nt", "nn", "tn", "tt"))
        return next((choice for choice in choices if isinstance(choice, Choice)), None)

    def default(self, problem: Problem) -> Choice | None:
        """The first plan that a solver offers untuned. None is kept here, since shapes may never recur."""
        operation = self._operations[problem.op]
        for name, solver in operation.solvers_for(problem).items():
            try:
                if name not in self._broken and (config := solver.default(problem, self._device)):
                    return Choice(problem, operation, solver.build(problem, config, self._device))
            except UnsupportedError:
                continue
            except LtTunerError as error:
                self._broken.add(name)
                warn_once(LtTunerError(f"the {name} kernel cannot run: {error}"))
        return None

    def _build(self, problem: Problem) -> Choice | str:
        operation, reason = self._operations[problem.op], Miss.REFUSED
        for record in self.catalog.serving(problem):
            if (solver := operation.solver_of(record)) is None:
                reason = Miss.STALE
                if record.problem.batch_invariant:
                    warn_once(LtTunerError("a batch-invariant range is stale, so its bits depend on M again"))
                continue
            try:
                with setting_up(self._device):
                    plan = solver.build(problem, record.config, self._device)
            except LtTunerError as error:
                warn_once(LtTunerError(f"the record for '{problem}' cannot be replayed: {error}"))
            else:
                invariant = record.problem.batch_invariant
                graphs_only = operation.torch_may_win and not invariant and loses_on_the_host(record)
                return Choice(problem, operation, plan, record.solver == TORCH, graphs_only, invariant)
        return reason


def loses_on_the_host(record: Record) -> bool:
    """Outside a graph, a call takes the longer of its host time and its GPU time."""
    rival = record.torch
    if rival.verdict != "right" or rival.time_us is None or rival.host_us is None:
        return False
    return record.host_us > _HOST_SLACK * max(rival.host_us, rival.time_us)
