"""Finds a model's linear layers, and tells the user about those that were left as they are."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from lt_tuner.adapters.huggingface import conv1d, is_experts
from lt_tuner.errors import InputError, LtTunerWarning, printable
from lt_tuner.nn import foreign
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.quantized_experts import QuantizedExperts

_MOST_NAMES = 8


def layers_of(model: object) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        hint = "; for a pipeline, pass its .model" if hasattr(model, "model") else ""
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    return dict(model.named_modules())


def is_a_product(layer: nn.Module) -> bool:
    is_known = isinstance(layer, (nn.Linear, QuantizedModule, conv1d() or nn.Linear)) or is_experts(layer)
    return is_known or any(map(foreign.forward_for, type(layer).__mro__[:2]))


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    return ("gate_up_proj", "down_proj") if is_experts(layer) else ("weight",)


def matrix_of(layer: Any) -> torch.Tensor:
    """Returns the layer's weight as (N, K), which Conv1D stores the other way round."""
    weight: torch.Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, conv1d() or ()) else weight


def routers_in(layers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Finds the modules beside a layer of experts that hold a matrix, but are no linear layers."""
    blocks = {
        name.rpartition(".")[0]
        for name, each in layers.items()
        if is_experts(each) or isinstance(each, QuantizedExperts)
    }
    return {
        name: layer
        for name, layer in layers.items()
        if name
        and name.rpartition(".")[0] in blocks
        and not (is_a_product(layer) or isinstance(layer, nn.Embedding))
        if (weight := layer._parameters.get("weight")) is not None and weight.dim() == 2
    }


def multiplied_by_owners(layers: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    found = (each.out_proj for each in layers.values() if isinstance(each, nn.MultiheadAttention))
    return dict.fromkeys(found, "its owner multiplies the weight itself")


def listed(names: Sequence[str]) -> str:
    """Lists names for a message. Those that differ only in their numbers count as one."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\d+", "", name), []).append(name)
    shown = [
        f"{first!r}{f' and {len(others)} like it' if others else ''}"
        for first, *others in list(alike.values())[:_MOST_NAMES]
    ]
    return printable(", ".join(shown) + ", and more" * (len(alike) > _MOST_NAMES))


def warn_of(left: Mapping[str, Sequence[str]], summary: str, title: str, advice: str = "") -> None:
    causes = (f"{listed([name or title for name in names])}, since {cause}" for cause, names in left.items())
    message = f"{summary}{'. Left alone: ' * bool(left)}{'; '.join(causes)}{advice}"
    warnings.warn(message, LtTunerWarning, stacklevel=3)
