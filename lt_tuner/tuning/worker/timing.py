"""Times launches on the GPU alone. A launch from Python takes longer than many kernels do."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch

from lt_tuner.adapters import pytorch

Launch = Callable[[], object]
Sampler = Callable[[], float]

_CYCLES_PER_US = 2000  # no card's clock is much faster, and a slower one only spins longer
_GRAPH_LAUNCH_US = 150
_LEAST_SHARE = 0.05  # of a sample that is the launch's, whatever noise says


class Timer:
    """Measures launches, in microseconds for each."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream()
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._ordinary_kernel = torch.zeros(1, device=self._stream.device).neg_
        self._ordinary_kernel()  # so that it is loaded before any capture
        self._ordinary_sampler = cache(partial(self.sampler, self._ordinary_kernel))

    def screen(self, launch: Launch, count: int) -> float:
        """One cheap sample of `count` launches."""

        def launch_all() -> None:
            for _ in range(count):
                launch()

        return self._behind_spin(launch_all, 60 + 25 * count) / count

    def sampler(self, launch: Launch, count: int) -> Sampler:
        """A sampler of `count` launches, which costs more to make than `screen` and is more precise."""
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator each time.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(count):
                launch()
        finally:
            graph.capture_end()
        graph.replay()

        def sample(keep_alive: Launch = launch) -> float:
            return self._behind_spin(graph.replay, _GRAPH_LAUNCH_US) / count

        return sample

    def sampler_after_kernel(self, launch: Launch, count: int) -> Sampler:
        """A sampler of what a launch adds after an ordinary kernel. Back to back, PDL launches overlap."""
        both = self.sampler(lambda: (self._ordinary_kernel(), launch()), count)
        alone = self._ordinary_sampler(count)

        def sample() -> float:
            total = both()
            return max(total - alone(), _LEAST_SHARE * total)

        return sample

    def host_us(self, launch: Launch, count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            launch()
        seconds = time.perf_counter() - started
        self._stream.synchronize()
        return seconds * 1e6 / count

    def _behind_spin(self, enqueue: Launch, spin_us: int) -> float:
        """Times `enqueue` while a spin lets the host run ahead, with a longer spin if that was too short."""
        for hold_us in (spin_us, 3 * spin_us, 10 * spin_us):
            pytorch.spin(hold_us * _CYCLES_PER_US)
            self._start.record(self._stream)
            enqueue()
            self._end.record(self._stream)
            ran_ahead = not self._start.query()
            self._end.synchronize()
            if ran_ahead:
                break
        return float(self._start.elapsed_time(self._end)) * 1e3
