"""Counts of hits and misses."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypedDict

from lt_tuner.ops.call import Miss
from lt_tuner.problems import Problem
from lt_tuner.problems.limits import MAX_NAMED_MISSES
from lt_tuner.problems.rules import unknown_part
from lt_tuner.problems.workload_entry import WorkloadEntry, merged

_MENDED_BY_A_SEARCH = (Miss.NO_RECORD, Miss.STALE, Miss.REFUSED, Miss.NOT_GPU, Miss.FLOAT64)


class Stats(TypedDict):
    hits: int
    misses: int
    defaults: int  # the misses that ran an untuned plan of ours, and not torch
    reasons: dict[str, int]  # reason -> misses
    problems: dict[str, int]  # problem key -> misses, for the first 16,384 problems


class Cell(Protocol):
    value: int


class Count:
    """A counter. `count.value += 1` is safe among threads, since CPython switches only at calls and jumps."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0


class MissKind(NamedTuple):
    reason: Miss
    problem: Problem | None
    by_default: bool
    suits_a_plan: bool

    def untuned(self, on_cpu_too: bool = True) -> Problem | None:
        """Returns the problem to tune for this miss, or None if tuning cannot help."""
        problem = self.problem
        if self.reason not in _MENDED_BY_A_SEARCH or (self.reason is Miss.NOT_GPU and not on_cpu_too):
            return None
        is_known = problem and problem.m * problem.n * problem.k and not unknown_part(vars(problem))
        return problem if is_known and self.suits_a_plan else None


class Counts:
    """A process's counters. They only rise, so that a reset hides nothing from `autotune` or `run`."""

    def __init__(self) -> None:
        self.hits: Cell = Count()
        self.new_cell: Callable[[MissKind], Cell] = lambda kind: Count()
        self.on_captured: Callable[[Problem], object] = lambda problem: None  # an engine's miss, in a graph
        self._misses: dict[MissKind, Cell] = {}
        self._hits_at_reset, self._misses_at_reset = 0, Counter[MissKind]()

    def miss(
        self, reason: Miss, problem: Problem | None, by_default: bool, suits_a_plan: bool = True
    ) -> Cell:
        kind = MissKind(reason, problem, by_default, suits_a_plan)
        if kind not in self._misses and len(self._misses) >= MAX_NAMED_MISSES:
            kind = kind._replace(problem=None)
        if kind not in self._misses:
            self._misses.setdefault(kind, self.new_cell(kind))
        return self._misses[kind]

    def misses(self) -> Counter[MissKind]:
        """Returns the misses since the process began."""
        return Counter({kind: cell.value for kind, cell in self._misses.copy().items()})

    def untuned(self, since: Counter[MissKind] | None = None, on_cpu_too: bool = True) -> list[WorkloadEntry]:
        """Returns the misses that tuning would mend, by default since the last reset."""
        misses = self.misses() - (self._misses_at_reset if since is None else since)
        return merged(
            WorkloadEntry(problem, count)
            for kind, count in misses.items()
            if (problem := kind.untuned(on_cpu_too))
        )

    def stats(self, reset: bool) -> Stats:
        all_hits, all_misses = self.hits.value, self.misses()
        hits, misses = all_hits - self._hits_at_reset, all_misses - self._misses_at_reset
        if reset:
            self._hits_at_reset, self._misses_at_reset = all_hits, all_misses
        reasons, problems = Counter[str](), Counter[str]()
        for kind, count in misses.items():
            reasons[kind.reason.value] += count
            if kind.problem is not None:
                problems[kind.problem.key] += count
        return Stats(
            hits=hits,
            misses=misses.total(),
            defaults=sum(count for kind, count in misses.items() if kind.by_default),
            reasons=dict(reasons.most_common()),
            problems=dict(problems.most_common()),
        )
