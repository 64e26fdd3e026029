"""Rivals that only read or copy the same bytes, each the fastest of several launch sizes."""

from collections.abc import Sequence

import torch

from benchmarks import harness
from benchmarks.harness import Rival
from lt_tuner.cuda.device import card
from lt_tuner.tuning.worker.probe import streaming_kernel

# Threads, loads in flight, and blocks on each SM, where 0 asks for as many as the data needs.
_LAUNCHES = ((256, 1, 0), (256, 4, 0), (128, 8, 0), (512, 8, 0), (512, 4, 2), (512, 4, 4), (256, 8, 4))


def read(inputs: Sequence[torch.Tensor]) -> Rival:
    return _fastest(list(reads(inputs).values()), len(inputs))


def reads(inputs: Sequence[torch.Tensor]) -> dict[str, Rival]:
    """Every launch size. On a few MB, one that won may be slow in its next graph."""
    sink = inputs[0].new_empty(16, dtype=torch.uint8)
    return {f"read {launch}": _rival(inputs, sink, False, *launch) for launch in _LAUNCHES}


def copy(inputs: Sequence[torch.Tensor]) -> Rival:
    out = torch.empty_like(inputs[0])
    rivals = [_rival(inputs, out, True, *launch) for launch in _LAUNCHES[:3]]
    return _fastest([*rivals, lambda launch: out.copy_(inputs[launch % len(inputs)])], len(inputs))


def _fastest(rivals: Sequence[Rival], copies: int) -> Rival:
    times = harness.gpu_us({str(at): rival for at, rival in enumerate(rivals)}, copies, rounds=5)
    return rivals[int(min(times, key=times.__getitem__))]


def _rival(
    inputs: Sequence[torch.Tensor], out: torch.Tensor, copies: bool, threads: int, unroll: int, per_sm: int
) -> Rival:
    blocks = per_sm * card(out.device.index).sm_count
    kernel = streaming_kernel(inputs[0].nbytes, copies, threads, unroll, blocks)
    enqueue = kernel.launcher(out.device, "out", "in")
    return lambda launch: enqueue(
        torch.cuda.current_stream().cuda_stream, out.data_ptr(), inputs[launch % len(inputs)].data_ptr()
    )
