"""Looks records up across several cache directories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lt_tuner.errors import CacheError
from lt_tuner.problems import Problem
from lt_tuner.store import cache_file
from lt_tuner.store.cache_file import CacheFile
from lt_tuner.store.intervals import Interval, family_of, interval_of
from lt_tuner.store.record import Record, Target

Complain = Callable[[CacheError], None]


class Catalog:
    """One target's records. The first directory with a sound record for a problem wins."""

    def __init__(self, directories: Sequence[Path], target: Target, complain: Complain) -> None:
        self._complain = complain
        self._files = list(_read_all([path / target.file_name for path in directories], complain, target))
        self._torch_wrong: dict[tuple[str, str], set[str]] = {}
        self._intervals: dict[str, list[tuple[CacheFile, Interval]]] = {}
        for file in self._files:
            for key, entry in file.entries.items():
                if interval := interval_of(key):
                    self._intervals.setdefault(interval.family, []).append((file, interval))
                # Even a record that will be refused is heeded here: caution only costs speed.
                if _says_torch_is_wrong(entry) and len(words := key.split()) > 2:
                    first, _, rest = words[1].partition("x")
                    for m in interval.rows if interval else [first]:
                        self._torch_wrong.setdefault((words[0], f"{m}x{rest}"), set()).add(words[2])

    def holds(self, problem: Problem) -> bool:
        return bool(self._places(problem))

    def keeps_invariant(self, problem: Problem) -> bool:
        return bool(self._overlapping(problem, True))

    def serving(self, problem: Problem) -> Iterator[Record]:
        """For one M, the best first."""
        return self._sound(self._places(problem))

    def records(self, key: str) -> Iterator[Record]:
        return self._sound([(file, key) for file in self._files if key in file.entries])

    def intervals(self, problem: Problem, batch_invariant: bool = False) -> list[Record]:
        """Those that share some M with `problem`, in the order of M."""
        found = sorted(self._overlapping(problem, batch_invariant), key=lambda each: each[1].rows.start)
        return list(self._sound([(file, interval.key) for file, interval in found]))

    def dtypes_torch_gets_wrong(self, problem: Problem) -> set[str]:
        """The types in which torch is on record as wrong at this M, N and K, whatever the other options."""
        return self._torch_wrong.get((problem.op, problem.shape), set())

    def _places(self, problem: Problem) -> list[tuple[CacheFile, str]]:
        """A batch-invariant range allows no other plan. Else the exact M is first, and then the narrowest."""
        if invariant := self._overlapping(problem, True):
            return [(file, interval.key) for file, interval in invariant[:1]]
        around = sorted(self._overlapping(problem, False), key=lambda each: len(each[1].rows))
        keys = [problem.key, *dict.fromkeys(interval.key for _, interval in around)]
        return [(file, key) for file in self._files for key in keys if key in file.entries]

    def _overlapping(self, problem: Problem, batch_invariant: bool) -> list[tuple[CacheFile, Interval]]:
        if not self._intervals:
            return []
        first, last = problem.first_m or problem.m, problem.m
        return [
            (file, interval)
            for file, interval in self._intervals.get(family_of(problem), ())
            if interval.batch_invariant == batch_invariant and first < interval.rows.stop
            if interval.rows.start <= last
        ]

    def _sound(self, places: Sequence[tuple[CacheFile, str]]) -> Iterator[Record]:
        for file, key in places:
            try:
                yield file.record(key)
            except CacheError as error:
                self._complain(error)


@dataclass(frozen=True)
class Listed:
    path: Path
    target: Target
    record: Record


def list_records(directory: Path, complain: Complain) -> Iterator[Listed]:
    """Every sound record in `directory`, for any target."""
    return records_in(sorted(directory.glob("*.json")), complain)


def records_in(paths: Sequence[Path], complain: Complain) -> Iterator[Listed]:
    for file in _read_all(paths, complain):
        for key in file.entries:
            try:
                yield Listed(file.path, file.target, file.record(key))
            except CacheError as error:
                complain(error)


def _read_all(paths: Sequence[Path], complain: Complain, target: Target | None = None) -> Iterator[CacheFile]:
    for path in dict.fromkeys(paths):
        try:
            if file := cache_file.read(path, target):
                yield file
        except CacheError as error:
            complain(error)


def _says_torch_is_wrong(entry: object) -> bool:
    rival = entry.get("torch") if isinstance(entry, dict) else None
    return isinstance(rival, dict) and rival.get("verdict") == "wrong"
