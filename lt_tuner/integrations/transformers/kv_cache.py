"""The tensors at fixed addresses that a captured step reads and writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class LayerShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int | None


class KVCache:
    """Token t lies in slot t of each layer, or in a ring of as many slots as the layer's sliding window."""

    def __init__(self, layers: Sequence[LayerShape], batch: int, device: torch.device) -> None:
        self.shapes = layers
        with torch.inference_mode(False):
            self.ids, self.offsets = (
                torch.zeros((batch, 1), dtype=torch.int64, device=device) for _ in range(2)
            )
            self.length = torch.zeros((), dtype=torch.int64, device=device)
            self.mask = torch.ones((batch, 0), dtype=torch.bool, device=device)
            self.layers = [self._zeros(each, 0) for each in layers]
            self.rings: dict[int, torch.Tensor] = {}  # for each window, the numbers of its slots

    @property
    def slots(self) -> int:
        return self.mask.shape[1]

    def start(self, length: int, mask: torch.Tensor | None, positions: torch.Tensor) -> None:
        self.length.fill_(length)
        self.offsets.copy_(positions - length)
        self.mask.fill_(True)
        if mask is not None:
            self.mask[:, : mask.shape[1]] = mask[:, : self.slots]

    def resize(self, slots: int, length: int) -> None:
        """Keeps the first `length` tokens. It moves one layer at a time, and so needs little more memory."""
        old, self.mask = self.mask, self.mask.new_ones((len(self.ids), slots))
        self.mask[:, :length] = old[:, :length]
        if not length:
            self.length.zero_(), self.offsets.zero_()
            self.layers = [self._zeros(each, 0) for each in self.shapes]
        for index, shape in enumerate(self.shapes):
            # A ring that has wrapped is at its full size, so every token keeps its slot.
            before, self.layers[index] = self.layers[index], self._zeros(shape, slots)
            for new, kept in zip(self.layers[index], before, strict=True):
                new[:, :, : kept.shape[2]] = kept
        windows = (each.window for each in self.shapes if each.window)
        self.rings = {each: torch.arange(min(each, slots), device=old.device) for each in windows}

    def write(self, index: int, keys: torch.Tensor, values: torch.Tensor, end: int) -> None:
        """Stores the tokens before number `end`."""
        for own, new in zip(self.layers[index], (keys, values), strict=True):
            if end <= (slots := own.shape[2]):
                own[:, :, end - new.shape[2] : end] = new
            else:
                own[:, :, self._places(own, end - min(new.shape[2], slots), end)] = new[:, :, -slots:]

    def append_to(self, cache: Any, start: int, end: int) -> None:
        """Adds some tokens to a cache of transformers'. Those that have left a ring are others'."""
        for index, layer in enumerate(self.layers):
            cache.update(*(own[:, :, self._places(own, start, end)] for own in layer), index)

    def _places(self, own: torch.Tensor, start: int, end: int) -> torch.Tensor:
        return torch.arange(start, end, device=own.device) % own.shape[2]

    def _zeros(self, shape: LayerShape, slots: int) -> list[torch.Tensor]:
        rows = len(self.ids), shape.heads, min(shape.window or slots, slots)
        return [
            self.ids.new_zeros((*rows, size), dtype=shape.dtype)
            for size in (shape.key_size, shape.value_size)
        ]
