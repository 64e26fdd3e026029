"""Times rivals side by side. It shares no code with the search's timer, so that it checks that too."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import ceil
from operator import truediv
from statistics import geometric_mean, median
from typing import NamedTuple

import torch

from lt_tuner.cuda.library import cublaslt
from lt_tuner.store.record import version_text

# Takes the number of the launch, by which it picks its copy of the weights.
Rival = Callable[[int], object]


class Field(NamedTuple):
    """lt-tuner's public function, its rivals, and how many copies of the data they rotate through."""

    ours: Rival
    rivals: dict[str, Rival]
    copies: int


def machine() -> str:
    version = version_text(cublaslt().version)
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuBLASLt {version}"


def copies_past_l2(nbytes: int) -> int:
    return max(2, min(200, ceil(3 * torch.cuda.get_device_properties().L2_cache_size / nbytes)))


def gpu_us(
    rivals: Mapping[str, Rival],
    copies: int,
    rounds: int = 31,
    load_s: float = 0.0,
    captured_under: Mapping[str, Callable[[], AbstractContextManager[None]]] | None = None,
) -> dict[str, float]:
    """Median microseconds a call, from CUDA graphs that are replayed in shuffled rounds.

    The graphs first run for `load_s` untimed, since a card takes a while to settle at its power limit.
    """

    def capture(name: str, launches: int) -> torch.cuda.CUDAGraph:
        with (captured_under or {}).get(name, nullcontext)():
            return _capture(rivals[name], launches)

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        rough_us = min(replay_us(capture(name, copies)) / copies for name in rivals)
        launches = copies * max(1, min(ceil(1000 / rough_us / copies), 256 // copies))
        graphs = {name: capture(name, launches) for name in rivals}
        settled = time.monotonic() + load_s
        while time.monotonic() < settled:
            for graph in graphs.values():
                replay_us(graph)
        times = shuffled_rounds(graphs, rounds, lambda name: replay_us(graphs[name]) / launches)
    stream.synchronize()
    return times


def gpu_us_after_kernel(rivals: Mapping[str, Rival], copies: int) -> dict[str, float]:
    """What a call adds after one of torch's kernels, as in a model, where calls do not overlap each other."""
    small = torch.zeros(1024, device="cuda")

    def after(rival: Rival) -> Rival:
        return lambda launch: (small.add_(1), rival(launch))

    times = gpu_us({name: after(rival) for name, rival in rivals.items()}, copies)
    alone = gpu_us({"kernel": lambda launch: small.add_(1)}, copies)["kernel"]
    return {name: us - alone for name, us in times.items()}


def host_us(
    rivals: Mapping[str, Callable[[], object]], calls: int = 100, rounds: int = 41
) -> dict[str, float]:
    """Median microseconds that the host spends on a call. Too few are queued for the GPU to hold it up."""

    def sample(name: str) -> float:
        call = rivals[name]
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - started) / calls * 1e6

    return shuffled_rounds(rivals, rounds, sample)


def wall_us(
    call: Callable[[], object], set_ups: Mapping[str, Callable[[], object]], rounds: int = 61
) -> dict[str, float]:
    """Median microseconds from `call` until the GPU has finished it, after each set-up and one warm call."""

    def sample(name: str) -> float:
        set_ups[name]()
        call()
        torch.cuda.synchronize()
        started = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1e6

    return shuffled_rounds(set_ups, rounds, sample)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, for docs/."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join("-" if cell is None else _cell(cell) for cell in row), "|")


def summarise(name: str, ratios: Sequence[float]) -> None:
    print(f"{name}: geometric mean {geometric_mean(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}")


def _cell(value: object) -> str:
    return f"{value:.{2 if value < 10 else 1}f}" if isinstance(value, float) else str(value)


def shuffled_rounds(names: Iterable[str], rounds: int, sample: Callable[[str], float]) -> dict[str, float]:
    """Each sample is held against the others of its round, since clocks drift on both host and card."""
    samples: dict[str, list[float]] = {name: [] for name in names}
    order = list(samples)
    for _ in range(rounds):
        random.shuffle(order)
        for name in order:
            samples[name].append(sample(name))
    levels = [geometric_mean(one_round) for one_round in zip(*samples.values(), strict=True)]
    return {name: median(levels) * median(map(truediv, times, levels)) for name, times in samples.items()}


def _capture(rival: Rival, launches: int) -> torch.cuda.CUDAGraph:
    rival(0)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for launch in range(launches):
            rival(launch)
    finally:
        graph.capture_end()
    graph.replay()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(200_000)  # hides the graph's own launch
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
