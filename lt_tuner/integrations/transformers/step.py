"""One model's decode step for one batch size, as a CUDA graph over a cache of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.utils.logging import tqdm

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.integrations.transformers.graphs import Graphs
from lt_tuner.integrations.transformers.kv_cache import KVCache
from lt_tuner.integrations.transformers.probe import layer_shapes, longest_with_fixed_rope
from lt_tuner.integrations.transformers.short_prompts import ShortPrompts
from lt_tuner.integrations.transformers.split_model import Logits, SplitModel
from lt_tuner.problems.problem import round_up

_SLOT_MULTIPLE = 128
_MOST_AHEAD = 1024  # slots beyond those in use, since most answers end long before their limit


class Step:
    """It holds no reference to the model, which would keep that alive."""

    prompts: ShortPrompts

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
        is_first, self._replay, graphs = self._replay is None, None, Graphs(self.device)
        self.prompts = ShortPrompts(self.cache, graphs, longest_with_fixed_rope(model))
        with torch.inference_mode(False), torch.no_grad():
            self.finish()
            self.cache.resize(slots, self.length)
            parts = len(self.cache.layers) + 2
            with tqdm(total=parts, desc="Compiling a decode step", leave=False, disable=not is_first) as bar:
                self._replay = captured(model, self.cache, graphs, bar.update)
        self._epoch = DISPATCHER.epoch


def captured(model: Any, cache: KVCache, graphs: Graphs, done: Callable[[], object]) -> Callable[[], Logits]:
    """Returns a function that replays the step, and counts its token."""
    split = partial(SplitModel(model), cache)

    def run() -> Logits:
        logits = split()
        cache.length.add_(1)
        return logits

    # The first call compiles. It writes only what the next step writes again.
    return graphs.capture(run, partial(split, done), split)
