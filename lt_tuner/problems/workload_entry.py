"""A problem, and how much a workload uses it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from itertools import accumulate

from lt_tuner.problems.attention import attention_of
from lt_tuner.problems.experts import expert_size, experts_in_use, slots
from lt_tuner.problems.problem import BITS, Problem, is_full_fp32
from lt_tuner.problems.rules import RULES, over_range

# A Hopper card's, roughly. They only rank problems.
_BYTES_A_US, _16_BIT_FLOP_A_US, _FP32_FLOP_A_US, _LAUNCH_US = 3e6, 7e8, 5e7, 2.0


@dataclass(frozen=True)
class WorkloadEntry:
    problem: Problem
    count: int = 1
    gpu_us: float | None = None  # of all its calls together, where that was measured
    is_captured: bool = False  # in an engine's CUDA graph, whose replays are not counted

    @property
    def cost_us(self) -> float:
        return self.count * estimated_us(self.problem) if self.gpu_us is None else self.gpu_us

    def as_json(self) -> dict[str, object]:
        return {**asdict(self.problem), "count": self.count, "gpu_us": self.gpu_us}


class CallCounts:
    """How often a workload runs a problem. A range's count is spread evenly over its values of M."""

    def __init__(self, entries: Iterable[WorkloadEntry] = ()) -> None:
        changes = defaultdict[Problem, defaultdict[int, Fraction]](lambda: defaultdict(Fraction))
        for entry in entries:
            rows, family = entry.problem.rows, changes[entry.problem.at(1)]
            family[rows.start] += Fraction(entry.count / len(rows))
            family[rows.stop] -= Fraction(entry.count / len(rows))
        # The M at which the calls for each M change, and those calls. Fractions return to exactly 0.
        self._steps = {
            family: (sorted(at), list(map(float, accumulate(at[m] for m in sorted(at)))))
            for family, at in changes.items()
        }

    def of(self, problem: Problem) -> float:
        (starts, calls), rows = self._steps.get(problem.at(1), ([], [])), problem.rows
        first, last = max(bisect_right(starts, rows.start) - 1, 0), bisect_left(starts, rows.stop)
        return sum(
            calls[at] * (min(starts[at + 1], rows.stop) - max(starts[at], rows.start))
            for at in range(first, min(last, len(starts) - 1))
        )


def estimated_us(problem: Problem) -> float:
    m, n, k = problem.m, problem.n, problem.k
    if RULES[problem.op].is_scan:
        return _LAUNCH_US + m * n * k * (BITS[problem.dtype] + BITS[problem.out_dtype]) / 8 / _BYTES_A_US
    if RULES[problem.op].has_heads:
        return _LAUNCH_US + problem.batch * attention_of(problem).kv_heads * n * k * 4 / _BYTES_A_US
    a_bits = BITS[problem.dtype]
    read, multiplied = n * k, m * n * k
    if problem.experts:
        read = round(experts_in_use(problem) * expert_size(problem))
        multiplied = slots(problem) * expert_size(problem)
    nbytes = (m * k * a_bits + read * BITS.get(problem.dtype_b, 4) + m * n * BITS[problem.out_dtype]) / 8
    rate = _FP32_FLOP_A_US if is_full_fp32(problem.dtype) else _16_BIT_FLOP_A_US * 16 / max(a_bits, 8)
    return _LAUNCH_US + problem.batch * max(nbytes / _BYTES_A_US, 2 * multiplied / rate)


def merged(entries: Iterable[WorkloadEntry]) -> list[WorkloadEntry]:
    """Lists each problem once, in order. Batch-invariant ones that differ only in M become one range."""
    found: dict[Problem, WorkloadEntry] = {}
    for entry in entries:
        problem = entry.problem
        key = problem.between(1, 1) if problem.batch_invariant else problem
        if known := found.get(key):
            measured = known.gpu_us is not None or entry.gpu_us is not None
            entry = WorkloadEntry(
                hull(known.problem, problem) if problem.batch_invariant else problem,
                known.count + entry.count,
                known.cost_us + entry.cost_us if measured else None,
                known.is_captured or entry.is_captured,
            )
        found[key] = entry
    return list(found.values())


def hull(first: Problem, second: Problem) -> Problem:
    """Returns the smallest range of M that holds both problems."""
    return first.between(min(first.rows.start, second.rows.start), max(first.m, second.m))


def made_invariant(entry: WorkloadEntry) -> WorkloadEntry:
    return replace(entry, problem=over_range(entry.problem, entry.problem.rows.start, True))


def costliest_first(entries: Iterable[WorkloadEntry]) -> list[WorkloadEntry]:
    """Sorts by cost, but captured problems come before all others, since most steps replay them."""
    return sorted(entries, key=lambda entry: (not entry.is_captured, -entry.cost_us))
