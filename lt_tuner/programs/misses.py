"""Turns a program's misses into searches."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lt_tuner.api import SearchRun, remarks
from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions
from lt_tuner.problems.limits import DEFAULT_MODEL_BUDGET_S, MAX_RANGE_M
from lt_tuner.problems.ranges import stretches
from lt_tuner.problems.rules import over_range
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.tuning.session import Outcome
from lt_tuner.workloads import Workload

_MOST_SEPARATE = 8  # values of M for one product
_WIDEST_GAP, _WIDEST_RATIO = 128, 3  # between two values of one range, whichever is the wider
_DOMINANT_SHARE = 0.25


def in_ranges(entries: Iterable[WorkloadEntry]) -> list[WorkloadEntry]:
    """Joins values of M that lie close together into ranges, for each product that ran at many."""
    families = defaultdict[tuple[Problem, bool], list[WorkloadEntry]](list)
    for entry in entries:
        families[entry.problem.at(1), entry.is_captured].append(entry)
    return [entry for family in families.values() for entry in _joined(family)]


def _joined(family: list[WorkloadEntry]) -> Iterator[WorkloadEntry]:
    if len(family) <= _MOST_SEPARATE:
        yield from family
        return
    dominant_us, runs = _DOMINANT_SHARE * sum(each.cost_us for each in family), list[list[WorkloadEntry]]()
    for entry in sorted(family, key=lambda each: each.problem.m):
        # A range spreads its calls evenly, which would hide the M of decoding among those of the prompts.
        if entry.cost_us >= dominant_us or entry.problem.m > MAX_RANGE_M:
            yield entry
        elif runs and _are_close(runs[-1][-1].problem.m, entry.problem.m):
            runs[-1].append(entry)
        else:
            runs.append([entry])
    for run in runs:
        try:
            first, last = _likely_ends(run)
            problem = over_range(run[0].problem.at(last), first)
            yield replace(run[0], problem=problem, count=sum(each.count for each in run))
        except InputError:  # such as a batch, which has no ranges
            yield from run


def _are_close(lower: int, higher: int) -> bool:
    return higher <= max(lower + _WIDEST_GAP, lower * _WIDEST_RATIO)


def _likely_ends(run: list[WorkloadEntry]) -> tuple[int, int]:
    """Scattered values are a sample of the requests' sizes, so the next requests may lie a little beyond."""
    lowest, highest = run[0].problem, run[-1].problem
    if len(run) <= _MOST_SEPARATE or len(run) > highest.m - lowest.m or run[0].is_captured:
        return lowest.m, highest.m
    # Whole stretches cost no more searches than their parts.
    every = list(stretches(lowest.between(1, MAX_RANGE_M)))
    first, last = (next(each for each in every if m <= each.m) for m in (lowest.m // 2, highest.m))
    return first.rows.start, last.m


def search_for(
    entries: Sequence[WorkloadEntry], budget: float | None, total_budget: float | None
) -> SearchRun:
    budget = DEFAULT_MODEL_BUDGET_S if budget is None else budget
    return SearchRun(Workload(counted=entries), ProblemOptions(), None, budget, total_budget, False, False)


def complaints(outcomes: Sequence[Outcome]) -> list[str]:
    failed = (each for each in outcomes if each.status == "failed")
    return [*remarks(outcomes), *(f"could not tune {each.problem}: {each.failure}" for each in failed)]


def search_command(misses: Path, cache: Path | None) -> str:
    return shlex.join(["lt-tuner", "search", "--from", str(misses), *["--cache", str(cache)] * bool(cache)])
