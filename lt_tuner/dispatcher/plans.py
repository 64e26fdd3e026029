"""Turns one device's records into plans."""

import shlex
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from lt_tuner.cuda.aside import aside
from lt_tuner.cuda.driver import setting_up
from lt_tuner.errors import CudaError, LtTunerError, LtTunerWarning, NoGpuError, UnsupportedError, first_line
from lt_tuner.ops.base import Operation
from lt_tuner.ops.call import Miss
from lt_tuner.ops.verify import exact_gate
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Bindings, Plan, Solver
from lt_tuner.solvers.kernel import KernelSolver
from lt_tuner.store.catalog import Catalog, StoredRecord
from lt_tuner.store.locations import shipped_cache, user_cache
from lt_tuner.store.record import TORCH, Config, Record, Target, version_text

# Host times are noisy, so a plan gives way only when it clearly loses.
_HOST_SLACK = 1.05

_warned: set[str] = set()


def warn_once(message: str, detail: str = "") -> None:
    """Warns once for each `message`, whatever its detail."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"lt-tuner: {message}{detail}", LtTunerWarning, stacklevel=2)


class NotLoadedError(Exception):
    """A plan could not be made this time, for a cause that may pass, such as a lack of memory."""

    def __init__(self, reason: Miss) -> None:
        self.reason = reason


@dataclass(frozen=True)
class LoadedPlan:
    """A plan, and the problem that it was verified for."""

    problem: Problem
    operation: Operation
    plan: Plan
    is_torch: bool = False
    graphs_only: bool = False  # launching it costs more than it saves
    batch_invariant: bool = False  # nothing else may stand in for it
    source: tuple[Solver, Config] | None = None
    matches_torch: bool = False  # by request, and on dense operands
    waits_for_host: bool = False  # it is cuBLAS's, and takes longer to launch than to run

    def bound(self, bindings: Bindings | None) -> Plan:
        return self.plan.bind(bindings) if self.plan.bind and bindings and any(bindings) else self.plan

    def padded(self, row_strides: Mapping[str, int], device: torch.device) -> Plan | None:
        """Returns the plan for padded rows, or None if it cannot read them or would lose promised bits."""
        if self.source is None or self.batch_invariant or self.matches_torch:
            return None
        solver, config = self.source
        try:
            with setting_up(device):
                return solver.build_padded(self.problem, config, device, row_strides)
        except UnsupportedError:
            return None

    def without_clusters(self, device: torch.device) -> "LoadedPlan | None":
        if self.source is None:
            return None
        solver, config = self.source
        if (simpler := solver.without_clusters(self.problem, config, device)) is None:
            return None
        return LoadedPlan(self.problem, self.operation, solver.build(self.problem, simpler, device))


class Plans:
    def __init__(
        self,
        device: torch.device,
        target: Target,
        directories: Sequence[Path],
        operations: Mapping[str, Operation],
    ) -> None:
        self._device, self._target = device, target
        self._operations = operations
        self._torchs_bits: set[Problem] = set()  # which a record that no longer holds has promised
        self.catalog = Catalog(directories, target, lambda error: warn_once(str(error)), any_library=True)

    def on_record(self, problem: Problem) -> LoadedPlan | Miss:
        """Returns the plan on record for `problem`, or the reason for a miss."""
        if problem.layout[:1] == "t":
            # Copying a is the price of a row's bits not depending on its layout either.
            row_major = replace(problem, layout=f"n{problem.layout[1]}")
            problem = row_major if self.catalog.keeps_invariant(row_major) else problem
        found = self._first_that_holds(problem) if self.catalog.holds(problem) else Miss.NO_RECORD
        if isinstance(found, Miss) and (stricter := self._operations[problem.op].stricter_form(problem)):
            loaded = self.on_record(stricter)
            return replace(loaded, problem=problem) if isinstance(loaded, LoadedPlan) else found
        return found

    def keeps_invariant(self, problem: Problem) -> bool:
        intervals = [each.problem for each in self.catalog.intervals(problem, batch_invariant=True)]
        return {m for each in intervals for m in each.rows}.issuperset(problem.rows) and all(
            isinstance(loaded := self.on_record(problem.at(each.m)), LoadedPlan) and loaded.batch_invariant
            for each in intervals
        )

    def in_any_layout(self, problem: Problem) -> LoadedPlan | None:
        found = (self.on_record(replace(problem, layout=layout)) for layout in ("nt", "nn", "tn", "tt"))
        return next((loaded for loaded in found if isinstance(loaded, LoadedPlan)), None)

    def default(self, problem: Problem, reason: Miss, eager: bool = False) -> LoadedPlan | None:
        """Returns the first plan that a solver offers untuned, or for an `eager` program."""
        if problem in self._torchs_bits:
            return None
        operation = self._operations[problem.op]
        problem = operation.untuned_form(problem)
        for name, solver in operation.solvers_for(problem).items():
            try:
                if config := (solver.eager_default if eager else solver.default)(problem, self._device):
                    with setting_up(self._device):
                        plan = solver.build(problem, config, self._device)
                    return LoadedPlan(problem, operation, plan, source=(solver, config))
            except UnsupportedError:
                continue
            except LtTunerError as error:
                warn_once(f"the {name} kernel cannot run, and will be tried again: {error}")
                raise NotLoadedError(reason) from None
        return None

    def compile_ahead(self, problem: Problem) -> None:
        """Starts compiling the kernels that a call will most likely need."""
        operation = self._operations[problem.op]
        records = [each.record for each in self.catalog.serving(problem)]
        problem = problem if records else operation.untuned_form(problem)
        stored = [(operation.solver_of(each), each.config) for each in records]
        for solver, config in stored or [(each, {}) for each in operation.solvers_for(problem).values()]:
            with suppress(LtTunerError):  # which the call itself reports
                if isinstance(solver, KernelSolver) and (
                    chosen := config or solver.default(problem, self._device)
                ):
                    solver.compile_ahead(problem, chosen, self._device)
                    return

    def _first_that_holds(self, problem: Problem) -> LoadedPlan | Miss:
        outdated: list[StoredRecord] = []
        loaded = None
        for listed in self.catalog.serving(problem):
            try:
                if loaded := self._load(problem, listed):
                    break
                outdated.append(listed)
            except (CudaError, NoGpuError, torch.OutOfMemoryError) as error:
                warn_once(f"the record for '{problem}' cannot be replayed: {first_line(error)}")
                raise NotLoadedError(Miss.REFUSED) from None
            except LtTunerError as error:
                warn_once(f"the record for '{problem}' cannot be replayed: {error}")
        if outdated and (loaded is None or outdated[0].record.promises_bits):
            self._advise(outdated[0])
            if outdated[0].record.effort.match_torch:
                self._torchs_bits.add(problem)
                return Miss.STALE
        return loaded or (Miss.STALE if outdated else Miss.REFUSED)

    def _load(self, problem: Problem, listed: StoredRecord) -> LoadedPlan | None:
        """Builds a record's plan, or returns None if its solver or the library has changed too much."""
        operation, record = self._operations[problem.op], listed.record
        solver, config = operation.solver_of(record), record.config
        if solver is None or not listed.holds_under(self._target.cublaslt):
            return None
        is_torch = record.solver == TORCH
        with setting_up(self._device):
            if listed.target == self._target or record.is_own_kernel or is_torch:
                plan = solver.build(problem, config, self._device)
            else:
                try:
                    config = solver.carried_over(problem, config, self._device)
                    plan = solver.build(problem, config, self._device)
                except UnsupportedError:
                    return None
                if aside(self._device, partial(exact_gate, operation, problem, plan, self._device)):
                    return None
        invariant = record.problem.batch_invariant
        graphs_only = operation.torch_may_win and not invariant and loses_on_the_host(record)
        source, matches_torch = (solver, config), record.effort.match_torch
        waits = not (record.is_own_kernel or record.promises_bits) and record.host_us > record.time_us
        return LoadedPlan(
            problem, operation, plan, is_torch, graphs_only, invariant, source, matches_torch, waits
        )

    def _advise(self, listed: StoredRecord) -> None:
        """Warns of stale records, once for each file, with the command that mends them."""
        theirs, ours = (version_text(each.cublaslt) for each in (listed.target, self._target))
        cause = "another version of lt-tuner" if theirs == ours else f"cuBLASLt {theirs}, and this is {ours}"
        command = ["lt-tuner", "search", "--upgrade", str(listed.path)]
        if listed.path.parent not in (shipped_cache(), user_cache()):
            command += ["--cache", str(listed.path.parent)]
        lost = ", and rows' bits depend on M again" if listed.record.problem.batch_invariant else ""
        warn_once(
            f"some records are stale{lost}: they were tuned with {cause}. To mend that: {shlex.join(command)}"
        )


def loses_on_the_host(record: Record) -> bool:
    """Whether torch is faster outside a graph, where a call takes its host time if that is longer."""
    rival = record.torch
    if rival.verdict != "right" or rival.time_us is None or rival.host_us is None:
        return False
    return record.host_us > _HOST_SLACK * max(rival.host_us, rival.time_us)
