"""Stored records, card by card, with the figures that follow from each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lt_tuner.problems import Problem
from lt_tuner.problems.limits import MAX_RANGE_M
from lt_tuner.problems.workload_entry import CallCounts
from lt_tuner.reports.coverage import Coverage
from lt_tuner.store.catalog import StoredRecord, precedence
from lt_tuner.store.intervals import interval_of
from lt_tuner.store.locations import shipped_cache
from lt_tuner.store.record import Record, Target

# Far beyond any measurement, and small enough that products and ratios of figures stay finite.
_LARGEST_FIGURE = 1e30


class Floor(NamedTuple):
    """The roofline: the least time that the card's measured rates allow."""

    time_us: float
    bound: str  # "memory" or "arithmetic"
    unmeasured: str | None  # the other of the two, if it has no rate: the true floor may then be higher


@dataclass(frozen=True)
class Entry:
    record: Record
    calls: float
    served: list[int]  # the M at which the dispatcher prefers it to every other record
    shipped: bool

    @property
    def problem(self) -> Problem:
        return self.record.problem

    @property
    def torch_is_wrong(self) -> bool:
        return self.record.torch.verdict == "wrong"

    @property
    def torch_us(self) -> float | None:
        """torch's time, or None where torch is wrong, since a wrong answer is no baseline."""
        return None if self.torch_is_wrong else self.record.torch.time_us

    @property
    def gain(self) -> float | None:
        return None if self.torch_is_wrong else self.record.gain

    @property
    def saved_us(self) -> float | None:
        """The time saved over all of the problem's calls."""
        return None if self.torch_us is None else self.calls * (self.torch_us - self.record.time_us)

    @property
    def floor(self) -> Floor | None:
        record, rates = self.record, self.record.calibration
        return floor_of(record.bytes_moved, record.flop, rates.read_gb_s, rates.tflop_s) if rates else None

    @property
    def share_of_limit(self) -> float | None:
        return self.floor.time_us / self.record.time_us if self.floor else None


@dataclass
class CardEntries:
    target: Target
    entries: list[Entry]  # those that were asked for
    records: list[Record]  # all of the card's, as evidence for advice
    coverage: Coverage | None = None  # of a workload, if one was given


def floor_of(nbytes: float, flop: float, gb_s: float | None, tflop_s: float | None) -> Floor | None:
    times = {"memory": gb_s and nbytes / gb_s / 1e3, "arithmetic": tflop_s and flop / tflop_s / 1e6}
    known = {bound: time for bound, time in times.items() if time is not None}
    if not known:
        return None
    bound = max(known, key=known.__getitem__)
    return Floor(known[bound], bound, next(iter(times.keys() - known.keys()), None))


def by_card(
    listed: Iterable[StoredRecord],
    wanted: Callable[[Problem], bool],
    calls: CallCounts | None,
    warn: Callable[[str], None],
) -> list[CardEntries]:
    """Groups the wanted records by card, keeping each problem's first. `calls` replaces stored counts."""
    targets: dict[Target, dict[str, StoredRecord]] = {}
    for each in listed:
        if _is_plausible(each.record):
            targets.setdefault(each.target, {}).setdefault(each.record.problem.key, each)
        else:
            warn(f"{each.path}: record {each.record.problem.key!r} has figures that no search gives")
    cards = []
    for target, found in targets.items():
        served = _served(list(found.values()))
        entries = [
            _entry(each, served[key], calls) for key, each in found.items() if wanted(each.record.problem)
        ]
        if entries:
            cards.append(CardEntries(target, entries, [each.record for each in found.values()]))
    return cards


def _entry(listed: StoredRecord, served: list[int], calls: CallCounts | None) -> Entry:
    record = listed.record
    # Only where it is served, so that a call which two records cover is counted once.
    count = round(sum(calls.of(record.problem.at(m)) for m in served), 6) if calls else record.calls
    return Entry(record, count, served, listed.path.parent == shipped_cache())


def _served(listed: list[StoredRecord]) -> dict[str, list[int]]:
    files = list(dict.fromkeys(each.path for each in listed))
    ordered = sorted(
        listed, key=lambda each: precedence(files.index(each.path), interval_of(each.record.problem.key))
    )
    served: dict[str, list[int]] = {}
    taken: dict[Problem, set[int]] = {}
    for problem in (each.record.problem for each in ordered):
        rows = taken.setdefault(problem.at(1), set())
        served[problem.key] = [m for m in problem.rows if m not in rows]
        rows.update(problem.rows)
    return served


def _is_plausible(record: Record) -> bool:
    """Whether a search could have measured these figures, which the checksum does not cover."""
    problem, effort, rates = record.problem, record.effort, record.calibration
    positive = [
        *(problem.m, problem.n, problem.k, problem.batch),
        *(record.time_us, record.torch.time_us, record.gain, *effort.deciles_us),
        *((rates.read_gb_s, rates.tflop_s) if rates else ()),
    ]
    counts = [record.flop, record.bytes_moved, record.calls, effort.tried, *effort.rejected.values()]
    return (
        all(each is None or 1 / _LARGEST_FIGURE < each < _LARGEST_FIGURE for each in positive)
        and all(0 <= each < _LARGEST_FIGURE for each in counts)
        and (problem.first_m is None or 1 <= problem.first_m <= problem.m <= MAX_RANGE_M)
    )
