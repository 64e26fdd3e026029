"""safetensors with FP8 or NVFP4 weights. Their own names, types and shapes tell the layers' formats."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from lt_tuner.errors import InputError, UnsupportedError, first_line
from lt_tuner.formats import q4k, q6k
from lt_tuner.integrations.checkpoints.base import Contents, ReadLayer, is_plain_linear
from lt_tuner.integrations.checkpoints.fp8_experts import Place, experts_reader, fp8_linear
from lt_tuner.integrations.checkpoints.safetensors_files import Unread, read, tensors_of
from lt_tuner.integrations.checkpoints.source import Source
from lt_tuner.integrations.layers.base import QuantizedLinear
from lt_tuner.integrations.layers.experts import is_experts, other_formula
from lt_tuner.integrations.layers.fp8_experts import FP8Experts
from lt_tuner.integrations.layers.linear import FP8Linear, NVFP4Linear, Q4KLinear, Q6KLinear
from lt_tuner.integrations.layers.packed import PackedModule
from lt_tuner.integrations.layers.survey import matrix_of
from lt_tuner.integrations.quantize import QUANT_METHOD

MODELOPT_SETTINGS = "hf_quant_config.json"

_METHODS = ("fp8", "compressed-tensors", "modelopt", QUANT_METHOD)
_FLOATS = ("F64", "F32", "F16", "BF16")
# For quantising activations and the key-value cache, which stay in 16 bits or are scaled as they come.
_UNUSED = (
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)
_DIVIDES = "weight_global_scale"
_K_QUANTS: dict[int, type[QuantizedLinear]] = {q4k.BLOCK_BYTES: Q4KLinear, q6k.BLOCK_BYTES: Q6KLinear}


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"{file} holds no JSON object")
    return content


def quantization_of(source: Source) -> Mapping[str, Any] | None:
    """Its settings, if it is quantised."""
    config = read_json(file) if (file := source.find("config.json")) else {}
    for each in (config, config.get("text_config")):
        if isinstance(each, dict) and isinstance(each.get("quantization_config"), dict):
            return {"quant_method": "modelopt", **each["quantization_config"]}
    return {"quant_method": "modelopt"} if config and source.find(MODELOPT_SETTINGS) else None


class SafetensorsCheckpoint:
    def __init__(self, source: Source, settings: Mapping[str, Any]) -> None:
        self._title, self._method = source.name, settings["quant_method"]
        self._check(settings)
        try:
            self.config = AutoConfig.from_pretrained(source.fetch("config.json"), trust_remote_code=False)
            generation = source.find("generation_config.json")
            self.generation_config = generation and GenerationConfig.from_dict(read_json(generation))
        except (OSError, TypeError, ValueError) as error:
            raise UnsupportedError(
                f"transformers finds no model in {source.name}: {first_line(error)}"
            ) from None
        for each in (self.config, self.config.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
        index = source.find("model.safetensors.index.json")
        names = read_json(index).get("weight_map", {}).values() if index else ["model.safetensors"]
        self.files = [source.fetch(name) for name in dict.fromkeys(names)]
        self._tensors = {each.key: each for file in self.files for each in tensors_of(file)}

    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        names, by_owner = _Names(model), defaultdict[str, dict[str, Unread]](dict)
        for key in filter(names.is_needed, self._tensors):
            owner, _, member = key.rpartition(".")
            by_owner[owner][member] = self._tensors[key]
        tensors, layers = dict[str, Unread](), dict[str, ReadLayer]()
        of_experts = defaultdict[str, dict[Place, list[Unread]]](dict)
        for owner, members in by_owner.items():
            if not any(map(_is_quantised, members.values())):
                tensors |= {each.key: each for each in members.values()}
            elif found := names.place_among_experts(owner):
                of_experts[found[0]][found[1]] = self._expert_matrix(owner, members)
            else:
                path = names.module_for(owner)
                layers[path] = self._reader(owner, members, model.get_submodule(path) if path else None)
                tensors |= {each.key: each for name, each in members.items() if name == "bias"}
        for path, matrices in of_experts.items():
            title = f"{path} of {self._title}"
            layers[path] = experts_reader(title, _usual_experts(title, model.get_submodule(path)), matrices)
        return Contents(tensors, layers)

    def _check(self, settings: Mapping[str, Any]) -> None:
        if self._method not in _METHODS:
            raise UnsupportedError(
                f"{self._title} is quantised with {self._method!r}, and not with {' or '.join(_METHODS)}"
            )
        if settings.get("transform_config"):
            raise UnsupportedError(
                f"{self._title} has a transform_config, whose rotations lt-tuner does not compute"
            )
        groups = (settings.get("config_groups") or {}).values()
        sizes = [
            (each.get("weights") or {}).get("block_structure") for each in groups if isinstance(each, dict)
        ]
        for size in (settings.get("weight_block_size"), *sizes):
            if size not in (None, [128, 128], "128x128"):
                raise UnsupportedError(f"{self._title} has scales for blocks of {size!r}, and not of 128x128")

    def _reader(self, owner: str, members: dict[str, Unread], module: Any) -> ReadLayer:
        is_ours = self._method == QUANT_METHOD
        if is_ours and is_experts(module):
            _usual_experts(f"{owner} of {self._title}", module)
            return partial(_read_layer, FP8Experts, self._picked(owner, members, FP8Experts.stored))
        if not (is_plain_linear(module) or (is_ours and type(module) is nn.Embedding)):
            raise UnsupportedError(
                f"{owner!r} of {self._title} is quantised, but is no plain linear layer of the model. "
                "Quantised embeddings cannot be loaded, and nor can experts that are stored in one tensor"
            )
        kind, wanted = _format_of(members, matrix_of(module).shape[1], self._method)
        return partial(_read_layer, kind, self._picked(owner, members, wanted, "bias"))

    def _expert_matrix(self, owner: str, members: dict[str, Unread]) -> list[Unread]:
        kind, wanted = _format_of(members, 0, self._method)
        if kind is not FP8Linear:
            raise UnsupportedError(
                f"{self._title} has 4-bit experts, such as {owner!r}; only FP8 ones can be loaded"
            )
        return list(self._picked(owner, members, wanted).values())

    def _picked(
        self, owner: str, members: dict[str, Unread], wanted: Sequence[str], *others: str
    ) -> dict[str, Unread]:
        if absent := [f"{owner}.{name}" for name in wanted if name not in members]:
            raise InputError(f"{self._title} lacks {' and '.join(absent)}; that layer has {sorted(members)}")
        if unknown := [name for name in members if name not in (*wanted, *others)]:
            raise UnsupportedError(f"{self._title} has {f'{owner}.{unknown[0]}'!r}, whose meaning is unknown")
        return {name: members[name] for name in wanted}


def _usual_experts(title: str, module: Any) -> Any:
    if reason := other_formula(module) if is_experts(module) else "it is no layer of experts that we know":
        raise UnsupportedError(f"{title} is quantised, and cannot be loaded, since {reason}")
    return module


class _Names:
    """What transformers would make of a checkpoint's names."""

    def __init__(self, model: Any) -> None:
        self._model, self._keys = model, model.state_dict()
        mapping = get_model_conversion_mapping(model)
        self._renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        self._converters = [each for each in mapping if isinstance(each, WeightConverter)]

    def is_needed(self, key: str) -> bool:
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        is_spare = key.rpartition(".")[2] in _UNUSED or any(re.search(each, key) for each in ignored)
        return not is_spare or self._renamed(key)[0] in self._keys

    def module_for(self, owner: str) -> str:
        """Empty if its weight has no place in the model, or is merged or split on the way."""
        for weight in (".weight", ".down_proj"):
            key, converter = self._renamed(owner + weight, convert=weight == ".weight")
            if key in self._keys and not converter:
                return key.removesuffix(weight)
        return ""

    def place_among_experts(self, owner: str) -> tuple[str, Place] | None:
        """If transformers would stack its weight with those of other experts, their layer and its place."""
        key, pattern = self._renamed(f"{owner}.weight")
        converter = next((each for each in self._converters if pattern in each.source_patterns), None)
        numbers, (path, _, stack) = re.findall(r"\.(\d+)(?=\.)", owner), key.rpartition(".")
        if not (pattern and converter and numbers and key in self._keys):
            return None
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        if steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(converter.source_patterns)]:
            return None
        return path, Place(stack, int(numbers[-1]), converter.source_patterns.index(pattern))

    def _renamed(self, key: str, convert: bool = True) -> tuple[str, str | None]:
        return rename_source_key(
            key, self._renamings, self._converters * convert, self._model.base_model_prefix, self._keys
        )


