"""Finds out what a model keeps in its cache, and whether a graph could replay its decode step."""

from math import inf
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lt_tuner.adapters import huggingface
from lt_tuner.adapters.pytorch import forward_hooks
from lt_tuner.errors import UnsupportedError
from lt_tuner.integrations.transformers.kv_cache import LayerShape


@torch.no_grad()
def cache_after_a_token(model: Any) -> Any:
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    ids = torch.zeros((1, 1), dtype=torch.int64, device=model.device)
    model(input_ids=ids, use_cache=True, **{huggingface.cache_argument(model): cache})
    return cache


def layer_shapes(model: Any) -> list[LayerShape]:
    """Runs one token to see what each layer keeps. Raises UnsupportedError if a graph could not replay it."""
    if (kind := huggingface.attention_implementation(model)) not in ("sdpa", "eager"):
        raise UnsupportedError(f"its attention is {kind}, and not sdpa or eager")
    hooks = (hook for module in model.modules() for hook in forward_hooks(module))
    if model.training or not all(
        getattr(each, "__module__", "").startswith("transformers.") for each in hooks
    ):
        raise UnsupportedError("it is in training mode or has hooks, which a replay would not call")
    if {each.device for each in model.parameters()} != {model.device}:
        raise UnsupportedError("it is not on one device")
    if not huggingface.has_usual_steps(model):
        raise UnsupportedError("it has a decode step of its own")
    layers: list[Any] = cache_after_a_token(model).layers
    if not all(
        type(each) in (DynamicLayer, DynamicSlidingWindowLayer) and each.get_seq_length() == 1
        for each in layers
    ):
        raise UnsupportedError("some layers keep other state than keys and values")
    return [
        LayerShape(
            each.keys.shape[1],
            each.keys.shape[3],
            each.values.shape[3],
            each.keys.dtype,
            getattr(each, "sliding_window", None),
        )
        for each in layers
    ]


def longest_with_fixed_rope(model: Any) -> float:
    """Returns the length beyond which the model changes RoPE's frequencies, as LongRoPE does."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": getattr(config, "max_position_embeddings", None),
    }
    return lengths.get(rope.get("rope_type", "")) or inf
