"""Which searches a workload calls for, in what order, and how long each may take."""

import time
from collections.abc import Sequence
from dataclasses import replace

from lt_tuner.problems import Problem
from lt_tuner.problems.ranges import stretches
from lt_tuner.problems.workload_entry import WorkloadEntry, costliest_first
from lt_tuner.tuning.messages import SearchOptions

_LEAST_BUDGET_S = 1.0
_SEARCHING_SHARE = 0.9  # of a total budget; saving and overruns take the rest


def parts_of(problem: Problem) -> list[Problem]:
    """The parts that are each searched and saved in one go. A batch-invariant range stays whole."""
    if problem.first_m is None or problem.batch_invariant:
        return [problem]
    return [part if len(part.rows) > 1 else part.at(part.m) for part in stretches(problem)]


def agenda(entries: Sequence[WorkloadEntry]) -> list[Problem]:
    return list(dict.fromkeys(part for each in costliest_first(entries) for part in parts_of(each.problem)))


def with_total_budget(
    total_s: float | None, options: SearchOptions, problems: Sequence[Problem], gpus: int = 1
) -> SearchOptions:
    """Gives each search an equal share of `total_s`. A rerun has the same shares, so skips what is done."""
    if total_s is None:
        return options
    searches = sum(len(list(stretches(each))) if each.batch_invariant else 1 for each in problems)
    share_s = max(_SEARCHING_SHARE * total_s * min(gpus / searches, 1), min(_LEAST_BUDGET_S, total_s / 2))
    return replace(options, budget_s=min(options.budget_s, share_s), deadline=time.monotonic() + total_s)
