"""`lt_tuner.autotune`, which tunes the products that a block of code missed."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from lt_tuner.adapters.pytorch import cuda_graph_trees
from lt_tuner.api import check_seconds, device_index
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import CacheError, LtTunerWarning, NoGpuError
from lt_tuner.integrations.torch.route_torch import Switch, route_torch
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.programs.misses import complaints, in_ranges, search_command, search_for
from lt_tuner.programs.misses_file import MissesFile
from lt_tuner.store.locations import PathLike, user_cache


@contextmanager
def autotune(
    budget: float | None = None, *, cache: PathLike | None = None, device: object = None, quiet: bool = False
) -> Iterator[Switch]:
    """Tunes the products that miss inside the block when it ends, the costliest first, in `budget` seconds.

    It turns on `route_torch`, which stays on so that the next call hits, and gives that switch. What cannot
    be tuned, as for lack of memory, is saved to a file that an `LtTunerWarning` names.
    """
    check_seconds("budget", budget)
    device_index(device)
    counts, switch = DISPATCHER.counts, route_torch()
    hits, misses = counts.hits.value, counts.misses()
    try:
        yield switch
    except BaseException:
        switch.undo()
        raise
    if entries := in_ranges(counts.untuned(misses, on_cpu_too=not torch.cuda.is_initialized())):
        directory = DISPATCHER.cache if cache is None else user_cache(cache)
        messages = _tune(entries, budget, directory, device_index(device), quiet)
    elif counts.hits.value == hits and not counts.misses() - misses:
        messages = ["no product ran on a GPU in the block; the replay of a CUDA graph does not count"]
    else:
        messages = []
    for message in messages:
        warnings.warn(f"autotune: {message}", LtTunerWarning, stacklevel=3)


def _tune(
    entries: Sequence[WorkloadEntry], budget: float | None, cache: Path | None, device: int, quiet: bool
) -> list[str]:
    """Searches the entries, and returns the warnings for the user."""
    run, messages = search_for(entries, None, budget), []
    torch.cuda.empty_cache()  # the search runs in another process, which cannot use what torch has kept
    try:
        with run.started(cache, device):
            run.search(quiet)
    except (NoGpuError, CacheError) as error:
        messages.append(f"{error}{_note_on_free_memory(device)}")
    if any(each.status in ("tuned", "skipped") for each in run.outcomes):
        _drop_cuda_graphs(device)
    is_done = not messages and all(each.records for each in run.outcomes)
    messages += complaints(run.outcomes)
    if not is_done:
        file, troubles = MissesFile(None).save(entries)
        messages += troubles
        if file:
            command = search_command(file, cache)
            messages.append(f"the misses are saved. To tune the rest on a free card: {command}")
    return messages


def _note_on_free_memory(device: int) -> str:
    if not torch.cuda.is_initialized():
        return ""
    free, _ = torch.cuda.mem_get_info(device)
    return f" (GPU {device} has {free / 2**30:.1f} GiB free beside this program)"


def _drop_cuda_graphs(device: int) -> None:
    """Resets `torch.compile` if it has captured CUDA graphs, since those hold the old plans."""
    if (trees := cuda_graph_trees()) and trees.get_manager(device, create_if_none_exists=False):
        torch.compiler.reset()
