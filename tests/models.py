"""Real architectures at toy sizes, with random weights."""

from typing import NamedTuple

import torch


class Tiny(NamedTuple):
    config: dict
    layers: int  # that multiply, the head among them


_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
}
TINY = {
    "gpt2": Tiny({"n_embd": 64, "n_head": 2, "n_layer": 2}, 9),
    "qwen2": Tiny(_DECODER, 15),
}
# For the compiler's backend, which must find the same patterns however they are written.
FAMILIES = {
    **{name: each.config for name, each in TINY.items()},
    **{key: {**_DECODER, "head_dim": 32, "pad_token_id": 0} for key in ["llama", "qwen3", "gemma", "phi3"]},
    "bert": {key: value for key, value in _DECODER.items() if key != "num_key_value_heads"},
    "t5": {
        "d_model": 64,
        "d_kv": 32,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 2,
        "feed_forward_proj": "gated-gelu",
    },
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": {**_DECODER, **_EXPERTS},
    "qwen3_moe": {**_DECODER, **_EXPERTS, "moe_intermediate_size": 128, "head_dim": 32},
    "deepseek_v3": {
        **_DECODER,
        "num_key_value_heads": 2,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 40,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
}
_SIZES = (
    FAMILIES
    | MIXTURES
    | {
        "gpt_oss": {**_DECODER, **_EXPERTS, "head_dim": 32},
        "qwen2_moe": {
            **_DECODER,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 128,
        },
        "deepseek_v2": MIXTURES["deepseek_v3"]
        | {"n_group": 1, "q_lora_rank": None, "routed_scaling_factor": 1.5},
    }
)


def tiny_model(family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    shared = {"vocab_size": 101, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": None}
    kind = {"bert": AutoModelForMaskedLM, "t5": AutoModelForSeq2SeqLM}.get(family, AutoModelForCausalLM)
    return kind.from_config(
        AutoConfig.for_model(family, **{**_SIZES.get(family, _DECODER), **shared, **changes})
    ).eval()


def wide_model(family, **changes):
    """One that every quantised format can hold."""
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
    }
    sizes = {"gpt2": {"n_embd": 256}, "t5": {"d_model": 256, "d_kv": 128, "d_ff": 512}}.get(family, sizes)
    return tiny_model(family, **{**sizes, **changes}).requires_grad_(False)
