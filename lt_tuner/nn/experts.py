"""Reads transformers' layers of experts. `glu_of` and `plain_obstacle` are also traced by torch.compile."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner.adapters.huggingface import has_default_glu
from lt_tuner.adapters.pytorch import is_plain
from lt_tuner.formats.spec import HALVES
from lt_tuner.nn.experts_probe import computes_glu
from lt_tuner.problems.fusion import SWIGLU_OAI

# By the names of the activations' classes.
_GLUS = {
    **dict.fromkeys(("SiLUActivation", "SiLU"), "silu"),
    "GELUActivation": "gelu",
    **dict.fromkeys(
        ("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"
    ),
}
_OTHER_GLU = "its experts' gate is not plain SiLU or GELU"

BIASES = {"gate_up_proj_bias": "gate_up_bias", "down_proj_bias": "down_bias"}  # transformers' names, and ours


def glu_of(layer: Any) -> str | None:
    activation = getattr(layer, "act_fn", None)
    return (
        SWIGLU_OAI
        if swiglu_of(layer)
        else "silu"
        if activation is F.silu
        else _GLUS.get(type(activation).__name__)
    )


def swiglu_of(layer: Any) -> tuple[float, ...]:
    """Returns the limit and the alpha that a layer has in place of an activation, as gpt-oss's do."""
    numbers = getattr(layer, "limit", None), getattr(layer, "alpha", None)
    has_both = all(isinstance(each, int | float) and each > 0 for each in numbers)
    return tuple(map(float, numbers)) if has_both and not hasattr(layer, "act_fn") else ()  # type: ignore[arg-type]


def usual_form(layer: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Returns a stack or a bias of the layer's with its outputs as rows, and the gate's first."""
    tensor = tensor.mT if layer.is_transposed and name not in BIASES else tensor
    is_interleaved = name.startswith("gate_up") and not layer.is_concatenated
    return torch.unflatten(tensor, 1, (-1, 2)).transpose(1, 2).flatten(1, 2) if is_interleaved else tensor


def own_form(layer: Any, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Undoes `usual_form`."""
    if name.startswith("gate_up") and not layer.is_concatenated:
        tensor = torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return (tensor.mT if layer.is_transposed and name not in BIASES else tensor).contiguous()


def shape_of(layer: Any, name: str) -> tuple[int, ...]:
    """Returns the shape of that parameter's `usual_form`."""
    experts, *sizes = getattr(layer, name).shape
    return experts, *(sizes[::-1] if layer.is_transposed else sizes)


def is_fp8(layer: Any) -> bool:
    """Whether the layer is transformers' own `FP8Experts`."""
    return hasattr(layer, "gate_up_proj_scale_inv")


def other_formula(layer: Any) -> str:
    """Says how the layer differs from what `dispatcher.experts` computes, or else is empty."""
    if reason := _declared_formula(layer):
        return reason
    for name, _ in (*layer.named_parameters(), *layer.named_buffers()):
        if not any(stack in name for stack in ("gate_up_proj", "down_proj")) or (
            "bias" in name and not (layer.has_bias and name in BIASES)
        ):
            return f"its experts also have {name!r}"
    is_ours = computes_glu(layer, str(glu_of(layer)), swiglu_of(layer), partial(own_form, layer))
    return "" if is_ours else f"{_OTHER_GLU}, or is capped or scaled"


def _declared_formula(layer: Any) -> str:
    if not layer.has_gate:
        return "its experts have no gate"
    if getattr(layer, "has_post_expert_norm", False):
        return "its experts have a norm"
    return "" if swiglu_of(layer) or (has_default_glu(layer, is_fp8(layer)) and glu_of(layer)) else _OTHER_GLU


def plain_obstacle(layer: Any) -> str:
    """Says why the layer is left to transformers, or else is empty. It never runs the layer, so is quick."""
    if reason := _declared_formula(layer):
        return reason
    if layer.has_bias or layer.is_transposed or not layer.is_concatenated or swiglu_of(layer):
        return "its experts have biases, or are transposed, interleaved or clamped"
    weight = layer.gate_up_proj
    if not is_plain(weight):
        return f"its weights' class, {type(weight).__name__}, has a product of its own"
    if not is_fp8(layer):
        return "" if weight.dtype in HALVES else "its experts are not fp16 or bf16"
    is_blockwise = tuple(layer.block_size or ()) == (128, 128) and layer.intermediate_dim % 128 == 0
    is_taken = weight.dtype == torch.float8_e4m3fn and is_blockwise
    return "" if is_taken else "its experts are not FP8 in blocks of 128x128"
