"""The GGUF architectures that `load` accepts. A test compares each one's logits with the original model's."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.checkpoints.gguf.names import (
    DEEPSEEK_NAMES,
    GPT2_NAMES,
    GPT_OSS_NAMES,
    LLAMA_NAMES,
    MIXTURE_NAMES,
    PHI3_NAMES,
    POST_NORM_NAMES,
)
from lt_tuner.checkpoints.gguf.rope import FREQUENCIES, SHORT_AND_LONG, frequency_base
from lt_tuner.problems.limits import MAX_EXPERTS

Settings = dict[str, Any]

_LAYER = re.compile(r"\w+\.\w+\.(\d+)\.(.+)")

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
    names: Mapping[str, str] = LLAMA_NAMES
    optional_biases: Mapping[str, tuple[str, ...]] = {}
    rope_tensors: tuple[str, ...] = ()
    has_experts: bool = False
    has_rope: bool = True
    has_latent_heads: bool = False  # as DeepSeek's, whose rotated part stands for the head
    has_partial_rope: bool = False  # it may rotate only the start of each head
    only_longrope: bool = False  # its config in transformers takes no other scaling
    interleaves_qk: bool = False  # the file has the two rows of each rotated pair side by side
    norm_offset: float = 0  # which the file has added to its norms' weights

    def key_of(self, name: str) -> str:
        """Returns the file's name for one of the model's tensors."""
        module, _, member = name.rpartition(".")
        if (layer := _LAYER.fullmatch(name)) and layer[2] in self.names:
            return f"blk.{layer[1]}.{self.names[layer[2]]}"
        if layer := _LAYER.fullmatch(module):
            return f"blk.{layer[1]}.{self.names[layer[2]]}.{member}"
        return f"{self.names[module]}.{member}"


def _windows(keys: Metadata, shared: Settings, window: int, period: int) -> Settings:
    layers = shared["num_hidden_layers"]

    def is_pattern(value: Any) -> bool:
        if isinstance(value, list):
            return len(value) == layers and set(value) <= {0, 1}
        return type(value) is int and value >= 0

    slides = keys.get(
        "attention.sliding_window_pattern", period, "a period, or a flag for each layer", is_pattern
    )
    if isinstance(slides, int):
        slides = [slides == 0 or (layer + 1) % slides for layer in range(layers)]
    return {
        "sliding_window": window or shared["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }


def _gemma(keys: Metadata, shared: Settings, window: int, period: int, layers_of_27b: int) -> Settings:
    windows = _windows(keys, shared, keys.integer("attention.sliding_window", window, least=0), period)
    # No key holds the attention's scale. llama.cpp too knows the 27B by its depth.
    width = shared["hidden_size"] // shared["num_attention_heads"]
    is_27b = shared["num_hidden_layers"] == layers_of_27b
    return shared | windows | {"query_pre_attn_scalar": width if is_27b else shared["head_dim"]}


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


def _experts(keys: Metadata, count: str) -> Settings:
    """Returns the settings that all mixtures have. `count` is the config's name for the number of experts."""
    if (experts := keys.integer("expert_count")) > MAX_EXPERTS:
        raise keys.unsupported("expert_count", f"the limit is {MAX_EXPERTS:,}")
    if (used := keys.integer("expert_used_count")) > experts:
        raise keys.damaged("expert_used_count", f"there are only {experts} experts")
    return {count: experts, "num_experts_per_tok": used}


def _mixtral(keys: Metadata, shared: Settings) -> Settings:
    return _no_window(keys, shared) | _experts(keys, "num_local_experts") | {"sliding_window": None}


def _qwen_moe(keys: Metadata, shared: Settings) -> Settings:
    own = _experts(keys, "num_experts")
    inner = keys.integer(
        "expert_feed_forward_length", shared["intermediate_size"] // own["num_experts_per_tok"]
    )
    return _no_window(keys, shared) | own | {"moe_intermediate_size": inner}


def _qwen2_moe(keys: Metadata, shared: Settings) -> Settings:
    size = keys.integer("expert_shared_feed_forward_length", shared["intermediate_size"])
    return _qwen_moe(keys, shared) | {"norm_topk_prob": False, "shared_expert_intermediate_size": size}


def _qwen3_moe(keys: Metadata, shared: Settings) -> Settings:
    keys.require("expert_shared_feed_forward_length", 0)
    return _qwen_moe(keys, shared) | {"norm_topk_prob": True}


