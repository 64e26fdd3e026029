"""Each card's share of a model's layers under tensor parallelism."""

import re
from collections.abc import Sequence
from math import gcd
from typing import Any

from lt_tuner.errors import InputError
from lt_tuner.problems.problem import ceil_div
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.model.layers import Layer

_KEYS_AND_VALUES = ("k_proj", "v_proj")


def sharded(
    model: Any, layers: Sequence[Layer], tp: int, findings: Findings, as_engines: bool
) -> list[Layer]:
    """Returns one card's layers. One that does not divide evenly comes once for each size of share."""
    plan = model.tp_plan or {}
    names = (layer.name + ".gate_up_proj" * bool(layer.experts) for layer in layers)
    styles = [plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), "") for name in names]
    if not any("colwise" in style or "rowwise" in style for style in styles):
        raise InputError(
            f"{findings.name}: {type(model).__name__} has no tensor-parallel plan, which --tp needs"
        )
    config, shares = model.config.get_text_config(), list[Layer]()
    for layer, style in zip(layers, styles, strict=True):
        member, cards = layer.name.rpartition(".")[2], tp
        heads: Any = getattr(config, "num_key_value_heads", None) if member in _KEYS_AND_VALUES else None
        heads = heads or getattr(config, "num_attention_heads", None)
        is_of_heads = isinstance(heads, int) and member in ("q_proj", "o_proj", *_KEYS_AND_VALUES)
        if as_engines and layer.is_head:
            style = "colwise"
        elif is_of_heads and (style.startswith("unit_") or (as_engines and member in _KEYS_AND_VALUES)):
            cards = gcd(heads, tp)  # heads stay whole, and several cards hold the same
        elif is_of_heads and style == "colwise" and heads % tp:
            findings.note(
                f"--tp {tp} does not divide the {heads} heads of {member}, so the plan splits heads"
            )
        own = _shares(layer, style, cards)
        if as_engines and own[1:]:
            raise InputError(
                f"{findings.name}: --tp {tp} does not divide {layer.name} evenly, as engines need"
            )
        shares += own
    return shares


def _shares(layer: Layer, style: str, cards: int) -> list[Layer]:
    # Variants of a style differ in how inputs and outputs travel. Every other style keeps a layer whole.
    if "colwise" in style:
        sides = 2 if layer.experts or "packed" in style else 1  # gate and up are each divided
        return [layer._replace(n=sides * size) for size in _chunks(layer.n // sides, cards)]
    if "rowwise" in style:
        # The bias is added once, after the cards' results are summed.
        return [layer._replace(k=size, has_bias=False) for size in _chunks(layer.k, cards)]
    return [layer]


def _chunks(size: int, cards: int) -> list[int]:
    """Returns the different sizes that `torch.chunk` gives, as DTensor does."""
    most = ceil_div(size, cards)
    return [each for each in (most, size % most) if each]
