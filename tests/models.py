"""Real architectures at toy sizes, with random weights."""

from typing import NamedTuple

import torch


class Tiny(NamedTuple):
    config: dict
    layers: int  # that multiply, the head among them


TINY = {
    "gpt2": Tiny({"n_embd": 64, "n_head": 2, "n_layer": 2}, 9),
    "qwen2": Tiny(
        {
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "num_hidden_layers": 2,
        },
        15,
    ),
}


def tiny_model(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shared = {"vocab_size": 101, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": None}
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **TINY[family].config, **shared)
    ).eval()
