"""Looks records up across several cache directories."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lt_tuner.errors import CacheError
from lt_tuner.problems import Problem
from lt_tuner.store import cache_file
from lt_tuner.store.record import Record, Target

Complain = Callable[[CacheError], None]


class Catalog:
    """One target's records. The first directory with a sound record for a problem wins."""

    def __init__(self, directories: Sequence[Path], target: Target, complain: Complain) -> None:
        self._complain = complain
        self._files = list(_read_all([path / target.file_name for path in directories], complain, target))
        self._torch_wrong: dict[tuple[str, str], set[str]] = {}
        for file in self._files:
            for key, entry in file.entries.items():
                # Even a record that will be refused is heeded here: caution only costs speed.
                if _says_torch_is_wrong(entry) and len(words := key.split()) > 2:
                    self._torch_wrong.setdefault((words[0], words[1]), set()).add(words[2])

    def holds(self, key: str) -> bool:
        return any(key in file.entries for file in self._files)

    def records(self, key: str) -> Iterator[Record]:
        for file in self._files:
            if key in file.entries:
                try:
                    yield file.record(key)
                except CacheError as error:
                    self._complain(error)

    def dtypes_torch_gets_wrong(self, problem: Problem) -> set[str]:
        """The types in which torch is on record as wrong at this M, N and K, whatever the other options."""
        return self._torch_wrong.get((problem.op, problem.shape), set())


@dataclass(frozen=True)
class Listed:
    path: Path
    target: Target
    record: Record


def list_records(directory: Path, complain: Complain) -> Iterator[Listed]:
    """Every sound record in `directory`, for any target."""
    for file in _read_all(sorted(directory.glob("*.json")), complain):
        for key in file.entries:
            try:
                yield Listed(file.path, file.target, file.record(key))
            except CacheError as error:
                complain(error)


def _read_all(
    paths: Sequence[Path], complain: Complain, target: Target | None = None
) -> Iterator[cache_file.CacheFile]:
    for path in dict.fromkeys(paths):
        try:
            if file := cache_file.read(path, target):
                yield file
        except CacheError as error:
            complain(error)


def _says_torch_is_wrong(entry: object) -> bool:
    rival = entry.get("torch") if isinstance(entry, dict) else None
    return isinstance(rival, dict) and rival.get("verdict") == "wrong"
