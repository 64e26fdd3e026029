"""Real architectures with random weights, and the steps that benchmarks/decode.py times on them."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    BertConfig,
    GptOssConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen3MoeConfig,
    StaticCache,
)

import lt_tuner
from benchmarks import gguf_files
from lt_tuner.checks.bench import random_prompt
from lt_tuner.nn.linear import QuantizedLinear
from lt_tuner.nn.survey import layers_of, routers_in

CACHED_TOKENS, NEW_TOKENS, CACHE_LENGTH = 128, 256, 512
GGUF, DESC_ACT = "Q4_K_M", "desc_act"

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
    # A twelfth of its layers and vocabulary, since the whole would not fit beside its copy in fp32.
    "Qwen3-30B-A3B/12": Qwen3MoeConfig(
        num_hidden_layers=4, vocab_size=12661, head_dim=128, norm_topk_prob=True
    ),
    "Qwen3-30B-A3B": Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, norm_topk_prob=True),
    "gpt-oss-20b": GptOssConfig(num_hidden_layers=24, num_local_experts=32),
}

Step = Callable[[], torch.Tensor]


class Case(NamedTuple):
    model: str
    batch: int
    tokens: int  # that each sequence adds. One is a decode step
    weights: str = ""  # a format of `quantize`, GGUF or DESC_ACT; or empty for bf16

    @property
    def dense(self) -> "Case":
        return self._replace(weights="")

    @property
    def is_mixture(self) -> bool:
        return hasattr(CONFIGS[self.model], "num_experts_per_tok")

    def __str__(self) -> str:
        return f"{self.model}:{self.batch}x{self.tokens}{':' * bool(self.weights)}{self.weights}"


CASES = [
    *(
        Case(name, *size)
        for name in ("Llama-3.2-1B", "Llama-3-8B")
        for size in ((1, 1), (8, 1), (32, 1), (1, 2048))
    ),
    Case("BERT-base", 32, 128),
    *(Case("Llama-3-8B", 1, tokens, GGUF) for tokens in (1, 2048)),
    Case("Llama-3-8B", 1, 2048, "int4"),
    *(Case("Llama-3-8B", batch, 1, weights) for batch in (1, 32) for weights in ("q4k", "nvfp4", "fp8")),
    Case("Qwen3-30B-A3B/12", 1, 1),
]


def build(name: str, weights: str, share: float) -> PreTrainedModel:
    """With that share of its layers and its vocabulary."""
    config = copy.deepcopy(CONFIGS[name])
    config.num_hidden_layers = max(1, round(config.num_hidden_layers * share))
    config.vocab_size = round(config.vocab_size * share)
    if weights == GGUF:
        with tempfile.TemporaryDirectory() as directory:
            return lt_tuner.load(write_q4_k_m(config, Path(directory)))
    kind = AutoModel if isinstance(config, BertConfig) else AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = kind.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    # Rounding can swap a token's last expert for the next. Sharper routers give those two little weight.
    for router in routers_in(layers_of(model)).values():
        router.get_parameter("weight").mul_(4)
    if weights == DESC_ACT:
        return _with_scattered_groups(lt_tuner.quantize(model, "int4"))
    layers = "*.experts" if isinstance(config, GptOssConfig) else None  # as in its checkpoint
    return lt_tuner.quantize(model, weights, layers=layers) if weights else model


def _with_scattered_groups(model: PreTrainedModel) -> PreTrainedModel:
    """Gives each int4 layer a `g_idx` of its own, as GPTQ's `desc_act` may."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            g_idx = torch.randperm(layer.in_features, device=model.device) // 128
            model.set_submodule(
                name, layer.from_state_dict("int4", layer.state_dict() | {"weight_g_idx": g_idx})
            )
    return model


def write_q4_k_m(config: PreTrainedConfig, directory: Path) -> Path:
    gguf_files.write(file := directory / "model.gguf", config, gguf_files.random_tensors(config))
    return file


def step_of(model: PreTrainedModel, case: Case) -> Step:
    """It leaves its cache at the length that it found, so that it can be replayed."""
    ids = random_prompt(model, case.batch, case.tokens)
    if not model.can_generate():
        return lambda: model(ids).last_hidden_state
    cache = StaticCache(model.config, max_cache_len=max(CACHE_LENGTH, case.tokens))
    if case.weights:
        _fill_at_random(cache, model, case.batch)
    else:
        model(random_prompt(model, case.batch, CACHED_TOKENS), past_key_values=cache)
    if case.tokens > 1:
        cache.reset()

    def step() -> torch.Tensor:
        logits = model(ids, past_key_values=cache, logits_to_keep=1).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(case.tokens)
        return logits

    return step


def _fill_at_random(cache: StaticCache, model: PreTrainedModel, batch: int) -> None:
    """A prompt would round x to FP8, and that error would hide any of the step's own."""
    shape = (2, batch, model.config.num_key_value_heads, CACHED_TOKENS, model.config.head_dim)
    generator = torch.Generator(model.device).manual_seed(0)
    for index in range(len(cache.layers)):
        values = torch.randn(shape, generator=generator, device=model.device).bfloat16()
        cache.update(*values.to(model.dtype), index)


def decoded(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A copy in that type, whose quantised layers multiply their decoded weights in torch."""
    model = copy.deepcopy(model)
    if dtype != model.dtype:  # `to` would round RoPE's frequencies too
        model.to(dtype)
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            layer.forward = partial(torch.nn.Linear.forward, layer)
    return model
