"""The file in which a program's misses are saved, which never takes the place of any other kind of file."""

import json
import os
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from io import FileIO
from pathlib import Path

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.store.output_file import check_writable, replaced_file, write_text, write_workload

_MOST_BYTES = 256 * 2**20
_KEYS = {*(each.name for each in fields(Problem)), "count", "gpu_us"}
_ENTRY_START = b'{"op": "'


class MissesFile:
    """The file that the user has named, which is emptied at once, or else a temporary one."""

    def __init__(self, named: Path | None) -> None:
        self._named = named and _replaceable(named)
        self._temporary: Path | None = None
        self._stream: FileIO | None = None
        if self._named:
            write_text(self._named, "")

    def add(self, problem: Problem) -> None:
        """Appends a miss, in case the run is killed. A line that cannot be written is left to `save`."""
        line = f"{json.dumps(WorkloadEntry(problem).as_json())}\n".encode()
        with suppress(OSError):
            if not self._stream:
                self._stream = FileIO(self._named or self._temporary_file(), "r+")
            end, found = self._stream.tell(), os.fstat(self._stream.fileno())
            if found.st_size != end or not stat.S_ISREG(found.st_mode):  # the program has taken it over
                return
            if self._stream.write(line) < len(line):
                self._stream.truncate(self._stream.seek(end))

    def save(self, entries: Sequence[WorkloadEntry]) -> tuple[Path | None, list[str]]:
        """Writes all the misses, and returns their file and any warnings for the user."""
        if self._stream:
            with suppress(OSError):
                self._stream.close()
        messages = []
        if self._named:
            try:
                write_workload(_replaceable(self._named), entries)
                return self._named, []
            except InputError as error:
                messages.append(str(error))
        if not entries:
            return None, messages
        self.remove_if_temporary()  # a new one is private, even if a cleaner has taken the old
        try:
            write_workload(self._temporary_file(), entries)
        except (InputError, OSError) as error:
            self.remove_if_temporary()
            return None, [*messages, f"the misses cannot be saved: {error}"]
        return self._temporary, messages

    def remove_if_temporary(self) -> None:
        if self._temporary:
            with suppress(OSError):
                self._temporary.unlink()
        self._temporary = None

    def _temporary_file(self) -> Path:
        descriptor, name = tempfile.mkstemp(".json", "lt-tuner-misses-")
        os.close(descriptor)
        self._temporary = Path(name)
        return self._temporary


def _replaceable(path: Path) -> Path:
    if replaced_file(path) is None:
        raise InputError(f"the misses need an ordinary file, which {path} is not")
    file = check_writable(path)
    if not os.path.exists(file):
        return file
    for descriptor in range(3):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), file.stat()):
                raise InputError(f"cannot write {path}: it is also the program's input or output")
    try:
        is_ours = file.stat().st_size <= _MOST_BYTES and _lists_misses(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not is_ours:
        raise InputError(f"{path} is not a list of misses, so it is not overwritten")
    return file


def _lists_misses(content: bytes) -> bool:
    """Whether the content is a list of misses: whole, cut short, or the lines that a killed run leaves."""
    with suppress(ValueError, RecursionError):
        value = json.loads(content)
        return all(map(_is_a_miss, value if isinstance(value, list) else [value]))
    return all(map(_is_a_line_of_misses, content.splitlines()))


def _is_a_line_of_misses(line: bytes) -> bool:
    line = line.strip().removesuffix(b",")
    try:
        return line in (b"", b"[", b"]") or _is_a_miss(json.loads(line))
    except (ValueError, RecursionError):
        return line.startswith(_ENTRY_START) and not line.endswith(b"}")


def _is_a_miss(value: object) -> bool:
    """Whether lt-tuner wrote the entry as a miss. A user's has fewer keys, and a trace's has a time."""
    return isinstance(value, dict) and value.keys() == _KEYS and value["gpu_us"] is None
