"""Writes GGUF files of Llama and GPT-2 models, as llama.cpp's converter lays them out."""

from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

Kind = gguf.GGMLQuantizationType
Tensor = tuple[str, NDArray[numpy.generic], Kind | None]  # the kind is that of raw blocks

# Where a block has its fp16 factors, and values that give random codes a spread of about 0.02.
_FACTORS = {
    Kind.Q4_K: (0, (8e-5, 6e-4)),
    Kind.Q5_K: (0, (4e-5, 6.2e-4)),
    Kind.Q6_K: (208, (1.5e-5,)),
    Kind.Q5_0: (0, (2e-3,)),
    Kind.Q8_0: (0, (3e-4,)),
}
_MERGES_A_TOKEN = 2.2  # as in Llama 3


def write(
    path: Path,
    config: PreTrainedConfig,
    tensors: Iterator[Tensor],
    **options: object,
) -> None:
    """With a made-up tokeniser of the right size."""
    writer = gguf.GGUFWriter(path, config.model_type, **options)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"t{index}" for index in range(config.vocab_size)])
    writer.add_token_types([gguf.TokenType.NORMAL] * config.vocab_size)
    writer.add_token_merges([f"t {index}" for index in range(int(_MERGES_A_TOKEN * config.vocab_size))])
    for name, values, kind in tensors:
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def named_parameters(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """With matrices as (N, K), and with Llama's rotated pairs side by side."""
    config = model.config
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, values in model.named_parameters():
        name = names.get_name(key, (".weight", ".bias")) or names.get_name(
            key.partition(".")[2], (".weight", ".bias")
        )
        if config.model_type == "gpt2" and name.startswith("blk.") and values.dim() == 2:
            values = values.T
        if config.model_type == "llama" and (".attn_q." in name or ".attn_k." in name):
            values = values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield name, values.detach()


def q4_k_m(name: str, layers: int) -> Kind:
    """llama.cpp's mix, where K is a multiple of 256 and the head is not tied."""
    if name == "output.weight":
        return Kind.Q6_K
    if ".attn_v." not in name and ".ffn_down." not in name:
        return Kind.Q4_K
    layer, eighth = int(name.split(".")[1]), layers // 8
    return Kind.Q6_K if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else Kind.Q4_K


def random_tensors(
    config: PreTrainedConfig, kind_of: Callable[[str, int], Kind] = q4_k_m
) -> Iterator[Tensor]:
    """Random blocks for the matrices, norms near one and biases near zero."""
    generator = numpy.random.default_rng(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    for name, values in named_parameters(model):
        if values.dim() == 1:
            yield (
                name,
                generator.normal(name.endswith("weight"), 0.1, len(values)).astype(numpy.float32),
                None,
            )
            continue
        kind = kind_of(name, config.num_hidden_layers)
        (weights, size), (at, factors) = gguf.GGML_QUANT_SIZES[kind], _FACTORS[kind]
        blocks = generator.integers(0, 256, (values.numel() // weights, size), numpy.uint8)
        blocks[:, at : at + 2 * len(factors)] = numpy.array(factors, numpy.float16).view(numpy.uint8)
        yield name, blocks.reshape(len(values), -1), kind