def _is_quantised(tensor: Unread) -> bool:
    """Or else a sign that its owner is."""
    member = tensor.key.rpartition(".")[2]
    is_weight = member == "weight" and tensor.dtype not in _FLOATS
    is_companion = member.startswith(("weight_packed", "weight_scale", _DIVIDES))
    return is_weight or is_companion or tensor.dtype.startswith("F8")


def _format_of(
    members: Mapping[str, Unread], k: int, method: str
) -> tuple[type[QuantizedLinear], tuple[str, ...]]:
    """The layer's class, and the checkpoint's names for its arguments."""
    if "weight_packed" in members or _DIVIDES in members:
        return NVFP4Linear, ("weight_packed", "weight_scale", _DIVIDES)
    if "weight_scale_2" in members:
        return NVFP4Linear, NVFP4Linear.stored
    if (weight := members.get("weight")) and weight.dtype == "U8":
        sizes = (size for size in _K_QUANTS if weight.shape[1:] == [k // q4k.BLOCK * size])
        kind = _K_QUANTS.get(next(sizes, 0), NVFP4Linear)
        return kind, kind.stored
    # "fp8" is transformers' method, and also vLLM's name for a single `weight_scale`.
    is_single = "weight_scale" in members and prod(members["weight_scale"].shape) == 1
    return FP8Linear, ("weight", "weight_scale_inv" if method == "fp8" and not is_single else "weight_scale")


def _read_layer(kind: Any, members: Mapping[str, Unread], device: torch.device) -> PackedModule:
    tensors = dict(zip(members, read(members.values(), device), strict=True))
    if _DIVIDES in tensors:
        tensors[_DIVIDES] = tensors[_DIVIDES].float().reciprocal()
    return (fp8_linear if kind is FP8Linear else kind)(*tensors.values())
