"""Runs a test on the device in the middle of a user's call, and leaves no trace in that call."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import TypeVar

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.cuda import driver
from lt_tuner.cuda.own_thread import on_own_thread

Result = TypeVar("Result")


def aside(device: torch.device, test: Callable[[], Result]) -> Result:
    """Runs `test` outside any capture, on another thread, which lacks the caller's tracers or autocast."""
    stream = None
    if device.type == "cuda":
        with driver.setting_up(device):
            stream = _spare_stream(device.index) if pytorch.is_capturing() else torch.cuda.current_stream()

    def run() -> Result:
        driver.this_thread.is_dispatching = True
        with driver.setting_up(device), torch.cuda.stream(stream) if stream is not None else nullcontext():
            return test()

    return on_own_thread(run)


@cache
def _spare_stream(index: int) -> torch.cuda.Stream:
    """A stream from outside torch's pool, any of whose streams may be part of the capture."""
    handle = driver.call("cuStreamCreate", driver.api().CUstream_flags.CU_STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(int(handle), index)
