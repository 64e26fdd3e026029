"""Which of a GGUF file's tensors make each of a model's, and how."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from lt_tuner.adapters.huggingface import conv1d, is_experts
from lt_tuner.nn.experts import own_form, shape_of


class Parts(NamedTuple):
    shapes: Mapping[str, tuple[int, ...]]  # by the file's names
    join: Callable[..., torch.Tensor] = lambda values: values


def parts_for(model: Any, name: str, key: str, present: Container[str]) -> Parts:
    """Returns the parts of the model's tensor `name`, which would be `key` if the file had it whole."""
    path, _, member = name.rpartition(".")
    module = model.get_submodule(path)
    shape = tuple(getattr(module, member).shape)
    if is_experts(module):
        (experts, rows, *columns), join = shape_of(module, member), partial(_experts, module, member)
        keys = (
            [key]
            if key in present or "gate_up" not in key
            else [key.replace("gate_up", each) for each in ("gate", "up")]
        )
        return Parts(dict.fromkeys(keys, (experts, rows // len(keys), *columns)), join)
    if ".attn_kv_b." in key and key not in present:  # DeepSeek's, with each head's keys transposed
        config, rank = model.config, shape[1]
        keys_shape, values_shape = (
            (config.num_attention_heads, *each)
            for each in ((rank, config.qk_nope_head_dim), (config.v_head_dim, rank))
        )
        shapes = {key.replace("kv_b", "k_b"): keys_shape, key.replace("kv_b", "v_b"): values_shape}
        return Parts(shapes, lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1))
    if ".ffn_gate_inp_shexp." in key:
        return Parts({key: shape[1:]}, lambda values: values[None])
    if member == "weight" and isinstance(module, conv1d()):
        return Parts({key: shape[::-1]}, lambda values: values.T.contiguous())
    return Parts({key: shape})


def _experts(layer: Any, name: str, *parts: torch.Tensor) -> torch.Tensor:
    return own_form(layer, name, torch.cat(parts, 1))
