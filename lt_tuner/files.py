"""Replaces and locks files that other processes and users share."""

import fcntl
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

_POLL_S = 0.02


def followed(path: Path) -> Path:
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def replace_file(path: Path, content: bytes, draft: Path | None = None) -> None:
    """Replaces the content atomically. A link to the file, its mode and its group stay."""
    path = followed(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f".lt-tuner-{secrets.token_hex(4)}.tmp")
    draft.unlink(missing_ok=True)
    # Whoever opened the draft before it had the old file's mode could read it afterwards.
    opener = partial(os.open, mode=0o600 if path.exists() else 0o666)
    try:
        with open(draft, "xb", opener=opener) as stream:
            with suppress(FileNotFoundError, PermissionError):
                old = path.stat()
                os.fchmod(stream.fileno(), stat.S_IMODE(old.st_mode))
                os.fchown(stream.fileno(), -1, old.st_gid)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, patience_s: float) -> Iterator[None]:
    """Holds the file's lock. Raises TimeoutError if a holder leaves `path` unchanged for `patience_s`."""
    descriptor = _open_lock(path.with_suffix(".lock"))
    try:
        seen, deadline = _stamp(path), time.monotonic() + patience_s
        while not _try_lock(descriptor):
            if (stamp := _stamp(path)) != seen:
                seen, deadline = stamp, time.monotonic() + patience_s
            elif time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLL_S)
        yield
    finally:
        os.close(descriptor)


def _open_lock(path: Path) -> int:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        # Reading is enough for flock, except on NFS.
        mode = os.O_RDWR if os.access(path, os.W_OK, effective_ids=True) else os.O_RDONLY
        return os.open(path, mode | os.O_NOFOLLOW)
    with suppress(PermissionError):  # a file system with no modes
        os.fchmod(descriptor, 0o666)  # whatever the umask, since the next writer may be another user
    return descriptor


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
