"""Writes a file that the user has named, whole or not at all, and never over a cache file."""

import errno
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lt_tuner.errors import CacheError, InputError
from lt_tuner.files import replace_file
from lt_tuner.problems.workload_entry import WorkloadEntry, costliest_first
from lt_tuner.store import cache_file
from lt_tuner.store.locations import PathLike

_OPEN_STREAM = re.compile(r"-|/dev/std(?P<name>out|err)|(?:/dev|/proc/self)/fd/(?P<number>[0-9]{1,6})")


def write_text(path: PathLike, text: str) -> None:
    """Writes UTF-8, and makes missing directories. "-" is standard output."""
    given, content = check_writable(path), text.encode(errors="replace")
    with _clear_errors(path):
        if stream := _OPEN_STREAM.fullmatch(str(given)):
            # Opening it again would empty a file that the shell appends to.
            descriptor = int(stream["number"] or (2 if stream["name"] == "err" else 1))
            with open(descriptor, "wb", closefd=False) as opened:
                opened.write(content)
        elif file := replaced_file(given):
            replace_file(file, content)
        else:
            given.write_bytes(content)


def check_writable(path: PathLike) -> Path:
    """Raises what `write_text` would, and changes nothing. Returns a path that outlasts a `chdir`."""
    given = Path(os.path.expanduser(path))
    with _clear_errors(path):
        if file := replaced_file(given):
            if _is_cache_file(file):
                raise InputError(
                    f"cannot write {path}: it is an lt-tuner cache file, and holds measured records"
                )
            if file.exists():
                file.open("ab").close()  # a rename alone would not heed a read-only file
            tempfile.TemporaryFile(dir=next(filter(Path.exists, file.parents))).close()
        elif given.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    return file or given


def replaced_file(path: PathLike) -> Path | None:
    """The file whose content a write would replace. None for a stream, a pipe or a device."""
    given = Path(os.path.expanduser(path))
    if _OPEN_STREAM.fullmatch(str(given)) or (os.path.exists(given) and not os.path.isfile(given)):
        return None
    return Path(os.path.realpath(given))


@contextmanager
def _clear_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has seen enough, and typer ends quietly
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"cannot write {path}: a part of its path is a file, not a directory") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _is_cache_file(path: Path) -> bool:
    try:
        return cache_file.read(path) is not None
    except CacheError:
        # A damaged file, or one of a newer format, may still be mended or read.
        return path.is_file() and cache_file.is_named_as_one(path)


def write_workload(path: PathLike, entries: Iterable[WorkloadEntry]) -> None:
    """Writes the entries as the JSON that `--from` reads."""
    lines = ",\n".join(json.dumps(entry.as_json()) for entry in costliest_first(entries))
    write_text(path, f"[\n{lines}\n]\n")