def _gpt_oss(keys: Metadata, shared: Settings) -> Settings:
    keys.require("rope.freq_base_swa", (rope := shared["rope_parameters"])["rope_theta"])
    return (
        shared
        | _experts(keys, "num_local_experts")
        | _windows(keys, shared, keys.integer("attention.sliding_window", least=0), 2)
        | {
            "intermediate_size": keys.integer("expert_feed_forward_length"),
            # As in the original model, though no key says so and llama.cpp rounds YaRN's bounds.
            "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
        }
    )


def _deepseek(keys: Metadata, shared: Settings) -> Settings:
    """Older files have the sizes of the heads where newer ones have those of the latent vectors."""
    sizes = (
        keys.integer(f"attention.{each}_length_mla", keys.integer(f"attention.{each}_length"))
        for each in ("key", "value")
    )
    (key_size, value_size), rope = sizes, shared["rope_parameters"]
    if key_size <= shared["head_dim"]:
        raise keys.damaged("rope.dimension_count", f"a key has only {key_size} values")
    keys.require("rope.scaling.attn_factor", 1.0)
    if rope["rope_type"] == "yarn" and (gain := 10 * keys.number("rope.scaling.yarn_log_multiplier", 0)):
        rope = rope | {
            "attention_factor": 1.0,
            "mscale": gain,
            "mscale_all_dim": gain,
        }  # which scale the softmax
    if (gating := keys.integer("expert_gating_func", 1, least=0) or 1) > 2:
        raise keys.unsupported("expert_gating_func", "lt-tuner knows 1 for softmax and 2 for sigmoid")
    groups, own = keys.integer("expert_group_count", 1, least=0) or 1, _experts(keys, "n_routed_experts")
    if (
        own["n_routed_experts"] % groups
        or (used := keys.integer("expert_group_used_count", 1, least=0) or 1) > groups
    ):
        raise keys.damaged(
            "expert_group_count", "it must divide the experts, and be at least the groups in use"
        )
    if gating == 1:
        keys.require("expert_weights_norm", False)
        own["topk_method"] = "group_limited_greedy" if groups > 1 else "greedy"
    return (
        _no_window(keys, shared)
        | own
        | {
            "model_type": "deepseek_v2" if gating == 1 else "deepseek_v3",
            "rope_parameters": rope,
            "num_key_value_heads": shared["num_attention_heads"],
            "qk_rope_head_dim": shared["head_dim"],
            "qk_nope_head_dim": key_size - shared["head_dim"],
            "v_head_dim": value_size,
            "q_lora_rank": keys.integer("attention.q_lora_rank", 0, least=0) or None,
            "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
            "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, least=0),
            "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
            "n_shared_experts": keys.integer("expert_shared_count"),
            "n_group": groups,
            "topk_group": used,
            "norm_topk_prob": keys.get(
                "expert_weights_norm", False, "true or false", lambda each: type(each) is bool
            ),
            "routed_scaling_factor": keys.number("expert_weights_scale", 0) or 1.0,
        }
    )


_mixture = partial(Architecture, names=MIXTURE_NAMES, has_experts=True)
_like_llama = partial(
    Architecture, optional_biases=_BIASES, rope_tensors=(FREQUENCIES, *SHORT_AND_LONG), interleaves_qk=True
)

ARCHITECTURES = {
    "llama": _like_llama("llama"),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", optional_biases=_ATTENTION_BIAS),
    "gemma2": Architecture("gemma2", _gemma2, POST_NORM_NAMES, norm_offset=1),
    "gemma3": Architecture("gemma3_text", _gemma3, POST_NORM_NAMES, norm_offset=1),
    "phi3": Architecture(
        "phi3", _phi3, PHI3_NAMES, rope_tensors=SHORT_AND_LONG, has_partial_rope=True, only_longrope=True
    ),
    "granite": _like_llama("granite", _granite),
    "olmo2": Architecture("olmo2", names=POST_NORM_NAMES),
    "smollm3": _like_llama("smollm3"),
    "gpt2": Architecture("gpt2", _gpt2, GPT2_NAMES, has_rope=False),
    "qwen2moe": _mixture("qwen2_moe", _qwen2_moe),
    "qwen3moe": _mixture("qwen3_moe", _qwen3_moe, optional_biases=_ATTENTION_BIAS),
    "gpt-oss": _mixture("gpt_oss", _gpt_oss, names=GPT_OSS_NAMES),
    "deepseek2": _mixture("deepseek_v2", _deepseek, names=DEEPSEEK_NAMES, has_latent_heads=True),
}
MIXTRAL = _mixture(
    "mixtral", _mixtral, rope_tensors=(FREQUENCIES, *SHORT_AND_LONG), interleaves_qk=True
)  # llama, with experts
