"""Writes GGUF files of transformers' models, as llama.cpp's converter lays them out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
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
    Kind.Q4_0: (0, (4e-3,)),
    Kind.Q4_1: (0, (4e-3, -0.03)),
    Kind.Q5_1: (0, (2e-3, -0.031)),
    Kind.IQ4_NL: (0, (3e-4,)),
    Kind.IQ4_XS: (0, (1.5e-5,)),
    Kind.Q3_K: (108, (5e-4,)),
    Kind.Q2_K: (80, (1.5e-3, 2.2e-3)),
    Kind.MXFP4: (0, ()),
    Kind.IQ3_S: (0, (1.5e-4,)),
}
_MERGES_A_TOKEN = 2.2  # as in Llama 3
# A config's name for each of the architecture's keys.
_KEYS = {
    ".context_length": "max_position_embeddings",
    ".block_count": "num_hidden_layers",
    ".embedding_length": "hidden_size",
    ".feed_forward_length": "intermediate_size",
    ".vocab_size": "vocab_size",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.value_length": "head_dim",
    ".attention.layer_norm_epsilon": "layer_norm_epsilon",
    ".attention.layer_norm_rms_epsilon": "rms_norm_eps",
    ".attention.sliding_window": "sliding_window",
    ".attention.scale": "attention_multiplier",
    ".attn_logit_softcapping": "attn_logit_softcapping",
    ".final_logit_softcapping": "final_logit_softcapping",
    ".embedding_scale": "embedding_multiplier",
    ".residual_scale": "residual_multiplier",
    ".logit_scale": "logits_scaling",
    ".expert_used_count": "num_experts_per_tok",
    ".expert_feed_forward_length": "moe_intermediate_size",
    ".expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_DEEPSEEK_KEYS = {
    ".leading_dense_block_count": "first_k_dense_replace",
    ".attention.kv_lora_rank": "kv_lora_rank",
    ".attention.key_length_mla": "qk_head_dim",
    ".attention.value_length_mla": "v_head_dim",
    ".attention.value_length": "kv_lora_rank",
    ".expert_shared_count": "n_shared_experts",
    ".expert_group_count": "n_group",
    ".expert_group_used_count": "topk_group",
    ".expert_weights_scale": "routed_scaling_factor",
    ".expert_weights_norm": "norm_topk_prob",
}
_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2"),
}
# Where the converter renames a tensor before gguf's table does.
_RENAMED = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias", "self_attn.sinks": "attn_sinks.weight"}
_SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def write(
    path: Path,
    config: PreTrainedConfig,
    tensors: Iterable[Tensor],
    keys: Mapping[str, object] | None = None,
    **options: object,
) -> None:
    """With a made-up tokeniser of the right size.

    `keys` replace the config's metadata, and None drops one. A leading dot stands for the architecture.
    """
    architecture, tokens = _architecture(config), config.vocab_size
    writer = gguf.GGUFWriter(path, architecture, **options)
    tokenizer = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [f"t{index}" for index in range(tokens)],
        "tokenizer.ggml.token_type": [int(gguf.TokenType.NORMAL)] * tokens,
        "tokenizer.ggml.merges": [f"t {index}" for index in range(int(_MERGES_A_TOKEN * tokens))],
    }
    for key, value in {**_metadata(config), **tokenizer, **(keys or {})}.items():
        if value is not None:
            is_unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(architecture * key.startswith(".") + key, value, kind)
    for name, values, kind in tensors:
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _architecture(config: PreTrainedConfig) -> str:
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def _metadata(config: PreTrainedConfig) -> dict[str, object]:
    keys = {key: getattr(config, name, None) for key, name in _KEYS.items()}
    if config.model_type == "gpt2":
        return keys | {".feed_forward_length": config.n_inner or 4 * config.hidden_size}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys |= {
        ".rope.freq_base": float(rope["rope_theta"]),
        ".rope.freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        ".rope.dimension_count": int(_head_size(config) * rope.get("partial_rotary_factor", 1)),
    }
    if hasattr(config, "num_experts_per_tok"):
        keys[".expert_count"] = getattr(config, "num_local_experts", None) or config.num_experts
    if config.model_type == "gpt_oss":
        keys[".expert_feed_forward_length"] = config.intermediate_size
    if config.model_type in ("qwen2_moe", "qwen3_moe"):
        del keys[".attention.sliding_window"]
    if hasattr(config, "kv_lora_rank"):
        keys |= {key: getattr(config, name, None) for key, name in _DEEPSEEK_KEYS.items()} | {
            ".attention.head_count_kv": 1,
            ".attention.q_lora_rank": config.q_lora_rank or 0,
            ".attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            ".attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            ".expert_gating_func": 1 + (config.model_type == "deepseek_v3"),
            ".rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim", 0) / 10 or None,
        }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {".rope.scaling.type": rope["rope_type"]}
        keys |= {f".rope.scaling.{key}": rope.get(name) for key, name in _SCALING_KEYS.items()}
    return keys


def _head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def named_parameters(model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """With matrices as (N, K), Llama's rotated pairs side by side, and one added to Gemma's norms."""
    config, architecture = model.config, _architecture(model.config)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    buffers = [each for each in model.named_buffers() if each[0].endswith(tuple(_RENAMED))]
    for key, values in (*model.named_parameters(), *buffers):
        if key.startswith("model.layers.") and (
            parts := _parts(config, key.split(".", 3)[3], values.detach())
        ):
            yield from ((f"blk.{key.split('.')[2]}.{name}", each) for name, each in parts.items())
            continue
        name = names.get_name(key, (".weight", ".bias")) or names.get_name(
            key.partition(".")[2], (".weight", ".bias")
        )
        if architecture == "gpt2" and name.startswith("blk.") and values.dim() == 2:
            values = values.T
        if architecture in ("llama", "granite", "smollm3") and (".attn_q." in name or ".attn_k." in name):
            values = values.unflatten(0, (-1, 2, _head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        yield name, values.detach()


def _parts(config: PreTrainedConfig, key: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the file's tensors for one of a mixture's layer that the converter splits or reshapes."""
    is_gpt_oss, member = config.model_type == "gpt_oss", "bias" if key.endswith("bias") else "weight"
    if key.startswith("mlp.experts."):
        values = values.mT if is_gpt_oss and values.dim() == 3 else values
        if "down" in key:
            return {f"ffn_down_exps.{member}": values}
        gate, up = (values[:, ::2], values[:, 1::2]) if is_gpt_oss else values.chunk(2, 1)
        return {f"ffn_gate_exps.{member}": gate, f"ffn_up_exps.{member}": up}
    if "kv_b_proj" in key:
        heads = values.unflatten(0, (config.num_attention_heads, -1))
        return {
            "attn_k_b.weight": heads[:, : config.qk_nope_head_dim].mT,
            "attn_v_b.weight": heads[:, config.qk_nope_head_dim :],
        }
    if "shared_expert_gate" in key:
        return {"ffn_gate_inp_shexp.weight": values[0]}
    if is_gpt_oss and "post_attention" in key:
        return {"post_attention_norm.weight": values}
    return {_RENAMED[key]: values} if key in _RENAMED else {}


