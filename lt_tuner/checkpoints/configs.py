"""Reads config.json and generation_config.json, and finds the class of a config's model."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any

import torch
import transformers

from lt_tuner.checkpoints.json_files import field, read_json
from lt_tuner.checkpoints.no_fetching import check_self_contained, offline, would_fetch
from lt_tuner.errors import InputError, LtTunerError, UnsupportedError, printable, quoted

# transformers makes an object for each of these before any tensor's shape can be compared.
_LIMITS = {
    r"(\w*_)?(layers?|blocks|depths?)": 1024,
    r"(num|n|moe_num)_(\w+_)?experts": 2**14,
    "num_labels": 2**20,
}
# transformers checks neither their range nor, among RoPE's parameters, their type.
_MAGNITUDES = re.compile(
    r"rope_theta|((attention|long|short|low_freq|high_freq|partial_rotary)_)?factor|beta_(fast|slow)"
    r"|mscale(_all_dim)?|original_max_position_embeddings|\w*norm_eps(ilon)?"
)
_CONFIG_TYPES = {"model_type": str, "architectures": list[str], "auto_map": dict}
_GENERATION_TYPES = {
    r"(bos|eos|pad|decoder_start|forced_bos|forced_eos)_token_id": int | list[int],
    r"(max|min)_(length|new_tokens)|top_k|num_(beams|return_sequences)|\w*ngram_size": int,
    r"temperature|(top|min|typical)_p|\w+_cutoff|(\w*repetition|length|diversity)_penalty|max_time": float,
    r"do_sample|use_cache|output_(attentions|hidden_states|scores|logits)|return_dict_in_generate": bool,
    r"(begin_)?suppress_tokens": list[int],
    "bad_words_ids": list[list[int]],
    "stop_strings": str | list[str],
    "cache_implementation": str,
}


def model_config(values: dict[str, Any], title: str) -> Any:
    """Returns transformers' config, without `quantization_config` or anything that would be fetched."""
    config_class(values, title)
    with blaming(f"transformers cannot read {title}"), tempfile.TemporaryDirectory() as folder:
        check_self_contained(values := checked(values, title), title)
        # Through a file, since only from_pretrained knows how older configs were written.
        (file := Path(folder, "config.json")).write_text(json.dumps(values))
        with offline(title):
            return transformers.AutoConfig.from_pretrained(file, trust_remote_code=False)


def config_class(values: dict[str, Any], title: str) -> Any:
    for key, kind in _CONFIG_TYPES.items():
        field(values, key, kind, title)
    for key in ("dtype", "torch_dtype"):
        name = field(values, key, str | dict, title)
        if isinstance(name, str) and not isinstance(vars(torch).get(name), torch.dtype):
            raise InputError(f"{key!r} in {title} is {quoted(name)}, which is no type of torch's")
    if not (model_type := values.get("model_type")):
        raise InputError(f"{title} has no model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        cause = "needs remote code, which is never run" if values.get("auto_map") else "transformers lacks"
        raise UnsupportedError(f"{title} has the model type {quoted(model_type)}, which {cause}")
    return transformers.CONFIG_MAPPING[model_type]


def named_class(names: Iterable[object]) -> Any:
    """Returns the first of a config's architectures that transformers has, or None."""
    for name in names:
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    return None


def model_class(config: Any, title: str, last_resort: Any) -> Any:
    """Returns the class that the config names, or its type's language model, or that in `last_resort`."""
    if kind := named_class(names := config.architectures or ()):
        return kind
    if names and getattr(config, "auto_map", None):
        raise UnsupportedError(f"{quoted(names[0])} of {title} needs remote code, which is never run")
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, last_resort):
        if type(config) in mapping:
            classes = mapping[type(config)]
            return classes[0] if isinstance(classes, tuple | list) else classes
    raise UnsupportedError(f"transformers has no model for {names or config.model_type}")


def generation_config(file: Path) -> Any:
    values = read_json(file)
    for key in values:
        for pattern, kind in _GENERATION_TYPES.items():
            if re.fullmatch(pattern, key):
                field(values, key, kind, str(file))
    with blaming(f"transformers cannot read {file}"):
        return transformers.GenerationConfig.from_dict(values)


@contextmanager
def blaming(summary: str) -> Iterator[None]:
    """Turns transformers' complaints, which are of any class, into an `InputError`."""
    try:
        yield
    except (LtTunerError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        cause = printable(" ".join(f"{type(error).__name__}: {error}".split()))[:400]
        kind = UnsupportedError if isinstance(error, ImportError) else InputError
        raise kind(f"{summary}: {cause}") from None


def checked(values: dict[str, Any], title: str) -> dict[str, Any]:
    """Checks a config's numbers, and drops its `quantization_config` and what would be fetched."""
    for key, value in values.items():
        items = value if isinstance(value, list) else [value]
        numbers = [each for each in items if type(each) in (int, float)]
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, key) and not all(each <= limit for each in numbers):
                raise InputError(f"{title} has {key} {quoted(value)}, more than the limit of {limit:,}")
        if _MAGNITUDES.fullmatch(key):
            field(values, key, float | list[float], title)
            if not all(0 <= each < inf for each in numbers):
                raise InputError(f"{key!r} in {title} must be finite and not negative, not {quoted(value)}")
    return {
        key: checked(value, title) if isinstance(value, dict) else value
        for key, value in values.items()
        if key != "quantization_config" and not would_fetch(key, value)
    }
