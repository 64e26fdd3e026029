"""Receives what the processes of `lt-tuner run` report through their journals."""

import ctypes
import fcntl
import json
import os
import resource
import secrets
import signal
import socket
import socketserver
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lt_tuner.problems import Problem
from lt_tuner.problems.limits import MAX_NAMED_MISSES
from lt_tuner.programs.journal import CAPTURED, CELL_BYTES, PATIENCE_S, Address

_MOST_BYTES = CELL_BYTES * 2**20  # only the pages that are written take memory
_POLL_S = 0.05
# Linux's, since some builds of Python lack `os.memfd_create` and these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _F_ADD_SEALS, _F_SEAL_SHRINK = 1, 2, 1033, 2


@dataclass
class Totals:
    processes: int = 0
    hits: int = 0
    defaults: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    untuned: Counter[Problem] = field(default_factory=Counter)
    captured: set[Problem] = field(default_factory=set)  # those that an engine replays in CUDA graphs
    is_full: bool = False  # so that some problems went unnamed


class _CellLabel(NamedTuple):
    pid: int
    reason: str | None  # None for hits
    by_default: bool
    untuned: Problem | None


class Collector(socketserver.ThreadingUnixStreamServer):
    """A server for one `with` block. A process that reports a new problem waits until `on_miss` returns."""

    socket_type, request_queue_size, daemon_threads = socket.SOCK_SEQPACKET, socket.SOMAXCONN, True

    def __init__(self, on_miss: Callable[[Problem], None]) -> None:
        self.address = Address(f"lt-tuner-{secrets.token_hex(8)}", secrets.token_hex(), secrets.token_hex())
        self._on_miss, self._lock, self._is_open = on_miss, threading.Lock(), True
        self._labels: list[_CellLabel] = []
        super().__init__(f"\0{self.address.name}", socketserver.BaseRequestHandler)
        self._memory = _shared_memory()

    def __enter__(self) -> "Collector":
        # The threads inherit the mask, so that signals go to the one that passes them on.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            threading.Thread(target=self.serve_forever, args=[_POLL_S], daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        with self._lock:
            self._is_open = False
            os.close(self._memory)

    def finish_request(self, request: Any, client_address: object) -> None:
        request.settimeout(PATIENCE_S)
        if not secrets.compare_digest(request.recv(256), self.address.greeting.encode()):
            return
        request.send(self.address.answer.encode())
        pid, reason, by_default, untuned = json.loads(request.recv(2**16))
        label = _CellLabel(pid, reason, by_default, untuned and Problem(**untuned))
        with self._lock:
            if not self._is_open:
                return
            offset = len(self._labels) * CELL_BYTES
            self._labels.append(label)
            if label.untuned and reason != CAPTURED:
                self._on_miss(label.untuned)
            if offset + CELL_BYTES <= os.fstat(self._memory).st_size:
                socket.send_fds(request, [b"%d" % offset], [self._memory])

    def handle_error(self, request: object, client_address: object) -> None:
        """Ignores the error, since a process may die or stall in the middle of a report."""

    def totals(self) -> Totals:
        with self._lock:
            labels = list(self._labels)
        cells = os.pread(self._memory, len(labels) * CELL_BYTES, 0)
        sizes = Counter(label.pid for label in labels)
        totals = Totals(len(sizes), is_full=max(sizes.values(), default=0) > MAX_NAMED_MISSES)
        for number, (_, reason, by_default, untuned) in enumerate(labels):
            cell = cells[number * CELL_BYTES : (number + 1) * CELL_BYTES]
            calls = int.from_bytes(cell[:8], sys.byteorder)
            if reason is None:
                totals.hits += calls
            elif reason == CAPTURED and untuned:
                totals.captured.add(untuned)
            elif calls := calls if len(cell) == CELL_BYTES else 1:  # there was no room to count it
                totals.reasons[reason] += calls
                totals.defaults += calls * by_default
                if untuned:
                    totals.untuned[untuned] += calls
        return totals


def _shared_memory() -> int:
    """Returns a memfd that cannot shrink, since a process that counted beyond its end would get SIGBUS."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.memfd_create(b"lt-tuner-counts", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    os.ftruncate(descriptor, _MOST_BYTES if limit == resource.RLIM_INFINITY else min(limit, _MOST_BYTES))
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    return descriptor
