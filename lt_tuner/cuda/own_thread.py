"""A thread that still takes work after the main thread has returned, and in `atexit` handlers."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

from lt_tuner.errors import LtTunerError

Result = TypeVar("Result")

_lock = threading.Lock()


def on_own_thread(function: Callable[[], Result]) -> Result:
    """Runs the function on that thread, and returns its result or raises its error."""
    if sys.is_finalizing():  # no other thread runs any more, so the wait would never end
        raise LtTunerError("Python is shutting down: make this call in an atexit handler, not in __del__")
    with _lock:
        thread = _thread(os.getpid())
    if threading.get_ident() == thread.ident:
        return function()
    future = Future[Result]()
    thread.jobs.put((function, future))
    return future.result()


class _Thread:
    """A thread that libc starts, because Python 3.12 refuses to start one once it has begun to exit."""

    def __init__(self) -> None:
        self.ident: int | None = None
        self.jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        self._entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._serve)
        handle = ctypes.byref(ctypes.c_void_p())
        if status := ctypes.CDLL(None).pthread_create(handle, None, self._entry, None):
            raise LtTunerError(f"cannot start a thread: {os.strerror(status)}")

    def _serve(self, _: object) -> None:
        self.ident = threading.get_ident()
        while True:
            function, future = self.jobs.get()
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del function, future  # which may hold tensors


@cache
def _thread(pid: int) -> _Thread:
    """The process's one such thread, since a thread's first call to torch and cuBLAS takes milliseconds."""
    return _Thread()
