"""Replays a model's own pass over a short prompt, which the host launches slower than the GPU runs it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from lt_tuner.integrations.transformers.graphs import Graphs
from lt_tuner.integrations.transformers.kv_cache import KVCache
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS
from lt_tuner.problems.problem import ceil_div, round_up

_TOKEN_MULTIPLE, _MOST_TOKENS = 128, 1024  # of all rows together


Forward = Callable[..., torch.Tensor]  # takes the ids and the model's keywords, and returns the last logits


class _Captured(NamedTuple):
    inputs: torch.Tensor  # the ids, positions and mask
    last: torch.Tensor
    replay: Callable[[], torch.Tensor]


class ShortPrompts:
    """Keeps a graph for each of a few lengths. Prompts are padded on the right, which no token sees."""

    def __init__(self, cache: KVCache, graphs: Graphs, longest: float) -> None:
        self._cache, self._graphs, self._longest = cache, graphs, longest
        self._captured: dict[int, _Captured | None] = {}

    def logits(
        self, forward: Forward, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Returns the result of `forward`, which fills the cache, or None if no graph can run it."""
        batch, length = ids.shape
        # Padding must not wrap around a sliding window's ring.
        rings = map(len, self._cache.rings.values())
        room = int(min(self._cache.slots, self._longest, _MOST_TOKENS // batch, *rings))
        if (
            length > room
            or positions.shape[1:] != (length,)
            or (mask is not None and mask.shape != ids.shape)
        ):
            return None
        few = MOST_SKINNY_TOKENS // batch  # beyond which FP8 layers round their inputs
        padded = min(few if length <= few else round_up(length, ceil_div(_TOKEN_MULTIPLE, batch)), room)
        if padded not in self._captured:
            self._captured[padded] = None
            with suppress(Exception), torch.inference_mode(False), torch.no_grad():  # it then runs eagerly
                self._captured[padded] = self._capture(forward, padded)
        if (found := self._captured[padded]) is None:
            return None
        found.inputs.zero_(), found.last.fill_(length - 1)
        for own, given in zip(found.inputs, (ids, positions, 1 if mask is None else mask), strict=True):
            own[:, :length] = given
        return found.replay()

    def _capture(self, forward: Forward, length: int) -> _Captured:
        ids = self._cache.ids
        inputs, last = ids.new_zeros((3, len(ids), length)), ids.new_zeros(1)
        inputs[2, :, 0] = 1
        run = partial(
            forward, inputs[0], position_ids=inputs[1], attention_mask=inputs[2], logits_to_keep=last
        )
        # Outside a capture, transformers reads a mask to see whether it can do without.
        trial = None if any(self._captured.values()) else partial(run, attention_mask=None)
        return _Captured(inputs, last, self._graphs.capture(run, run, trial))
