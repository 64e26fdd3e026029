"""The device, timer and operations that a worker tunes with."""

from collections.abc import Mapping

import torch

from lt_tuner.cuda.device import card, require_gpu
from lt_tuner.errors import first_line
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.base import Operation
from lt_tuner.solvers.base import target_of
from lt_tuner.tuning.worker.probe import DeviceProbe
from lt_tuner.tuning.worker.timing import Timer


class DeviceLostError(Exception):
    """A fault has spoilt the context, and only a new process can go on."""


class Device:
    operations: Mapping[str, Operation] = OPERATIONS

    def __init__(self, index: int) -> None:
        self.torch_device = require_gpu(index)
        torch.cuda.set_device(self.torch_device)
        target = target_of(self.torch_device)
        assert target is not None
        self.target = target
        self.cache_bytes = card(index).l2_bytes
        # Graphs cannot be captured on the default stream.
        self._stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        self.timer = Timer()
        # Loading the libraries takes seconds, which no candidate should be blamed for.
        for dtype in (torch.float64, torch.float16):
            square = torch.zeros(64, 64, dtype=dtype, device=self.torch_device).normal_()
            torch.addmm(square[0], square, square)
        self.probe = DeviceProbe(self.torch_device, self.timer)
        self._kept_bytes = 0

    def finish(self) -> None:
        """Waits for all work. Raises DeviceLostError if any of it faulted."""
        try:
            self._stream.synchronize()
        except RuntimeError as error:
            raise DeviceLostError(first_line(error)) from None

    def reclaim(self) -> int:
        """Frees what the last problem left, and returns the bytes available."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._kept_bytes = torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0]

    def peak_bytes(self) -> int:
        """The most memory allocated since `reclaim`, beyond what torch itself keeps."""
        return torch.cuda.max_memory_allocated() - self._kept_bytes
