"""Measures the card itself: its clock, its memory and its arithmetic."""

import time
from contextlib import suppress
from functools import partial
from statistics import median

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.cuda import driver
from lt_tuner.cuda.device import card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import LtTunerError
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems import ProblemOptions, make_problem
from lt_tuner.problems.problem import FP8, ceil_div
from lt_tuner.tuning.worker.timing import Timer

_SPIN_CYCLES = 400_000
# A Hopper card is back at its full clock about 0.15 s after a heavy load.
_RESTED, _NAP_S, _LONGEST_REST_S = 0.97, 0.02, 0.25
_CACHES_READ = 8
_LARGE_PRODUCT = "8192x8192x4096"
_SAMPLES = 3


class DeviceProbe:
    def __init__(self, device: torch.device, timer: Timer) -> None:
        self._device, self._timer = device, timer
        self.compute_capability = ".".join(map(str, card(device.index).capability))
        spin = partial(pytorch.spin, _SPIN_CYCLES)
        spin()
        self._spin_us = timer.sampler(spin, 1)
        rate = driver.api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
        handle = driver.call("cuDeviceGet", device.index)
        self._rated_mhz = driver.call("cuDeviceGetAttribute", rate, handle) / 1e3
        self._full_mhz = 0.0
        self._limits: dict[str, float | None] = {}
        for _ in range(_SAMPLES):
            self.clock_mhz()

    def clock_mhz(self) -> float:
        # After a load an idle clock overshoots by up to 4%, which no working kernel gains from.
        mhz: float = min(_SPIN_CYCLES / self._spin_us(), self._rated_mhz)
        self._full_mhz = max(self._full_mhz, mhz)
        return mhz

    def rest(self) -> None:
        """Waits until the clock has recovered from earlier work."""
        deadline = time.monotonic() + _LONGEST_REST_S
        while (mhz := self.clock_mhz()) < _RESTED * self._full_mhz:
            if time.monotonic() > deadline:
                self._full_mhz = mhz  # it is hot or shared, and the next rest need not wait as long
            time.sleep(_NAP_S)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def read_gb_s(self) -> float | None:
        """The device's read bandwidth. Like `tflop_s`, it is measured once, in memory of its own."""
        return self._limit("read")

    def tflop_s(self, dtype: str | None) -> float | None:
        return self._limit(dtype) if dtype else None

    def _limit(self, name: str) -> float | None:
        if name not in self._limits:
            self._limits[name] = None
            with suppress(LtTunerError, RuntimeError):  # too little memory, or no such type on this card
                self._limits[name] = self._read() if name == "read" else self._multiply(name)
        return self._limits[name]

    def _read(self) -> float:
        nbytes = _CACHES_READ * card(self._device.index).l2_bytes
        enqueue = streaming_kernel(nbytes).launcher(self._device, "out", "in")
        data = torch.randint(256, (nbytes,), dtype=torch.uint8, device=self._device)

        def launch() -> None:
            enqueue(pytorch.current_stream(self._device.index), data.data_ptr(), data.data_ptr())

        self.rest()
        return nbytes / median(self._timer.screen(launch, 8) for _ in range(_SAMPLES)) / 1e3

    def _multiply(self, dtype: str) -> float:
        options = ProblemOptions(dtype=dtype, layout="nt", fast_accum=dtype in FP8)
        problem = make_problem(_LARGE_PRODUCT, options)
        operation = OPERATIONS[problem.op]
        operands = operation.zeros(problem, self._device)
        operation.gates(problem)[-1].fill(operands, torch.Generator(self._device).manual_seed(0))
        out = operation.output_spec(problem).zeros(self._device)
        launch = partial(operation.through_torch, problem, operands, out)
        launch()
        self.rest()
        return operation.flop(problem) / min(self._timer.screen(launch, 1) for _ in range(_SAMPLES)) / 1e6


def streaming_kernel(
    nbytes: int, copies: bool = False, threads: int = 256, unroll: int = 4, blocks: int = 0
) -> Kernel:
    """Takes a destination and a source. With no count of blocks, it has as many as the data needs."""
    vectors = nbytes // 16
    variant = Variant.of("limits", COPY=copies, THREADS=threads, UNROLL=unroll)
    return Kernel(variant, blocks or ceil_div(vectors, threads * unroll), threads, {"vectors": vectors})
