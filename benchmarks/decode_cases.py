"""Real architectures with random bf16 weights, and the steps that benchmarks/decode.py times on them."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    BertConfig,
    LlamaConfig,
    PreTrainedModel,
    StaticCache,
)

CACHED_TOKENS, NEW_TOKENS, CACHE_LENGTH = 128, 256, 512

_LLAMA = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
CONFIGS = {
    "Llama-3.2-1B": LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True, **_LLAMA
    ),
    "Llama-3-8B": LlamaConfig(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, **_LLAMA),
    "BERT-base": BertConfig(),
}

Step = Callable[[], torch.Tensor]


class Case(NamedTuple):
    model: str
    batch: int
    tokens: int  # that each sequence adds. One is a decode step

    def __str__(self) -> str:
        return f"{self.model}:{self.batch}x{self.tokens}"


CASES = [
    *(
        Case(name, *size)
        for name in ("Llama-3.2-1B", "Llama-3-8B")
        for size in ((1, 1), (8, 1), (32, 1), (1, 2048))
    ),
    Case("BERT-base", 32, 128),
]


def build(name: str, share: float) -> PreTrainedModel:
    """With that share of its layers and its vocabulary."""
    config = copy.deepcopy(CONFIGS[name])
    config.num_hidden_layers = max(1, round(config.num_hidden_layers * share))
    config.vocab_size = round(config.vocab_size * share)
    kind = AutoModel if isinstance(config, BertConfig) else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"):
        return kind.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def random_ids(model: PreTrainedModel, batch: int, tokens: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(tokens)
    return torch.randint(model.config.vocab_size, (batch, tokens), generator=generator).to(model.device)


def step_of(model: PreTrainedModel, case: Case) -> Step:
    """It leaves its cache at the length that it found, so that it can be replayed."""
    ids = random_ids(model, case.batch, case.tokens)
    if not model.can_generate():
        return lambda: model(ids).last_hidden_state
    cache = StaticCache(model.config, max_cache_len=max(CACHE_LENGTH, case.tokens))
    model(random_ids(model, case.batch, CACHED_TOKENS), past_key_values=cache)
    if case.tokens > 1:
        cache.reset()

    def step() -> torch.Tensor:
        logits = model(ids, past_key_values=cache, logits_to_keep=1).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(case.tokens)
        return logits

    return step


def weight_bytes(model: PreTrainedModel) -> int:
    """Those that every step reads."""
    return sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
