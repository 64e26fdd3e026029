"""One model's decode step for one batch size, as a CUDA graph over a cache of its own."""

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from transformers.utils.logging import tqdm

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import UnsupportedError
from lt_tuner.integrations.transformers.kv_cache import KVCache
from lt_tuner.integrations.transformers.probe import layer_shapes
from lt_tuner.integrations.transformers.split_model import Logits, SplitModel
from lt_tuner.problems.problem import round_up

_SLOT_MULTIPLE = 128
_MOST_AHEAD = 1024  # slots beyond those in use, since most answers end long before their limit


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # only one, since cuBLAS keeps a workspace for each


class Step:
    """It holds no reference to the model, which would keep that alive."""

    def __init__(self, model: Any, batch: int) -> None:
        self.device: torch.device = model.device
        self.length = self._longest = 0
        self.cache, self._epoch = KVCache(layer_shapes(model), batch, self.device), -1
        self._replay: Callable[[], Logits] | None = None

    def reserve(self, model: Any, prompt: int, longest: int) -> None:
        """Makes room for a new prompt, and captures the step again if that moves the cache."""
        self.length, self._longest = 0, longest
        wanted = self._slots_for(prompt)
        if not wanted <= self.cache.slots <= 2 * wanted + _MOST_AHEAD or self._epoch != DISPATCHER.epoch:
            self._resize(model, wanted)

    def start(self, model: Any, length: int, mask: torch.Tensor | None, positions: torch.Tensor) -> None:
        """Takes the prompt's length and padding, and the next token's position in each row."""
        if length > self.cache.slots:
            self._resize(model, self._slots_for(length))
        self.length = length
        self.cache.start(length, mask, positions)

    def advance(self, model: Any) -> Logits:
        """Queues a step on the tokens in `cache.ids`, and returns the logits, which the next overwrites."""
        if self.length == self.cache.slots:
            self._resize(model, self._slots_for(self.length))
        self.length += 1
        assert self._replay
        return self._replay()

    def finish(self) -> None:
        """Waits for any step that ran ahead, since the next caller may be on another stream."""
        torch.cuda.current_stream(self.device).synchronize()

    def _slots_for(self, length: int) -> int:
        ahead = min(self._longest - length, max(_MOST_AHEAD, length // 4))
        return round_up(length + max(ahead, 1), _SLOT_MULTIPLE)

    def _resize(self, model: Any, slots: int) -> None:
        is_first, self._replay = self._replay is None, None
        with torch.inference_mode(False), torch.no_grad():
            self.finish()
            self.cache.resize(slots, self.length)
            parts = len(self.cache.layers) + 2
            with tqdm(total=parts, desc="Compiling a decode step", leave=False, disable=not is_first) as bar:
                self._replay = captured(model, self.cache, bar.update)
        self._epoch = DISPATCHER.epoch


def captured(model: Any, cache: KVCache, done: Callable[[], object]) -> Callable[[], Logits]:
    """Returns a function that replays the step, and counts its token."""
    split, graph, stream = SplitModel(model), torch.cuda.CUDAGraph(), _capture_stream(model.device)
    with torch.cuda.device(stream.device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            split(cache, done)  # which compiles. It writes only what the next step writes again
            if _waits_for_the_gpu(partial(split, cache, lambda: None)):
                raise UnsupportedError("its step reads results on the host")
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = split(cache, lambda: None)
            cache.length.add_(1)

    def replay() -> Logits:
        graph.replay()
        return logits

    return replay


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
