"""Reads transformers' layers of experts. `gate_of` and `obstacle` are also traced by torch.compile."""

import sys
from typing import Any

import torch
import torch.nn.functional as F

from lt_tuner.cuda.torch_state import is_plain
from lt_tuner.formats.spec import HALVES

MODULE = "transformers.integrations.moe"

# By the names of the activations' classes.
_GATES = {
    **dict.fromkeys(("SiLUActivation", "SiLU"), "silu"),
    "GELUActivation": "gelu",
    **dict.fromkeys(
        ("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"
    ),
}


def is_experts(layer: object) -> bool:
    """Whether its `forward` is the one that asks transformers' `ExpertsInterface` for an implementation."""
    names = getattr(getattr(type(layer), "forward", None), "__globals__", {})
    return MODULE in sys.modules and names is vars(sys.modules[MODULE])


def gate_of(layer: Any) -> str | None:
    activation = getattr(layer, "act_fn", None)
    return "silu" if activation is F.silu else _GATES.get(type(activation).__name__)


def is_fp8(layer: Any) -> bool:
    """Whether it is transformers' own `FP8Experts`."""
    return hasattr(layer, "gate_up_proj_scale_inv")


def other_formula(layer: Any) -> str:
    """How it differs from what `dispatcher.experts` computes. Empty if it does not."""
    if not layer.has_gate:
        return "its experts have no gate"
    if layer.has_bias or layer.is_transposed or not layer.is_concatenated:
        return "its experts have biases, or are transposed or interleaved"
    if getattr(layer, "has_post_expert_norm", False):
        return "its experts have a norm"
    if is_fp8(layer):
        is_usual = layer.swiglu_alpha is None and layer.limit is None
    else:
        is_usual = (
            "_apply_gate" not in vars(layer) and type(layer)._apply_gate.__name__ == "_default_apply_gate"
        )
    return "" if is_usual and gate_of(layer) else "its experts' gate is not plain SiLU or GELU"


def obstacle(layer: Any) -> str:
    """Why it is left to transformers. Empty if it is not."""
    if reason := other_formula(layer):
        return reason
    weight = layer.gate_up_proj
    if not is_plain(weight):
        return f"its weights' class, {type(weight).__name__}, has a product of its own"
    if not is_fp8(layer):
        return "" if weight.dtype in HALVES else "its experts are not fp16 or bf16"
    is_blockwise = tuple(layer.block_size or ()) == (128, 128) and layer.intermediate_dim % 128 == 0
    return (
        ""
        if weight.dtype == torch.float8_e4m3fn and is_blockwise
        else "its experts are not FP8 in blocks of 128x128"
    )
