"""Runs problems through a worker, replaces it when a candidate kills it, and saves each result."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType

from lt_tuner.errors import CacheError, LtTunerWarning
from lt_tuner.problems import Problem
from lt_tuner.store import cache_file, locations
from lt_tuner.store.catalog import Catalog
from lt_tuner.store.record import Record
from lt_tuner.tuning.messages import Ask, Candidate, Done, Failed, Job, Running, Trial
from lt_tuner.tuning.worker import GPU_RIG, Worker, WorkerLostError

_SETUP_S = 300.0
# Each lost worker costs seconds that the budget does not count.
_LOSSES_WHILE_EXPLORING = 5
_MOST_LOSSES = 20


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    status: str  # "tuned", "kept", "skipped" or "failed"
    record: Record | None = None
    failure: str = ""


class Session:
    def __init__(self, cache: Path, device: int = 0, rig: str = GPU_RIG) -> None:
        self._cache, self._device, self._rig = cache, device, rig
        self._worker: Worker | None = Worker(rig, device)
        self.target = self._worker.target
        self.path = cache / self.target.file_name
        self._complaints: set[str] = set()

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._drop_worker()

    def search(
        self, problems: Sequence[Problem], ask: Ask, watch: Callable[[Job], None] = lambda job: None
    ) -> Iterator[Outcome]:
        """Each outcome is saved before it is yielded. `watch` sees the job after each trial."""
        cache_file.check_writable(self._cache, self.target)
        shipped = Catalog([locations.shipped_cache()], self.target, self._complain)
        own = Catalog([self._cache], self.target, self._complain)
        for problem in dict.fromkeys(problems):
            seeds = [Candidate(record.solver, record.config) for record in shipped.records(problem.key)]
            outcome = self._run(Job(problem, ask, next(own.records(problem.key), None), seeds), watch)
            if outcome.record:
                if outcome.status == "tuned":
                    cache_file.save(self._cache, self.target, outcome.record)
                locations.note_search(self._cache)
            yield outcome

    def _run(self, job: Job, watch: Callable[[Job], None]) -> Outcome:
        for losses in range(1, _MOST_LOSSES + 1):
            self._worker = self._worker or Worker(self._rig, self._device)
            running, started, spent_s = Running(None, _SETUP_S), time.monotonic(), job.spent_s
            try:
                self._worker.send(job)
                while True:
                    message = self._worker.receive(running.limit_s)
                    job.spent_s = spent_s + time.monotonic() - started
                    if isinstance(message, Running):
                        running = message
                    elif isinstance(message, Trial):
                        job.trials[message.candidate.key] = message
                        watch(job)
                    elif isinstance(message, Done):
                        return Outcome(job.problem, message.status, message.record.sealed(self.target))
                    elif isinstance(message, Failed):
                        return Outcome(job.problem, "failed", failure=str(message.error))
            except WorkerLostError as lost:
                self._drop_worker()
                if running.candidate is None:
                    return Outcome(job.problem, "failed", failure=f"the worker process {lost}")
                job.trials[running.candidate.key] = Trial(running.candidate, rejection=lost.rejection)
                job.explore = losses < _LOSSES_WHILE_EXPLORING
        return Outcome(job.problem, "failed", failure=f"{_MOST_LOSSES} candidates faulted or hung")

    def _drop_worker(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _complain(self, error: CacheError) -> None:
        if str(error) not in self._complaints:
            self._complaints.add(str(error))
            warnings.warn(str(error), LtTunerWarning, stacklevel=2)
