"""Makes a transformers config from a GGUF file's metadata. A key that is not understood is refused."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from lt_tuner.checkpoints.gguf.architectures import ARCHITECTURES, MIXTRAL, Architecture, Settings
from lt_tuner.checkpoints.gguf.file import Entry
from lt_tuner.checkpoints.gguf.generation import special_tokens
from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.checkpoints.gguf.rope import rope_parameters
from lt_tuner.errors import InputError, UnsupportedError

_MOST_LAYERS = 1024

# Converters write these, and with these values they change nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "nextn_predict_layers": 0,
    "tensor_data_layout": "Meta AI original pth",
}
_NO_EXPERTS = {"expert_count": 0, "expert_used_count": 0}
# No value of these changes the logits. Only one of the epsilons belongs to an architecture's norms.
_UNUSED = (
    "vocab_size",
    "pooling_type",
    "rope.scaling.finetuned",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
)


def architecture_of(fields: Mapping[str, Any], title: str) -> Architecture:
    general = Metadata(fields, title, "general.")
    if general.text("type", "model") != "model":
        raise general.unsupported("type", "lt-tuner loads only a whole model")
    if (name := general.text("architecture")) not in ARCHITECTURES:
        raise general.unsupported("architecture", f"lt-tuner loads only {', '.join(ARCHITECTURES)}")
    return MIXTRAL if name == "llama" and fields.get("llama.expert_count") else ARCHITECTURES[name]


def config_of(
    architecture: Architecture, fields: Mapping[str, Any], tensors: Mapping[str, Entry], title: str
) -> Any:
    keys = Metadata(fields, title, f"{fields['general.architecture']}.")
    settings = _sizes(architecture, keys, tensors)
    settings |= special_tokens(fields, title, settings["vocab_size"])
    settings["tie_word_embeddings"] = "output.weight" not in tensors
    for flag, modules in architecture.optional_biases.items():
        layers = range(settings["num_hidden_layers"])
        settings[flag] = any(all(f"blk.{at}.{each}.bias" in tensors for at in layers) for each in modules)
    if architecture.has_rope:
        settings["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon", most=1)
        settings["rope_parameters"] = _rope(architecture, keys, tensors, settings)
    else:
        settings["layer_norm_epsilon"] = keys.number("attention.layer_norm_epsilon", most=1)
    settings = architecture.settings(keys, settings)
    for key, value in (_NEUTRAL if architecture.has_experts else _NO_EXPERTS | _NEUTRAL).items():
        keys.require(key, value)
    keys.ignore(*_UNUSED)
    keys.refuse_unread()
    try:
        return AutoConfig.for_model(**{"model_type": architecture.model_type, **settings})
    except Exception as error:  # the configs' validators have classes of their own
        cause = " ".join(str(error).split())[:300]
        raise UnsupportedError(f"transformers has no model of the sizes in {title}: {cause}") from None


def _sizes(architecture: Architecture, keys: Metadata, tensors: Mapping[str, Entry]) -> Settings:
    """Reads the model's sizes and checks each against a tensor, so that damage is named before it is used."""

    def shape(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise InputError(f"{keys.title} lacks {name!r}")
        if len(tensors[name].shape) != 2:
            raise InputError(f"{name!r} of {keys.title} is {tensors[name].shape}, which is no matrix")
        return tensors[name].shape

    def check(key: str, columns: int, name: str) -> None:
        if shape(name)[1] != columns:
            raise keys.damaged(key, f"{name!r} is {shape(name)}")

    layers = keys.integer("block_count")
    if layers > (found := len({name.split(".")[1] for name in tensors if name.startswith("blk.")})):
        raise keys.damaged("block_count", f"the file has tensors for {found} layers")
    if layers > _MOST_LAYERS:
        raise keys.unsupported("block_count", f"the limit is {_MOST_LAYERS:,}")
    check("embedding_length", hidden := keys.integer("embedding_length"), "token_embd.weight")
    inner = keys.integer_of_every_layer("feed_forward_length", layers)
    if not architecture.has_experts:  # whose sizes are checked with all other shapes
        check("feed_forward_length", inner, "blk.0.ffn_down.weight")
    heads, output = keys.integer_of_every_layer("attention.head_count", layers), "blk.0.attn_output.weight"
    check("attention.head_count", shape(output)[1] // heads * heads, output)
    if architecture.has_latent_heads:
        head = keys.integer("rope.dimension_count")
    else:
        head = keys.integer("attention.key_length", shape(output)[1] // heads)
        check("attention.key_length", heads * head, output)
        keys.require("attention.value_length", head)
    if heads % (shared_heads := keys.integer_of_every_layer("attention.head_count_kv", layers, heads)):
        raise keys.damaged("attention.head_count_kv", f"it must divide the {heads} heads")
    return {
        "vocab_size": shape("token_embd.weight")[0],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "head_dim": head,
        "max_position_embeddings": keys.integer("context_length"),
    }


def _rope(
    architecture: Architecture, keys: Metadata, tensors: Mapping[str, Entry], sizes: Settings
) -> Settings:
    head, context = sizes["head_dim"], sizes["max_position_embeddings"]
    rotated = keys.integer("rope.dimension_count", head)
    if rotated > head or rotated % 2:
        raise keys.damaged("rope.dimension_count", f"it must be even, and within a head's {head}")
    if not architecture.has_partial_rope:
        keys.require("rope.dimension_count", head)
    own = {name: tensors[name] for name in architecture.rope_tensors if name in tensors}
    parameters = rope_parameters(keys, own, rotated, context, architecture.only_longrope)
    if rotated < head:
        part = rotated / head  # which transformers multiplies back, and rounds down
        parameters["partial_rotary_factor"] = part if int(head * part) == rotated else math.nextafter(part, 1)
    return parameters
