"""The GGUF architectures that `load` accepts. A test compares each one's logits with the original model's."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.checkpoints.gguf.rope import FREQUENCIES, SHORT_AND_LONG, frequency_base

Settings = dict[str, Any]

_LAYER = re.compile(r"\w+\.\w+\.(\d+)\.(.+)")

# GGUF's names for transformers' modules. Those within a layer are given without its prefix.
_LLAMA_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_POST_NORM_NAMES = _LLAMA_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_PHI3_NAMES = _LLAMA_NAMES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
_GPT2_NAMES = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}

# The modules to which each setting gives a bias.
_ATTENTION_BIAS = {"attention_bias": ("attn_q", "attn_k", "attn_v", "attn_output")}
_BIASES = _ATTENTION_BIAS | {"mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}


def _no_window(keys: Metadata, shared: Settings) -> Settings:
    if 0 < keys.integer("attention.sliding_window", 0, least=0) < shared["max_position_embeddings"]:
        raise keys.unsupported("attention.sliding_window", "lt-tuner gives this architecture no window")
    return shared


class Architecture(NamedTuple):
    model_type: str
    # Reads the architecture's own keys, and returns its config's settings from those that all share.
    settings: Callable[[Metadata, Settings], Settings] = _no_window
    names: Mapping[str, str] = _LLAMA_NAMES
    optional_biases: Mapping[str, tuple[str, ...]] = {}
    rope_tensors: tuple[str, ...] = ()
    has_rope: bool = True
    has_partial_rope: bool = False  # it may rotate only the start of each head
    only_longrope: bool = False  # its config in transformers takes no other scaling
    interleaves_qk: bool = False  # the file has the two rows of each rotated pair side by side
    norm_offset: float = 0  # which the file has added to its norms' weights

    def key_of(self, name: str) -> str:
        """Returns the file's name for one of the model's tensors."""
        module, _, member = name.rpartition(".")
        if layer := _LAYER.fullmatch(module):
            return f"blk.{layer[1]}.{self.names[layer[2]]}.{member}"
        return f"{self.names[module]}.{member}"


def _gemma(keys: Metadata, shared: Settings, window: int, period: int, layers_of_27b: int) -> Settings:
    layers = shared["num_hidden_layers"]
    window = keys.integer("attention.sliding_window", window, least=0)

    def is_pattern(value: Any) -> bool:
        if isinstance(value, list):
            return len(value) == layers and set(value) <= {0, 1}
        return type(value) is int and value >= 0

    slides = keys.get(
        "attention.sliding_window_pattern", period, "a period, or a flag for each layer", is_pattern
    )
    if isinstance(slides, int):
        slides = [slides == 0 or (layer + 1) % slides for layer in range(layers)]
    # No key holds the attention's scale. llama.cpp too knows the 27B by its depth.
    width = shared["hidden_size"] // shared["num_attention_heads"]
    return shared | {
        "query_pre_attn_scalar": width if layers == layers_of_27b else shared["head_dim"],
        "sliding_window": window or shared["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }


def _gemma2(keys: Metadata, shared: Settings) -> Settings:
    keys.require("rope.freq_base_swa", shared["rope_parameters"]["rope_theta"])
    return _gemma(keys, shared, window=4096, period=2, layers_of_27b=46) | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


def _gemma3(keys: Metadata, shared: Settings) -> Settings:
    keys.require("rope.scaling.attn_factor", 1.0)
    keys.require("attn_logit_softcapping", 0.0)
    sliding = {"rope_type": "default", "rope_theta": frequency_base(keys, "rope.freq_base_swa")}
    return _gemma(keys, shared, window=0, period=6, layers_of_27b=62) | {
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {"full_attention": shared["rope_parameters"], "sliding_attention": sliding},
    }


def _phi3(keys: Metadata, shared: Settings) -> Settings:
    # The window is applied, as in the original model, though llama.cpp ignores it.
    context, window = shared["max_position_embeddings"], keys.integer("attention.sliding_window", 0, least=0)
    original = shared["rope_parameters"].get("original_max_position_embeddings", context)
    return shared | {
        "sliding_window": window if 0 < window < context else None,
        "original_max_position_embeddings": original,
    }


def _granite(keys: Metadata, shared: Settings) -> Settings:
    keys.require("rope.scaling.finetuned", True)  # which is Granite's switch for RoPE
    # Granite 4's dense models have the keys of its hybrids, and no tensor that would use them.
    sizes = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
    keys.ignore("expert_shared_feed_forward_length", *(f"ssm.{each}" for each in sizes))
    return _no_window(keys, shared) | {
        "logits_scaling": keys.positive("logit_scale"),
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "attention_multiplier": keys.number("attention.scale", 0) or shared["head_dim"] ** -0.5,
    }


def _gpt2(keys: Metadata, shared: Settings) -> Settings:
    own = dict(shared)
    keys.require("attention.head_count_kv", own.pop("num_key_value_heads"))
    del own["head_dim"]
    return {"n_inner": own.pop("intermediate_size"), **own}


_like_llama = partial(
    Architecture, optional_biases=_BIASES, rope_tensors=(FREQUENCIES, *SHORT_AND_LONG), interleaves_qk=True
)

ARCHITECTURES = {
    "llama": _like_llama("llama"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", optional_biases=_ATTENTION_BIAS),
    "gemma2": Architecture("gemma2", _gemma2, _POST_NORM_NAMES, norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, _POST_NORM_NAMES, norm_offset=1),
    "phi3": Architecture(
        "phi3", _phi3, _PHI3_NAMES, rope_tensors=SHORT_AND_LONG, has_partial_rope=True, only_longrope=True
    ),
    "granite": _like_llama("granite", _granite),
    "olmo2": Architecture("olmo2", names=_POST_NORM_NAMES),
    "smollm3": _like_llama("smollm3"),
    "gpt2": Architecture("gpt2", _gpt2, _GPT2_NAMES, has_rope=False),
}
