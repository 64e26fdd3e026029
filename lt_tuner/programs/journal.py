"""How a process of `lt-tuner run` reports its hits and misses, so that they outlast it however it ends.

It tells the run of each new kind of miss over a socket, and counts in memory that it shares with the run.
It keeps no file and no descriptor, so it needs no rights, and the program can remove or close nothing of it.
"""

import ctypes
import json
import mmap
import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

from lt_tuner.problems import Problem

CELL_BYTES = 64  # a cache line, so that processes do not slow each other
CAPTURED = "captured"  # in place of a reason: an engine replays this miss in a CUDA graph
PATIENCE_S = 10
_PAUSE_S = 120


class Address(NamedTuple):
    """The run's abstract socket, with a secret for each end, since any user can connect or take the name."""

    name: str
    greeting: str
    answer: str


class Journal:
    def __init__(self, address: Address, warn: Callable[[str], None]) -> None:
        self._address, self._warn = address, warn
        self._cells: int | None = None
        self._resumes_at, self._has_warned = 0.0, False

    def cell(self, reason: str | None, by_default: bool, untuned: Problem | None) -> ctypes.c_int64:
        """A new counter for misses with that reason, or for hits. Never raises an error into the program."""
        if time.monotonic() >= self._resumes_at:
            try:
                return self._ask([os.getpid(), reason, by_default, untuned and asdict(untuned)])
            except Exception as error:
                if isinstance(error, TimeoutError):
                    self._resumes_at = time.monotonic() + _PAUSE_S
                has_outlived_the_run = self._cells and isinstance(error, ConnectionError)
                if not (has_outlived_the_run or self._has_warned):
                    self._has_warned = True
                    self._warn(f"process {os.getpid()} cannot report some of its misses: {error}")
        return ctypes.c_int64()

    def _ask(self, note: object) -> ctypes.c_int64:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as run:
            run.settimeout(PATIENCE_S)
            run.connect(f"\0{self._address.name}")
            run.send(self._address.greeting.encode(), socket.MSG_NOSIGNAL)
            if run.recv(256) != self._address.answer.encode():
                raise ConnectionRefusedError("the run has ended")
            run.send(json.dumps(note).encode(), socket.MSG_NOSIGNAL)
            offset, descriptors, _, _ = socket.recv_fds(run, 256, 1)
        if not descriptors:
            return ctypes.c_int64()
        try:
            self._cells = self._cells or _map_shared(descriptors[0])
        finally:
            os.close(descriptors[0])
        return ctypes.c_int64.from_address(self._cells + int(offset))


def _map_shared(descriptor: int) -> int:
    """Maps the file for the life of the process. Python's own `mmap` would keep a descriptor open."""
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_ssize_t
    size, access = ctypes.c_size_t(os.fstat(descriptor).st_size), mmap.PROT_READ | mmap.PROT_WRITE
    address: int = function(None, size, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address
