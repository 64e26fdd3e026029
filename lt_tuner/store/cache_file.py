"""One cache file: read leniently, and replaced whole under a lock."""

import filecmp
import gc
import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any
from warnings import warn

from pydantic import ValidationError

from lt_tuner import files
from lt_tuner.errors import CacheError, LtTunerWarning, printable
from lt_tuner.problems.rules import unknown_part
from lt_tuner.problems.workload_entry import hull
from lt_tuner.store.intervals import interval_of
from lt_tuner.store.record import Record, Target

FORMAT = 1
MAX_FILE_BYTES = 256 * 2**20
_LOCK_TIMEOUT_S = 60


class DamagedFileError(CacheError):
    """The file is no cache file of any format."""


class UnknownRecordError(CacheError):
    """The record is of a kind that only a later release knows."""


@dataclass(frozen=True)
class CacheFile:
    """A parsed file. Entries stay JSON until read, so it opens fast and a bad one spoils no other."""

    path: Path
    target: Target
    entries: dict[str, Any]

    def record(self, key: str) -> Record:
        entry, name = self.entries[key], f"{self.path}: record '{printable(key)}'"
        if isinstance(entry, dict) and (part := unknown_part(entry.get("problem"))):
            raise UnknownRecordError(f"{name} has {part}, which this release does not know")
        try:
            record = Record.model_validate(entry)
            record.model_dump_json()  # which refuses lone surrogates, as every later output would
        except ValidationError as error:
            raise CacheError(f"{name} is malformed: {_first_error(error)}") from None
        except ValueError:
            raise CacheError(f"{name} is malformed: some of its text is not Unicode") from None
        if record.problem.key != key or record.checksum != record.checksum_for(self.target):
            raise CacheError(f"{name} was changed after it was verified")
        return record


def read(path: Path, target: Target | None = None) -> CacheFile | None:
    """The file at `path`, which must be for `target` if one is given, or None if there is no file."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise CacheError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise CacheError(f"{path} cannot be read: {error.strerror}") from None
    file = _parse(path, content)
    if target is not None and file.target != target:
        raise CacheError(f"{path} holds records for {file.target}, not for {target}")
    return file


def save(directory: Path, target: Target, *records: Record) -> Path:
    """Merges `records` into the target's file. A reader sees the old file or the new, never a part."""
    path = directory / target.file_name
    with _locked(path) as real:
        try:
            old = read(path, target)
        except DamagedFileError as error:
            old, spare = None, real.rename(_spare_name(real, "damaged"))
            warn(f"{error}; it is kept as {spare.name}", LtTunerWarning, stacklevel=2)
        entries = _surviving_entries(records, old.entries if old else {})
        entries |= {record.problem.key: record.sealed(target).model_dump(mode="json") for record in records}
        if old is None or entries != old.entries:
            document = {"format": FORMAT, "target": target.model_dump(), "records": entries}
            text = json.dumps(document, indent=1, sort_keys=True) + "\n"
            # One draft's name is enough under the lock, and the next writer clears what a killed one left.
            files.replace_file(real, text.encode(), draft=real.with_suffix(".tmp"))
    return path


def check_writable(directory: Path, target: Target) -> None:
    """Raises what `save` would, before a search spends its time."""
    path = directory / target.file_name
    with _locked(path) as real, tempfile.TemporaryFile(dir=real.parent):
        _check_replaceable(real)
        with suppress(DamagedFileError):
            read(path, target)


def is_named_as_one(path: Path) -> bool:
    """Whether the path is named like a cache file of any target, or a spare copy of one."""
    return bool(re.search(r"_\d+sm_cublaslt-\d+\.", path.name))


def keep_a_copy(path: Path) -> Path:
    """Copies the file to a name beside it that no lookup reads, and returns the copy."""
    with _locked(path):
        same = (each for each in path.parent.glob(f"{path.stem}.old-*") if filecmp.cmp(each, path, False))
        return next(same, None) or shutil.copyfile(path, _spare_name(path, "old"))


def _surviving_entries(records: Sequence[Record], entries: dict[str, Any]) -> dict[str, Any]:
    """The entries less the intervals that the records' range replaces, wherever those were cut."""
    parts = [record.problem for record in records if record.problem.first_m]
    if not (new := parts and interval_of(reduce(hull, parts).key)):
        return dict(entries)
    return {
        key: entry
        for key, entry in entries.items()
        if not ((old := interval_of(key)) and old.gives_way_to(new))
    }


def _parse(path: Path, content: bytes) -> CacheFile:
    if not content.strip():
        raise DamagedFileError(f"{path} is empty")
    try:
        document = _load(content)
    except UnicodeDecodeError:
        raise DamagedFileError(f"{path} is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is cut short or is not JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise CacheError(f"{path} has format {version}, but this lt-tuner reads up to {FORMAT}: upgrade it")
    if version != FORMAT or not isinstance(document.get("records"), dict):
        raise DamagedFileError(f"{path} is not an lt-tuner cache file")
    try:
        return CacheFile(path, Target.model_validate(document.get("target")), document["records"])
    except ValidationError as error:
        raise DamagedFileError(f"{path} has a malformed target: {_first_error(error)}") from None


def _load(content: bytes) -> Any:
    """Parses JSON with garbage collection off, which would treble a time that the first call waits for."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return json.loads(content)
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    real = files.followed(path)
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(real, _LOCK_TIMEOUT_S):
            yield real
    except TimeoutError:
        raise CacheError(f"another process has held the lock on {path} for {_LOCK_TIMEOUT_S} s") from None
    except OSError as error:
        cause = "it is not a directory" if real.parent.is_file() else error.strerror
        raise CacheError(f"cannot write to the cache {real.parent}: {cause}") from None


def _check_replaceable(path: Path) -> None:
    directory = path.parent.stat()
    owners = (0, directory.st_uid, path.stat().st_uid if path.exists() else os.geteuid())
    if directory.st_mode & stat.S_ISVTX and os.geteuid() not in owners:
        raise CacheError(
            f"cannot write to the cache {path.parent}: {path.name} is another user's, "
            "and the directory's sticky bit forbids replacing it (chmod -t lifts that)"
        )


def _spare_name(path: Path, kind: str) -> Path:
    names = (path.with_suffix(f".{kind}-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def _first_error(error: ValidationError) -> str:
    fault = error.errors()[0]
    return printable(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": "))
