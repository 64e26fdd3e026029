"""Captures a model's work as a CUDA graph."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from lt_tuner.errors import UnsupportedError

Result = TypeVar("Result")


class Graphs:
    """Makes graphs that share their memory, so a replay may overwrite the results of any other."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None

    def capture(
        self, run: Callable[[], Result], warm_up: Callable[[], object], trial: Callable[[], object] | None
    ) -> Callable[[], Result]:
        """Returns a function that replays `run`. Raises UnsupportedError if `trial` waits for the GPU."""
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        with torch.cuda.device(self._device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                try:
                    warm_up()
                    if trial and _waits_for_the_gpu(trial):
                        raise UnsupportedError("its step reads results on the host")
                finally:
                    stream.synchronize()
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                result = run()
        self._pool = graph.pool()

        def replay() -> Result:
            graph.replay()
            return result

        return replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, since cuBLAS keeps a workspace for each


def _waits_for_the_gpu(run: Callable[[], object]) -> bool:
    """Finds out before a capture does, since a failed one can leave torch's random generator unusable."""
    waiting, before = set(), torch.cuda.get_sync_debug_mode()

    def note(message: object, *_: object, **__: object) -> None:
        if "called a synchronizing" in str(message):
            waiting.add(threading.get_ident())

    # The mode holds for all threads, so it only warns.
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return threading.get_ident() in waiting
