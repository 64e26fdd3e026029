"""One compiled model in a process of its own, so that all compile at once and from empty caches."""

import fcntl
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.multiprocessing import get_context
from transformers import CompileConfig, PreTrainedModel

from benchmarks import harness
from benchmarks.decode_cases import CACHE_LENGTH, CACHED_TOKENS, NEW_TOKENS, Case, step_of
from lt_tuner import dispatcher
from lt_tuner.checks.bench import random_prompt

RIVALS: dict[str, dict[str, Any]] = {
    "stock": {"backend": "inductor", "options": {}},
    "descent": {"backend": "inductor", "options": {"coordinate_descent_tuning": True}},
    "lt-tuner": {"backend": "lt_tuner", "options": {}},
}
_WARM_UP_TOKENS, _TIMED_LAUNCHES = 8, 30


class Turns:
    """Inductor times its kernels as it compiles, and would choose badly beside another process's."""

    def __init__(self, directory: str) -> None:
        self._path, self.waited_s = Path(directory, "gpu.lock"), 0.0

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._path.open("w") as file:
            started = time.monotonic()
            fcntl.flock(file, fcntl.LOCK_EX)
            self.waited_s += time.monotonic() - started
            yield
            torch.cuda.synchronize()


class Decoder:
    """One step, replayed as a CUDA graph."""

    def __init__(self, model: PreTrainedModel, case: Case, rival: str, turns: Turns) -> None:
        with turns.alone():
            step = step_of(model, case)
        started = time.monotonic() - turns.waited_s
        self._step = torch.compile(step, fullgraph=True, dynamic=False, **RIVALS[rival])
        self._step()
        self._compile_s = time.monotonic() - turns.waited_s - started
        with turns.alone():
            gc.collect()  # the autotuner leaves copies of its arguments
            torch.cuda.reset_peak_memory_stats()
            self._step()
        # The allocator does not count the weights, which are the parent's.
        self._peak_bytes = torch.cuda.max_memory_allocated() + sum(
            each.nbytes for each in (*model.parameters(), *model.buffers())
        )
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def costs(self) -> tuple[float, int]:
        return self._compile_s, self._peak_bytes

    def capture(self) -> torch.Tensor:
        """One more graph, with the plans now on record. Returns its logits."""
        dispatcher.reload()
        self._step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            logits = self._step()
        graph.replay()
        self._graphs.append(graph)
        return logits.cpu()

    def time_us(self, graph: int) -> float:
        self._graphs[graph].replay()  # the card has been another process's
        return harness.replay_us(self._graphs[graph])

    def write_misses(self, path: Path) -> None:
        dispatcher.write_misses(path)


class Generator:
    """transformers' own loop."""

    def __init__(self, model: PreTrainedModel, case: Case, rival: str, turns: Turns) -> None:
        self._tokens = case.batch * NEW_TOKENS
        self._generate = partial(
            model.generate,
            random_prompt(model, case.batch, CACHED_TOKENS),
            do_sample=False,
            eos_token_id=None,
            cache_implementation="static",
            max_cache_len=CACHE_LENGTH,
            compile_config=CompileConfig(backend=RIVALS[rival]["backend"]),
        )
        for _ in range(2):
            self._generate(max_new_tokens=_WARM_UP_TOKENS)

    def tokens_a_second(self) -> float:
        """By the clock, with the prompt and the host's work for each token."""
        started = time.perf_counter()
        assert self._generate(max_new_tokens=NEW_TOKENS).cpu().shape[1] == CACHED_TOKENS + NEW_TOKENS
        return self._tokens / (time.perf_counter() - started)


class Process:
    """Holds a Decoder or a Generator. The model's weights reach it by CUDA IPC, and are not copied."""

    def __init__(self, directory: str) -> None:
        self._pool, self._turns = ProcessPoolExecutor(1, get_context("spawn")), Turns(directory)
        self._pool.submit(_set_up, directory)

    def make(self, kind: Callable[..., object], model: PreTrainedModel, case: Case, rival: str) -> None:
        self._pool.submit(_make, kind, model, case, rival, self._turns).result()

    def call(self, method: Callable[..., Any], *arguments: object) -> Any:
        return self._pool.submit(_call, method, *arguments).result()


_held: object


def _set_up(directory: str) -> None:
    for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "LT_TUNER_KERNEL_CACHE"):
        os.environ[cache] = tempfile.mkdtemp(dir=directory)
    torch._inductor.config.compile_threads = 1
    torch.set_grad_enabled(False)


def _make(kind: Callable[..., object], model: PreTrainedModel, case: Case, rival: str, turns: Turns) -> None:
    global _held
    # Descent tunes products, whose weights Inductor's timer rightly keeps out of L2.
    timer = benchmarker.benchmark_gpu if rival == "descent" else _steady_ms
    benchmarker.benchmark_gpu = turns.alone()(timer)
    _held = kind(model, case, rival, turns)


def _steady_ms(launch: Callable[[], object], **settings: object) -> float:
    """Inductor's timer picks the slower copy of the cache by chance, which moves a step by up to 9%."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    launch()
    torch.cuda._sleep(20_000_000)  # so that all are queued before any runs
    start.record()
    for _ in range(_TIMED_LAUNCHES):
        launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / _TIMED_LAUNCHES


def _call(method: Callable[..., Any], *arguments: object) -> Any:
    return method(_held, *arguments)
