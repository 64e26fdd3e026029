"""An older cache, as the source of a search's problems and of its first candidates."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from warnings import warn

from lt_tuner.errors import InputError, LtTunerWarning
from lt_tuner.problems import Problem
from lt_tuner.problems.workload_entry import WorkloadEntry, hull
from lt_tuner.store.catalog import StoredRecord, list_records, records_in
from lt_tuner.store.locations import PathLike
from lt_tuner.store.record import Record, Target


def read_older(source: PathLike) -> list[StoredRecord]:
    """The records in a cache file or a directory of them, the latest library's first."""
    path = Path(os.path.expanduser(source)).absolute()
    if not path.exists():
        raise InputError(f"there is no cache to upgrade at {source}")
    errors: list[Exception] = []
    found = list_records(path, errors.append) if path.is_dir() else records_in([path], errors.append)
    listed = sorted(found, key=lambda each: -each.target.cublaslt)
    if not listed:
        raise InputError(f"nothing to upgrade: {errors[0] if errors else f'{source} holds no records'}")
    for error in errors:
        warn(f"{error}; it is not upgraded", LtTunerWarning, stacklevel=2)
    return listed


class OldCache:
    def __init__(self, listed: Sequence[StoredRecord], target: Target) -> None:
        # This card's records from other libraries; else those from this library; else other cards'.
        own = [each for each in listed if each.target.hardware == target.hardware]
        chosen = [each for each in own if each.target != target] or own or listed
        self.paths = list(dict.fromkeys(each.path for each in chosen))
        self._families: dict[Problem, list[Record]] = {}
        for each in chosen:
            self._families.setdefault(each.record.problem.between(1, 1), []).append(each.record)

    def entries(self) -> list[WorkloadEntry]:
        return [entry for family in self._families.values() for entry in _entries_of(family)]

    def of(self, problem: Problem) -> list[Record]:
        """The records that share some M with `problem`, those that end where it does first."""
        family = self._families.get(problem.between(1, 1), ())
        shared = (record for record in family if record.problem.shared_rows(problem))
        return sorted(shared, key=lambda record: (record.problem != problem, record.problem.m != problem.m))


def _entries_of(family: Sequence[Record]) -> Iterator[WorkloadEntry]:
    """The records' problems. Intervals that touch become one range, which new winners will cut anew."""
    calls: dict[Problem, float] = {}
    for record in family:
        calls.setdefault(record.problem, record.calls)
    ranges: list[tuple[Problem, float]] = []
    for problem, count in sorted(calls.items(), key=lambda item: item[0].rows.start):
        if not problem.first_m:
            yield WorkloadEntry(problem, max(1, round(count)))
        elif ranges and problem.first_m <= ranges[-1][0].m + 1:
            ranges[-1] = hull(ranges[-1][0], problem), ranges[-1][1] + count
        else:
            ranges.append((problem, count))
    yield from (WorkloadEntry(problem, max(1, round(count))) for problem, count in ranges)
