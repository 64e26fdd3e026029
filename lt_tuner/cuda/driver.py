"""The CUDA driver, through cuda-bindings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from lt_tuner.errors import CudaError, NoGpuError


class _ThisThread(threading.local):
    has_context = False
    is_dispatching = False  # so that a product which lt-tuner itself asks of torch reaches torch

    def __init__(self) -> None:
        self.blas_handles: set[int | None] = {None}  # the GPUs on which torch has one for this thread


this_thread = _ThisThread()


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise NoGpuError(f"the cuda-bindings package cannot be imported: {error}") from None
    return driver


def call(name: str, *arguments: object) -> Any:
    """Calls a driver function, checks its status and returns its result, if it has one."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise CudaError(f"{name}: {status.name}")
    return results[0] if results else None


@contextmanager
def setting_up(device: torch.device) -> Iterator[None]:
    """Makes `device` current, and lets one-time set-up allocate and load even inside a graph capture."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        bind_context(device.index)
        relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        before = call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", before)


def bind_context(index: int) -> None:
    """Gives this thread a context if it has none, since a cuBLASLt launch does not."""
    if not current_context():
        call("cuCtxSetCurrent", _primary_context(index))
    this_thread.has_context = True


def make_blas_handle(index: int) -> None:
    """Makes this thread's cuBLAS handle, which torch cannot do by itself inside a capture."""
    with setting_up(torch.device("cuda", index)):
        torch.cuda.current_blas_handle()
    this_thread.blas_handles.add(index)


def current_context() -> int:
    return int(call("cuCtxGetCurrent"))


@cache
def _primary_context(index: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))
