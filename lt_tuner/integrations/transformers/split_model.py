"""Compiles a decoder in three parts: what comes before its layers, one layer for all, and what comes after.

The first and the last are the model's own `forward`, with stand-ins for the layers. So masks, positions and
scales are whatever its code computes, and compiling takes no longer for more layers.
"""

from collections.abc import Callable
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache
from transformers.cache_utils import StaticLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from lt_tuner.adapters import huggingface
from lt_tuner.adapters.pytorch import dynamo, shallow_copy
from lt_tuner.errors import UnsupportedError
from lt_tuner.integrations.inductor import BACKEND
from lt_tuner.integrations.transformers.kv_cache import KVCache

_MOST_GRAPHS = 512  # of each part, for all models and batch sizes together
_RUN = 1024  # logits


class Logits(NamedTuple):
    values: torch.Tensor
    argmax: torch.Tensor


class _Lengths(StaticLayer):
    """Tells a model's masks how long the cache is and how full, both as tensors."""

    def __init__(self, own: KVCache) -> None:
        super().__init__(0)
        self.mask, self.cumulative_length, self.is_initialized = own.mask, own.length, True

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.mask.shape[1], 0


class _LayerCache:
    """All that a layer may ask of its cache. It ignores the layer's index, so that one graph serves all."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, slot: torch.Tensor) -> None:
        self.keys, self.values, self.slot = keys, values, slot

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self.keys.index_copy_(2, self.slot, keys), self.values.index_copy_(2, self.slot, values)


class _StandIn(nn.Module):
    """Notes a layer's arguments. It returns None, so that any other use than the next layer's fails."""

    def __init__(self, layer: nn.Module, owner: "SplitModel") -> None:
        super().__init__()
        vars(self).update({name: each for name, each in vars(layer).items() if isinstance(each, str | int)})
        self.owner = owner

    def forward(self, hidden: Any, *arguments: Any, **keywords: Any) -> Any:
        owner = self.owner
        assert (hidden is None) == (len(owner.calls) > 0), "a layer's input is not the last one's output"
        owner.calls.append((hidden, arguments, keywords))
        if len(owner.calls) < len(owner.layers):
            return None
        return owner.calls[0][0] if owner.last_output is None else owner.last_output


class SplitModel:
    """Runs a decode step, and returns its logits."""

    def __init__(self, model: Any) -> None:
        paths, decoder = {module: name for name, module in model.named_modules()}, model.get_decoder()
        stacks = [
            each
            for each in decoder.children()
            if isinstance(each, nn.ModuleList) and isinstance(each[0], GradientCheckpointingLayer)
        ]
        if len(stacks) != 1 or any(
            getattr(each, "layer_idx", at) not in (at, None)
            for at, layer in enumerate(stacks[0])
            for each in layer.modules()
        ):
            raise UnsupportedError("it is not one stack of decoder layers, numbered in order")
        self.layers = list(stacks[0])
        self.calls: list[Any] = []
        self.last_output: torch.Tensor | None = None
        self.outer = _replaced(
            model, paths[stacks[0]], nn.ModuleList(_StandIn(each, self) for each in self.layers)
        )
        for module in decoder.children():
            if getattr(module, "rope_type", None) in ("longrope", "dynamic"):  # which would ask the device
                fixed = shallow_copy(module)
                fixed.rope_type, fixed.inv_freq = "default", module.original_inv_freq
                self.outer = _replaced(self.outer, paths[module], fixed)
        self.cache_name = huggingface.cache_argument(model)

    def __call__(self, own: KVCache, done: Callable[[], object] = lambda: None) -> Logits:
        lengths = Cache(layers=[_Lengths(own)] * len(own.layers))
        _mark_slots(own.mask, *own.rings.values())
        before, layer, after = _compiled()
        with dynamo.config.patch(recompile_limit=_MOST_GRAPHS, accumulated_recompile_limit=_MOST_GRAPHS):
            hidden, calls = before(self, own, lengths)
            done()
            for module, tensors, (slot, arguments, keywords) in zip(
                self.layers, own.layers, calls, strict=True
            ):
                masks = [each for each in (*arguments, *keywords.values()) if _is_mask(each)]
                if len(masks) != 1:
                    raise UnsupportedError("its layers do not take one mask each")
                _mark_slots(*masks)
                for each in tensors:
                    dynamo.maybe_mark_dynamic(each, 2)
                cache = _LayerCache(tensors[0], tensors[1], own.length[None] if slot is None else slot)
                hidden = layer(
                    module, hidden, *_mapped(arguments, keywords, partial(_swapped, lengths, cache))
                )
                done()
            logits = Logits(*after(self, own, lengths, hidden))
            done()
        return logits

    def run_outer(self, own: KVCache, lengths: Cache, last_output: torch.Tensor | None) -> tuple[Any, Any]:
        self.calls, self.last_output = [], last_output
        given = {
            "attention_mask": own.mask,
            "position_ids": own.offsets + own.length,
            self.cache_name: lengths,
        }
        logits = self.outer(input_ids=own.ids, use_cache=True, return_dict=True, **given).logits
        calls, self.calls, self.last_output = self.calls, [], None
        return calls, logits[:, -1]


def _before(model: SplitModel, own: KVCache, lengths: Cache) -> tuple[torch.Tensor, list[Any]]:
    """Returns the first layer's input, and each layer's slot and other arguments."""
    calls, _ = model.run_outer(own, lengths, None)
    slots = {window: own.length[None] % len(ring) for window, ring in own.rings.items()}
    made: list[Any] = []  # so that layers with one mask and window share its copy

    def in_slots(window: int | None, given: Any) -> Any:
        if not _is_mask(given):
            return given
        for mask, of_window, result in made:
            if mask is given and of_window == window:
                return result
        result = given[..., _tokens_in(own.rings[window], own.length)] if window else given
        made.append((given, window, result.contiguous()))
        return made[-1][2]

    return calls[0][0], [
        (
            slots[shape.window] if shape.window else None,
            *_mapped(arguments, keywords, partial(in_slots, shape.window)),
        )
        for (_, arguments, keywords), shape in zip(calls, own.shapes, strict=True)
    ]


def _layer(module: nn.Module, hidden: torch.Tensor, arguments: Any, keywords: Any) -> Any:
    return module(hidden, *arguments, **keywords)


def _after(model: SplitModel, own: KVCache, lengths: Cache, hidden: torch.Tensor) -> Any:
    logits = model.run_outer(own, lengths, hidden)[1]
    return logits, _argmax(logits)


def _argmax(logits: torch.Tensor) -> torch.Tensor:
    """Takes two steps, since torch gives a whole row to one SM, which needs 30 microseconds."""
    runs = nn.functional.pad(logits, (0, -logits.shape[1] % _RUN), value=-inf).view(len(logits), -1, _RUN)
    best = runs.amax(-1).argmax(-1)
    return best * _RUN + runs.gather(1, best[:, None, None].expand(-1, 1, _RUN))[:, 0].argmax(-1)


@cache
def _compiled() -> list[Callable[..., Any]]:
    return [
        torch.compile(each, backend=BACKEND, fullgraph=True, dynamic=False)
        for each in (_before, _layer, _after)
    ]


def _tokens_in(ring: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
    """Returns the token in each slot once the new one is there. An empty slot gets one yet to come."""
    tokens = length - (length - ring) % len(ring)
    return tokens.where(tokens >= 0, ring)


def _is_mask(given: object) -> bool:
    return isinstance(given, torch.Tensor) and given.dim() == 4


def _mark_slots(*tensors: torch.Tensor) -> None:
    for each in tensors:
        dynamo.maybe_mark_dynamic(each, each.dim() - 1)


def _mapped(arguments: Any, keywords: Any, change: Callable[[Any], Any]) -> tuple[Any, Any]:
    return tuple(change(each) for each in arguments), {name: change(each) for name, each in keywords.items()}


def _swapped(old: object, new: object, given: object) -> object:
    return new if given is old else given


def _replaced(module: nn.Module, path: str, new: nn.Module) -> Any:
    """Returns a copy of the module with another at that path, which shares all else."""
    name, _, rest = path.partition(".")
    twin = shallow_copy(module)
    setattr(twin, name, _replaced(module.get_submodule(name), rest, new) if rest else new)
    return twin
