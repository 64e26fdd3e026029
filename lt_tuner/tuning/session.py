"""Decides which problems and parts of ranges need a search, and saves each result."""

import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from lt_tuner.errors import LtTunerWarning
from lt_tuner.problems import Problem
from lt_tuner.problems.limits import MAX_RANGE_M
from lt_tuner.problems.ranges import stretches
from lt_tuner.problems.workload_entry import CallCounts, WorkloadEntry, hull, merged
from lt_tuner.store import cache_file, locations
from lt_tuner.store.catalog import Catalog, StoredRecord
from lt_tuner.store.record import Record, Target
from lt_tuner.tuning.messages import Anchor, Candidate, Done, Failed, FreshnessQuery, Job, SearchOptions
from lt_tuner.tuning.supervisor import GPU, Supervisor, Watch
from lt_tuner.tuning.upgrade import OldCache


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    status: str  # "tuned", "kept", "skipped", "failed", or "deferred" for lack of time
    records: tuple[Record, ...] = ()  # a range has one for each interval
    failure: str = ""
    change: str = ""  # of an older cache's winner

    @property
    def record(self) -> Record | None:
        return self.records[-1] if self.records else None


class Session(AbstractContextManager["Session"]):
    def __init__(self, cache: Path, device: int = 0, kind: str = GPU) -> None:
        self._cache, self._supervisor = cache, Supervisor(device, kind=kind)
        self.target = self._supervisor.target
        self.path = cache / self.target.file_name
        self._warned: set[str] = set()
        self._calls = CallCounts()
        self._earlier = Catalog([], self.target, self._warn_once)
        self.older = OldCache((), self.target)

    def __exit__(self, *_: object) -> None:
        self._supervisor.close()

    def expect(
        self, entries: Sequence[WorkloadEntry], older: Sequence[StoredRecord] = ()
    ) -> list[WorkloadEntry]:
        """Notes how often each problem runs, and returns the entries together with an older cache's."""
        self.older = OldCache(older, self.target)
        if any(path.resolve() == self.path.resolve() for path in self.older.paths):
            copy = cache_file.keep_a_copy(self.path)
            self._warn_once(f"{self.path} is upgraded in place; the old file is kept as {copy.name}")
        given = {entry.problem for entry in entries}
        everything = merged([*entries, *(each for each in self.older.entries() if each.problem not in given)])
        self._calls = CallCounts(everything)
        return everything

    def search(
        self, problems: Iterable[Problem], options: SearchOptions, watch: Watch = lambda job: None
    ) -> Iterator[Outcome]:
        """Tunes each problem in turn, and saves its outcome before yielding it."""
        own = self._own_records()
        self._earlier = Catalog([self._cache, locations.shipped_cache()], self.target, self._warn_once, True)
        for problem in problems:
            if not problem.batch_invariant and own.intervals(problem, batch_invariant=True):
                self._warn_once(f"the dispatcher prefers this cache's batch-invariant range to {problem}")
            if settled := self._settled(problem, options, own):
                outcome = settled
            elif time.monotonic() + options.budget_s > options.deadline:
                outcome = Outcome(problem, "deferred")
            elif problem.first_m:
                outcome = self._search_range(problem, options, own, watch)
            else:
                stored = next((each for each in own.records(problem.key) if not self._is_old(each)), None)
                job = self._job(problem, options, stored=stored)
                outcome = self._outcome(problem, self._supervisor.run(job, watch))
            self.save(outcome, self.target, outcome.status == "tuned")
            yield outcome

    def settled(self, problems: Iterable[Problem], options: SearchOptions) -> list[Outcome]:
        """The outcomes of the problems that a search would skip."""
        own = self._own_records()
        return [outcome for problem in problems if (outcome := self._settled(problem, options, own))]

    def save(self, outcome: Outcome, target: Target, is_new: bool = True) -> None:
        if outcome.records and is_new:
            cache_file.save(self._cache, target, *outcome.records)
        locations.note_search(self._cache, [record.problem for record in outcome.records])

    def _own_records(self) -> Catalog:
        cache_file.check_writable(self._cache, self.target)
        return Catalog([self._cache], self.target, self._warn_once)

    def _settled(self, problem: Problem, options: SearchOptions, own: Catalog) -> Outcome | None:
        if problem.batch_invariant:
            records = _invariant_range(own, problem)
        else:
            records = own.intervals(problem) if problem.first_m else list(own.records(problem.key))
        records = [record for record in records if not self._is_old(record)]
        if _gaps(problem, records):
            return None
        done = self._supervisor.ask(FreshnessQuery(self._options_for(problem, options), tuple(records)))
        if not isinstance(done, Done) or _gaps(problem, done.records):
            return None
        return Outcome(problem, "skipped", done.records)

    def _search_range(self, problem: Problem, options: SearchOptions, own: Catalog, watch: Watch) -> Outcome:
        """Tunes a range from its last M down. A part in which no leader is right gets its own search."""
        whole, records = problem, list[Record]()
        if problem.batch_invariant:
            # It replaces the stored range, whose users must lose nothing.
            for stored in _invariant_range(own, problem):
                whole = hull(whole, stored.problem)
        anchor: Anchor | None = None
        pending = list(stretches(whole))
        while pending:
            part = pending.pop()
            seeds = [Candidate(each.solver, each.config) for each in records[-1:]]
            done = self._supervisor.run(self._job(part, options, seeds, anchor=anchor), watch)
            if isinstance(done, Failed):
                return Outcome(problem, "failed", failure=f"at M = {part.m}: {done.error}")
            gaps = _gaps(part, done.records)
            if gaps and gaps[-1].m == part.m:
                failure = f"at M = {part.m}: the winner failed a second check"
                return Outcome(problem, "failed", failure=failure)
            records += reversed(done.records)
            anchor, pending = done.anchor, pending + gaps
        ordered = sorted(records, key=lambda record: record.problem.m)
        return self._outcome(problem, Done(tuple(ordered), "tuned"))

    def _is_old(self, record: Record) -> bool:
        return record in self.older.of(record.problem)

    def _options_for(self, problem: Problem, options: SearchOptions) -> SearchOptions:
        """The options, with `match_torch` if the record that is being upgraded was tuned under it."""
        older = self.older.of(problem)
        return replace(options, match_torch=True) if older and older[0].effort.match_torch else options

    def _job(
        self,
        problem: Problem,
        options: SearchOptions,
        seeds: Sequence[Candidate] = (),
        stored: Record | None = None,
        anchor: Anchor | None = None,
    ) -> Job:
        """A job that tries every earlier winner first, even one that is stale or from another library."""
        older = [Candidate(each.solver, each.config) for each in self.older.of(problem)]
        job = Job(problem, self._options_for(problem, options), stored, list(seeds), older, anchor=anchor)
        for each in self._earlier.serving(job.point):
            winner = Candidate(each.record.solver, each.record.config)
            (job.seeds if each.target == self.target else job.older).append(winner)
        return job

    def _outcome(self, problem: Problem, done: Done | Failed) -> Outcome:
        if isinstance(done, Failed):
            return Outcome(problem, "failed", failure=str(done.error))
        records = done.records
        if done.status == "tuned":
            records = tuple(
                each.model_copy(update={"calls": self._calls.of(each.problem) or 1.0}) for each in records
            )
        sealed = tuple(each.sealed(self.target) for each in records)
        return Outcome(problem, done.status, sealed, change=done.change)

    def _warn_once(self, error: object) -> None:
        if str(error) not in self._warned:
            self._warned.add(str(error))
            warnings.warn(str(error), LtTunerWarning, stacklevel=2)


def _invariant_range(catalog: Catalog, problem: Problem) -> list[Record]:
    return catalog.intervals(problem.between(1, MAX_RANGE_M), batch_invariant=True)


def _gaps(problem: Problem, records: Iterable[Record]) -> list[Problem]:
    covered = {m for record in records for m in record.problem.rows}
    runs = [list(run) for known, run in groupby(problem.rows, covered.__contains__) if not known]
    return [problem.between(run[0], run[-1]) for run in runs]
