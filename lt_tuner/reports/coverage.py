"""The part of a workload that a card's records do not cover."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from lt_tuner.problems import Problem
from lt_tuner.problems.workload_entry import WorkloadEntry, estimated_us
from lt_tuner.reports.units import plural


@dataclass(frozen=True)
class Gap:
    problem: Problem  # of a range, only the values of M that lack a record
    share: float  # of the workload's time

    @property
    def percent(self) -> str:
        return _percent(self.share)


@dataclass(frozen=True)
class Coverage:
    problems: int
    lacking: int  # wholly or in part
    gaps: list[Gap]  # the costliest first
    is_measured: bool  # whether the workload has GPU times
    has_counts: bool  # whether it is more than a list of shapes

    @property
    def missing_share(self) -> float:
        return sum(gap.share for gap in self.gaps)

    def __str__(self) -> str:
        if not self.gaps:
            return f"Every problem of the workload ({self.problems:,}) has a record."
        share = f"{'' if self.is_measured else 'an estimated '}{_percent(self.missing_share)}"
        return (
            f"Records are missing for {self.lacking:,} of the workload's "
            f"{plural(self.problems, 'problem')}, or {share} of its time."
        )


def coverage_of(workload: Sequence[WorkloadEntry], recorded: Iterable[Problem]) -> Coverage:
    covered = defaultdict[Problem, set[int]](set)
    for problem in recorded:
        covered[problem.at(1)].update(problem.rows)
    total_us, gaps, lacking = sum(entry.cost_us for entry in workload) or 1, list[Gap](), 0
    for entry in workload:
        whole = entry.problem
        runs = [(known, list(run)) for known, run in groupby(whole.rows, covered[whole.at(1)].__contains__)]
        weights = [len(run) * estimated_us(whole.at(run[len(run) // 2])) for _, run in runs]
        scale = entry.cost_us / total_us / sum(weights)
        gaps += (
            Gap(whole.between(run[0], run[-1]) if run[1:] else whole.at(run[0]), weight * scale)
            for (known, run), weight in zip(runs, weights, strict=True)
            if not known
        )
        lacking += not all(known for known, _ in runs)
    is_measured = all(entry.gpu_us is not None for entry in workload)
    has_counts = is_measured or any(entry.count != 1 for entry in workload)
    return Coverage(len(workload), lacking, sorted(gaps, key=lambda gap: -gap.share), is_measured, has_counts)


def _percent(share: float) -> str:
    return "under 1%" if share < 0.005 else "over 99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"
