"""A model's linear layers, experts and routers, and each card's share of them under tensor parallelism."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from inspect import signature
from typing import Any, NamedTuple

from lt_tuner.errors import InputError
from lt_tuner.workloads.findings import Findings

_TOP_K_NAMES = ("top_k", "num_experts_per_tok", "top_k_experts")


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    layout: str
    has_bias: bool
    is_router: bool = False
    is_fp32: bool = False  # whatever the model's type, as some routers are
    experts: int = 0  # with which N and K are those of one expert's gate and up
    top_k: int = 0
    gate: str | None = None


def linear_layers(model: Any, findings: Findings) -> Iterator[Layer]:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    from lt_tuner.integrations.layers import experts, survey

    routers = survey.routers_in(modules := survey.layers_of(model))
    for name, module in modules.items():
        if name in routers:
            yield from _router(name, module, findings)
        elif experts.is_experts(module):
            top_k = _top_k(modules[name.rpartition(".")[0]], module.config)
            if reason := experts.other_formula(module) or ("" if top_k else "its config has no top_k"):
                findings.skip("layer", f"of experts left to transformers, since {reason}", example=name)
            else:
                count, n, k = module.get_parameter("gate_up_proj").shape
                yield Layer(name, n, k, "nt", False, experts=count, top_k=top_k, gate=experts.gate_of(module))
        elif isinstance(module, nn.Linear | Conv1D) and module.weight.dim() == 2:
            rows, columns = module.weight.shape
            sizes = (columns, rows, "nn") if isinstance(module, Conv1D) else (rows, columns, "nt")
            yield Layer(name, *sizes, module.bias is not None)
        elif not isinstance(module, nn.Embedding):
            for weight, values in module.named_parameters(prefix=name, recurse=False):
                if sum(size > 1 for size in values.shape) > 1:
                    findings.skip("weight", f"of {type(module).__name__}, no linear layer", example=weight)


def _router(name: str, module: Any, findings: Findings) -> Iterator[Layer]:
    """Its own `forward` says whether it adds a bias, and whether it widens its operands."""
    import torch

    from lt_tuner.integrations.record import Recorder

    x = torch.empty(2, module.weight.shape[1], dtype=torch.bfloat16, device="meta")
    # The product comes first, and what follows may need more arguments or real values.
    with Recorder() as recorder, suppress(Exception):
        module.bfloat16()(x, *[None] * _other_arguments(module))
    for each in recorder.counts:
        yield Layer(name, each.n, each.k, each.layout, each.has_bias, True, each.dtype != "bf16")
    if not recorder.counts:
        findings.skip("weight", f"of {type(module).__name__}, no linear layer", example=f"{name}.weight")


def _other_arguments(module: Any) -> int:
    _, *others = signature(module.forward).parameters.values()
    return sum(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in others)


def _top_k(block: Any, config: Any) -> int:
    found = (
        getattr(owner, name, None) for owner in (*block.children(), block, config) for name in _TOP_K_NAMES
    )
    return next((each for each in found if type(each) is int), 0)


def sharded(model: Any, layers: Sequence[Layer], tp: int, findings: Findings) -> list[Layer]:
    plan = model.tp_plan or {}
    names = (layer.name + ".gate_up_proj" * bool(layer.experts) for layer in layers)
    styles = [plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), "") for name in names]
    if not any("colwise" in style or "rowwise" in style for style in styles):
        raise InputError(
            f"{findings.name}: {type(model).__name__} has no tensor-parallel plan, which --tp needs"
        )
    shares = [_share(layer, style, tp, findings.name) for layer, style in zip(layers, styles, strict=True)]
    config = model.config.get_text_config()
    for name in ("num_attention_heads", "num_key_value_heads"):
        if isinstance(heads := getattr(config, name, None), int) and heads % tp:
            findings.note(f"--tp {tp} does not divide {name} ({heads}), so the plan splits single heads")
    return shares


def _share(layer: Layer, style: str, tp: int, source: str) -> Layer:
    """Variants differ in how inputs and outputs travel. Every other style keeps a layer whole."""
    if "colwise" not in style and "rowwise" not in style:
        return layer
    side, size = ("outputs", layer.n) if "colwise" in style else ("inputs", layer.k)
    size //= 2 if layer.experts else 1  # gate and up are each divided
    if size % tp:
        raise InputError(f"{source}: --tp {tp} does not divide the {size} {side} of {layer.name}")
    if "colwise" in style:
        return layer._replace(n=layer.n // tp)
    # The bias is added once, after the cards' results are summed.
    return layer._replace(k=size // tp, has_bias=False)
