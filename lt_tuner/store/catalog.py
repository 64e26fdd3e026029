"""Looks records up across several cache directories."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from glob import glob
from pathlib import Path

from lt_tuner.errors import CacheError
from lt_tuner.problems import Problem
from lt_tuner.store import cache_file
from lt_tuner.store.cache_file import CacheFile
from lt_tuner.store.intervals import Interval, family_of, interval_of
from lt_tuner.store.record import Record, Target

OnError = Callable[[CacheError], None]
_SHAPE = re.compile(r"(?P<op>\S+) (?:(?P<first>\d{1,10})-)?(?P<m>\d{1,10})x(?P<weights>\S+)")


@dataclass(frozen=True)
class StoredRecord:
    path: Path
    target: Target
    record: Record

    def holds_under(self, cublaslt: int) -> bool:
        """Whether the record may be replayed with that library, if need be after the exact gate."""
        record, own = self.record, self.target.cublaslt
        if own == cublaslt or (record.is_own_kernel and not record.effort.match_torch):
            return True
        return own // 100 == cublaslt // 100 and not record.promises_bits


def precedence(file_rank: int, interval: Interval | None) -> tuple[bool, int, int]:
    """A sort key: a batch-invariant range first, then by file, then the exact M and the narrowest range."""
    return (not interval.batch_invariant, file_rank, len(interval.rows)) if interval else (True, file_rank, 0)


class Catalog:
    """One target's records. The first directory with a valid record for a problem wins.

    With `any_library`, the same card's records from other versions of cuBLASLt follow, the nearest first.
    """

    def __init__(
        self, directories: Sequence[Path], target: Target, on_error: OnError, any_library: bool = False
    ) -> None:
        self._target, self._on_error = target, on_error
        self._files = list(_read_all([path / target.file_name for path in directories], on_error, target))
        current = {key for file in self._files for key in file.entries}
        if any_library:
            self._files += _of_other_libraries(directories, target, on_error)
        self._torch_wrong: dict[tuple[str, str], set[str]] = {}
        self._rows: dict[tuple[str, str], list[range]] = {}
        self._intervals: dict[str, list[tuple[CacheFile, Interval]]] = {}
        for file in self._files:
            superseded = () if file.target == target else current
            for key, entry in file.entries.items():
                if interval := interval_of(key):
                    self._intervals.setdefault(interval.family, []).append((file, interval))
                if shape := _SHAPE.match(key):
                    rows = range(int(shape["first"] or shape["m"]), int(shape["m"]) + 1)
                    self._rows.setdefault((shape["op"], shape["weights"]), []).append(rows)
                # Even a record that will be refused is heeded here: caution only costs speed.
                if _says_torch_is_wrong(entry) and key not in superseded and len(words := key.split()) > 2:
                    first, _, rest = words[1].partition("x")
                    for m in interval.rows if interval else [first]:
                        self._torch_wrong.setdefault((words[0], f"{m}x{rest}"), set()).add(words[2])

    def holds(self, problem: Problem) -> bool:
        return bool(self._places(problem))

    def keeps_invariant(self, problem: Problem) -> bool:
        return bool(self._overlapping(problem, True))

    def serving(self, problem: Problem) -> Iterator[StoredRecord]:
        """The valid records that cover the problem's one M, the best first."""
        return _valid_records(self._places(problem), self._on_error)

    def records(self, key: str) -> Iterator[Record]:
        places = [(file, key) for file in self._files if key in file.entries]
        return (each.record for each in _valid_records(places, self._on_error))

    def intervals(self, problem: Problem, batch_invariant: bool = False) -> list[Record]:
        """The records of ranges that share some M with `problem`, in the order of M."""
        found = sorted(self._overlapping(problem, batch_invariant), key=lambda each: each[1].rows.start)
        places = [(file, interval.key) for file, interval in found]
        return [each.record for each in _valid_records(places, self._on_error)]

    def dtypes_torch_gets_wrong(self, problem: Problem) -> set[str]:
        """The types in which torch is on record as wrong at this M, N and K, whatever the other options."""
        return self._torch_wrong.get((problem.op, problem.shape), set())

    def rows_on_record(self, problem: Problem) -> list[range]:
        """The values of M that have some record at this N and K, whatever the types and other options."""
        return self._rows.get((problem.op, f"{problem.n}x{problem.k}"), [])

    def _places(self, problem: Problem) -> list[tuple[CacheFile, str]]:
        """The files and keys that cover the problem. This library's batch-invariant range allows no other."""
        invariant = self._overlapping(problem, True)[:1]
        found: list[tuple[CacheFile, str, Interval | None]]
        found = [(file, each.key, each) for file, each in invariant]
        if not (invariant and invariant[0][0].target == self._target):
            found += [(file, problem.key, None) for file in self._files if problem.key in file.entries]
            found += [(file, each.key, each) for file, each in self._overlapping(problem, False)]
        paths = [file.path for file in self._files]
        found.sort(key=lambda place: precedence(paths.index(place[0].path), place[2]))
        return [(file, key) for file, key, _ in found]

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


def list_records(directory: Path, on_error: OnError) -> Iterator[StoredRecord]:
    """Every valid record in `directory`, for any target."""
    return records_in(sorted(directory.glob("*.json")), on_error)


def records_in(paths: Sequence[Path], on_error: OnError) -> Iterator[StoredRecord]:
    places = ((file, key) for file in _read_all(paths, on_error) for key in file.entries)
    return _valid_records(places, on_error)


def _valid_records(places: Iterable[tuple[CacheFile, str]], on_error: OnError) -> Iterator[StoredRecord]:
    for file, key in places:
        try:
            yield StoredRecord(file.path, file.target, file.record(key))
        except CacheError as error:
            on_error(error)


def _of_other_libraries(directories: Sequence[Path], target: Target, on_error: OnError) -> list[CacheFile]:
    pattern = target.file_name_for("*")
    # Unlike `Path.glob`, this passes over a directory that the user may not reach.
    listed = (each / name for each in directories for name in glob(pattern, root_dir=each))
    paths = [path for path in listed if path.name != target.file_name]
    found = [file for file in _read_all(paths, on_error) if file.target.hardware == target.hardware]

    def distance(file: CacheFile) -> tuple[bool, int]:
        return file.target.cublaslt // 100 != target.cublaslt // 100, -file.target.cublaslt

    return sorted(found, key=distance)


def _read_all(paths: Sequence[Path], on_error: OnError, target: Target | None = None) -> Iterator[CacheFile]:
    for path in dict.fromkeys(paths):
        try:
            if file := cache_file.read(path, target):
                yield file
        except CacheError as error:
            on_error(error)


def _says_torch_is_wrong(entry: object) -> bool:
    rival = entry.get("torch") if isinstance(entry, dict) else None
    return isinstance(rival, dict) and rival.get("verdict") == "wrong"
