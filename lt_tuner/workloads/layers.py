"""A model's linear layers, and each card's share of them under tensor parallelism."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lt_tuner.errors import InputError
from lt_tuner.workloads.findings import Findings


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    layout: str
    has_bias: bool


def linear_layers(model: Any, findings: Findings) -> Iterator[Layer]:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module.weight.dim() == 2:
            rows, columns = module.weight.shape
            sizes = (columns, rows, "nn") if isinstance(module, Conv1D) else (rows, columns, "nt")
            yield Layer(name, *sizes, module.bias is not None)
        elif not isinstance(module, nn.Embedding):
            for weight, values in module.named_parameters(prefix=name, recurse=False):
                if sum(size > 1 for size in values.shape) > 1:
                    findings.skip("weight", f"of {type(module).__name__}, no linear layer", example=weight)


def sharded(model: Any, layers: Sequence[Layer], tp: int, findings: Findings) -> list[Layer]:
    plan = model.tp_plan or {}
    styles = [plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer.name), "") for layer in layers]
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
    if size % tp:
        raise InputError(f"{source}: --tp {tp} does not divide the {size} {side} of {layer.name}")
    if "colwise" in style:
        return layer._replace(n=size // tp)
    # The bias is added once, after the cards' results are summed.
    return layer._replace(k=size // tp, has_bias=False)
