"""transformers' `rope_parameters` for the rotations that a GGUF file describes."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lt_tuner.checkpoints.gguf.file import Entry
from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.errors import InputError

Parameters = dict[str, Any]

# Each holds a divisor for every frequency.
FREQUENCIES = "rope_freqs.weight"
SHORT_AND_LONG = ("rope_factors_short.weight", "rope_factors_long.weight")

_DEFAULT_BASE = 10_000.0
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def rope_parameters(
    keys: Metadata, tensors: Mapping[str, Entry], dimensions: int, context: int, only_longrope: bool
) -> Parameters:
    """Reads RoPE's settings. A scaling that transformers lacks becomes LongRoPE, which can express any."""
    original = keys.integer("rope.scaling.original_context_length", 0, least=0) or context
    plain = {"rope_type": "default", "rope_theta": frequency_base(keys, "rope.freq_base")}
    kind = keys.text("rope.scaling.type", "linear")
    scaled = plain | _scaling(keys, kind, original)
    gain = keys.positive("rope.scaling.attn_factor", 1.0)
    if "attention_factor" in scaled:
        gain = scaled["attention_factor"] = gain * scaled["attention_factor"]

    if kind == "longrope" or any(name in tensors for name in SHORT_AND_LONG):
        if FREQUENCIES in tensors:
            raise InputError(f"{keys.title} has both {FREQUENCIES!r} and LongRoPE's scaling")
        short, long = (_divisors(keys, tensors, name, dimensions) for name in SHORT_AND_LONG)
    elif FREQUENCIES in tensors:
        short = long = _divisors(keys, tensors, FREQUENCIES, dimensions)
        llama3 = plain | {"rope_type": "llama3", "factor": max(float(long.max()), 1.0), **_LLAMA_3}
        if scaled == plain and gain == 1 and torch.allclose(_divisors_of(llama3, dimensions), long, 1e-4):
            return llama3
    elif gain == scaled.get("attention_factor", 1) and (scaled == plain or not only_longrope):
        return scaled
    else:
        short = long = torch.ones(dimensions // 2, device="cpu")

    shared = _divisors_of(scaled, dimensions)
    switch = context if short is long else original
    return plain | {
        "rope_type": "longrope",
        "short_factor": (short * shared).tolist(),
        "long_factor": (long * shared).tolist(),
        "original_max_position_embeddings": switch,
        "factor": context / switch,
        "attention_factor": gain,
    }


def frequency_base(keys: Metadata, key: str) -> float:
    base: float = keys.number(key, _DEFAULT_BASE)
    if base <= 1:
        raise keys.damaged(key, "it must be above 1")
    return base


def _scaling(keys: Metadata, kind: str, original: int) -> Parameters:
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type", "lt-tuner knows none, linear, yarn and longrope")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0)) or 1.0
    if kind != "yarn":
        return {} if kind == "none" or factor == 1 else {"rope_type": "linear", "factor": factor}
    keys.require("rope.scaling.yarn_ext_factor", 1.0)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    gain = keys.positive("rope.scaling.yarn_attn_factor", usual)
    # The converter also puts a config's `attn_factor` under that key. DeepSeek's is the inverse of the usual
    # gain, and neither transformers nor llama.cpp applies it.
    if math.isclose(gain * usual, 1, rel_tol=1e-5):
        gain = usual
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": gain,
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1),
    }


def _divisors(keys: Metadata, tensors: Mapping[str, Entry], name: str, dimensions: int) -> torch.Tensor:
    if (entry := tensors.get(name)) is None:
        raise InputError(f"{keys.title} lacks {name!r}, which LongRoPE needs")
    if entry.shape == (dimensions // 2,) and entry.dtype.kind == "f":
        values = torch.from_numpy(entry.read()).float()
        if (values.isfinite() & (values > 0)).all():
            return values
    raise InputError(f"{name!r} of {keys.title} must be {dimensions // 2} finite F32 numbers above 0")


def _divisors_of(parameters: Parameters, dimensions: int) -> torch.Tensor:
    """Returns how many times lower each frequency is under that scaling."""

    def frequencies(scaling: Parameters) -> torch.Tensor:
        config = LlamaConfig(head_dim=dimensions)
        config.rope_parameters = scaling
        return ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)[0].cpu()

    plain = {"rope_type": "linear", "factor": 1.0, "rope_theta": parameters["rope_theta"]}
    return frequencies(plain) / frequencies(plain if parameters["rope_type"] == "default" else parameters)