def float_tensors(model: PreTrainedModel) -> list[Tensor]:
    return [(name, values.contiguous().numpy(), None) for name, values in named_parameters(model)]


def q4_k_m(name: str, layers: int) -> Kind:
    """llama.cpp's mix, where K is a multiple of 256 and the head is not tied."""
    if name == "output.weight":
        return Kind.Q6_K
    if ".attn_v." not in name and ".ffn_down" not in name:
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
        if (
            values.dim() == 1 or name.endswith("bias") or "_gate_inp" in name
        ):  # which llama.cpp never quantises
            yield (
                name,
                generator.normal(name.endswith("norm.weight"), 0.1, values.shape).astype(numpy.float32),
                None,
            )
            continue
        kind = kind_of(name, config.num_hidden_layers)
        (weights, size), (at, factors) = gguf.GGML_QUANT_SIZES[kind], _FACTORS[kind]
        blocks = generator.integers(0, 256, (values.numel() // weights, size), numpy.uint8)
        blocks[:, at : at + 2 * len(factors)] = numpy.array(factors, numpy.float16).view(numpy.uint8)
        if kind == Kind.MXFP4:
            blocks[:, 0] = 119 + blocks[:, 0] % 3
        yield name, blocks.reshape(*values.shape[:-1], -1), kind
