"""The hits and misses of a program's processes, in files that outlast a process however it ends.

Each process counts in a file that it has mapped, and notes what each cell counts on a line of another.
"""

import ctypes
import json
import mmap
import os
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from lt_tuner.problems import Problem
from lt_tuner.problems.limits import MAX_NAMED_MISSES
from lt_tuner.problems.workload_entry import WorkloadEntry

_CELL_BYTES = ctypes.sizeof(ctypes.c_int64)
_CELLS = 2 * MAX_NAMED_MISSES  # with room for the misses that name no problem


@dataclass
class Totals:
    processes: int = 0
    hits: int = 0
    defaults: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    untuned: Counter[Problem] = field(default_factory=Counter)
    is_full: bool = False  # so that some problems went unnamed


class Journal:
    def __init__(self, directory: Path, misses: Path) -> None:
        self._directory, self._misses, self._pid = directory, misses, 0

    def cell(self, reason: str | None, by_default: bool, untuned: Problem | None) -> ctypes.c_int64:
        """A new one, for misses with that reason, or for hits."""
        if self._pid != os.getpid():  # a forked process still counts in its parent's older cells
            self._open()
        number = next(self._numbers)
        if untuned:
            _append(self._misses, WorkloadEntry(untuned).as_json())
        _append(self._index, [number, reason, by_default, untuned and asdict(untuned)])
        return ctypes.c_int64.from_buffer(self._cells, number * _CELL_BYTES)

    def _open(self) -> None:
        descriptor, name = tempfile.mkstemp(".cells", dir=self._directory)
        with open(descriptor, "r+b") as file:
            file.write(bytes(_CELLS * _CELL_BYTES))  # on a full disk, a sparse file would crash a later count
            file.flush()
            self._cells = mmap.mmap(descriptor, 0)
        self._index, self._numbers, self._pid = Path(name).with_suffix(".index"), count(), os.getpid()


def _append(path: Path, value: object) -> None:
    """In one write, so that the lines of several processes do not mix."""
    with path.open("ab", buffering=0) as file:
        file.write(f"{json.dumps(value)}\n".encode())


def read_journals(directory: Path) -> Totals:
    totals = Totals()
    for index in directory.glob("*.index"):
        *lines, _ = index.read_bytes().split(b"\n")
        cells = memoryview(index.with_suffix(".cells").read_bytes()).cast("q")
        totals.processes += 1
        totals.is_full |= len(lines) > MAX_NAMED_MISSES
        for number, reason, by_default, untuned in map(json.loads, lines):
            if reason is None:
                totals.hits += cells[number]
            elif calls := cells[number]:
                totals.reasons[reason] += calls
                totals.defaults += calls * by_default
                if untuned:
                    totals.untuned[Problem(**untuned)] += calls
    return totals
