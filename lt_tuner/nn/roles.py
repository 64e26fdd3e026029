"""Finds the linear layers whose part in a model rules out quantising them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from lt_tuner.adapters.huggingface import fp32_patterns, is_experts
from lt_tuner.nn.quantized_experts import QuantizedExperts

_ROUTER = re.compile(r"(^|_)router($|_)")
_ROUTER_CLASS = re.compile(r"(Router|Gating|(Mo[Ee]|Top[Kk\d])\w*Gate)$")
_GATING = re.compile(r"(\w*(expert|shared|moe)\w*_)?(gate|gating)(_(layer|linear|net|network))?|w_?g(ate)?")
_ADAPTER = re.compile(r"(^|_)(lora[ab]?|adapters?)($|_|\d)", re.IGNORECASE)
# PEFT's names for what it wraps.
_WRAPPED = ("base_layer", "original_module", "base_model", "model")


def protected(modules: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """Finds the modules that are never quantised, each with the reason."""
    finders = {
        "transformers keeps it in fp32": _kept_in_fp32,
        "it is a router, or a gate of shared experts": _routers,
        "its adapter reads the weight in its present form": _read_by_adapters,
        "it belongs to an adapter": _adapters,
    }
    return {
        each: reason for reason, find in finders.items() for owner in modules.values() for each in find(owner)
    }


def heads(modules: Mapping[str, Any]) -> list[nn.Module]:
    """Finds the output heads: a language model's, and whatever a model has beside its base model."""
    found = [each for name, each in modules.items() if name.rpartition(".")[2] == "lm_head"]
    for model in modules.values():
        if hasattr(model, "get_output_embeddings"):
            found.append(model.get_output_embeddings())
            found += model.children() if getattr(model, "base_model", model) is not model else ()
    for head in found:  # which grows
        found += [head._modules[name] for name in _WRAPPED[:2] if name in getattr(head, "_modules", ())]
    return found


def _kept_in_fp32(model: nn.Module) -> Iterator[nn.Module]:
    # Whatever the model's type is now, since it may be converted or loaded in fp16 later.
    if pattern := "|".join(fp32_patterns(model)).replace("*", ".*"):
        for name, layer in model.named_modules():
            if any(re.search(pattern, f"{name}.{own}") for own, _ in layer.named_parameters(recurse=False)):
                yield layer


def _routers(block: nn.Module) -> Iterator[nn.Module]:
    stacks = [each for name, each in block.named_children() if _holds_experts(name, each)]
    # A router has an output for each expert, and the gate of shared experts has one.
    widths = {1, *map(_count, stacks)}
    for name, child in block.named_children():
        is_router = stacks and (_GATING.fullmatch(name) or getattr(child, "out_features", 0) in widths)
        is_named = _ROUTER.search(name) or _ROUTER_CLASS.search(type(child).__name__)
        if (is_router or is_named) and not _is_model_or_mixture(child):
            yield from child.modules()


def _holds_experts(name: str, module: nn.Module) -> bool:
    return name.endswith("experts") or is_experts(module) or isinstance(module, QuantizedExperts)


def _count(experts: nn.Module) -> int | None:
    is_list = isinstance(experts, nn.ModuleList | nn.ModuleDict)
    return len(experts._modules) if is_list else getattr(experts, "num_experts", None)


def _adapters(owner: nn.Module) -> Iterator[nn.Module]:
    is_pefts = any(each.__module__.startswith("peft.") for each in type(owner).__mro__)
    for name, child in owner.named_children():
        if (is_pefts and name not in _WRAPPED) or (_ADAPTER.search(name) and not _is_model_or_mixture(child)):
            yield from child.modules()


def _read_by_adapters(owner: Any) -> Iterator[nn.Module]:
    # PEFT has noted that a Conv1D's weight is (K, N), or adds to a parameter such as the experts'.
    if "base_layer" in owner._modules and any(map(vars(owner).get, ("fan_in_fan_out", "parameter_name"))):
        yield from owner.base_layer.modules()


def _is_model_or_mixture(module: nn.Module) -> bool:
    # These may be named like a router or an adapter too, as sentence-transformers' `Router` is.
    return any(
        isinstance(each, nn.Embedding) or "base_layer" in each._modules or _holds_experts(name, each)
        for name, each in module.named_modules()
    )
