"""Reads transformers' layers of experts. `glu_of` and `plain_obstacle` are also traced by torch.compile."""

from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner.adapters.huggingface import has_default_glu
from lt_tuner.adapters.pytorch import is_plain
from lt_tuner.formats.spec import HALVES
from lt_tuner.nn.experts_probe import computes_plain_glu

# By the names of the activations' classes.
_GLUS = {
    **dict.fromkeys(("SiLUActivation", "SiLU"), "silu"),
    "GELUActivation": "gelu",
    **dict.fromkeys(
        ("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"
    ),
}
_OTHER_GLU = "its experts' gate is not plain SiLU or GELU"


def glu_of(layer: Any) -> str | None:
    activation = getattr(layer, "act_fn", None)
    return "silu" if activation is F.silu else _GLUS.get(type(activation).__name__)


def is_fp8(layer: Any) -> bool:
    """Whether the layer is transformers' own `FP8Experts`."""
    return hasattr(layer, "gate_up_proj_scale_inv")


def other_formula(layer: Any) -> str:
    """Says how the layer differs from what `dispatcher.experts` computes, or else is empty."""
    if reason := _declared_formula(layer):
        return reason
    for name, _ in (*layer.named_parameters(), *layer.named_buffers()):
        if not any(stack in name for stack in ("gate_up_proj", "down_proj")) or "bias" in name:
            return f"its experts also have {name!r}"
    return "" if computes_plain_glu(layer, str(glu_of(layer))) else f"{_OTHER_GLU}, or is capped or scaled"


def _declared_formula(layer: Any) -> str:
    if not layer.has_gate:
        return "its experts have no gate"
    if layer.has_bias or layer.is_transposed or not layer.is_concatenated:
        return "its experts have biases, or are transposed or interleaved"
    if getattr(layer, "has_post_expert_norm", False):
        return "its experts have a norm"
    return "" if has_default_glu(layer, is_fp8(layer)) and glu_of(layer) else _OTHER_GLU


def plain_obstacle(layer: Any) -> str:
    """Says why the layer is left to transformers, or else is empty. It never runs the layer, so is quick."""
    if reason := _declared_formula(layer):
        return reason
    weight = layer.gate_up_proj
    if not is_plain(weight):
        return f"its weights' class, {type(weight).__name__}, has a product of its own"
    if not is_fp8(layer):
        return "" if weight.dtype in HALVES else "its experts are not fp16 or bf16"
    is_blockwise = tuple(layer.block_size or ()) == (128, 128) and layer.intermediate_dim % 128 == 0
    is_taken = weight.dtype == torch.float8_e4m3fn and is_blockwise
    return "" if is_taken else "its experts are not FP8 in blocks of 128x128"
