"""A folder of safetensors with FP8 or NVFP4 weights, or one that lt-tuner saved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lt_tuner.checkpoints import configs
from lt_tuner.checkpoints.base import Contents, ReadLayer, is_plain_linear
from lt_tuner.checkpoints.fp8_experts import Place, experts_reader
from lt_tuner.checkpoints.json_files import field, read_json
from lt_tuner.checkpoints.names import Names
from lt_tuner.checkpoints.safetensors_files import Unread, tensors_in
from lt_tuner.checkpoints.schemes import OURS, schemes_in
from lt_tuner.checkpoints.source import Source
from lt_tuner.checkpoints.stored_layers import format_of, is_quantised, read_layer
from lt_tuner.errors import InputError, UnsupportedError, quoted
from lt_tuner.nn.experts import is_experts, other_formula
from lt_tuner.nn.fp8_experts import FP8Experts
from lt_tuner.nn.linear import FP8Linear, KQuantLinear
from lt_tuner.nn.packed import PackedModule
from lt_tuner.nn.survey import listed, matrix_of

MODELOPT_SETTINGS = "hf_quant_config.json"

_METHODS = ("fp8", "compressed-tensors", "modelopt", OURS)


def quantization_of(source: Source) -> tuple[Mapping[str, Any], str] | None:
    """Its settings and the name of their file, if it is quantised."""
    if not (file := source.find("config.json")):
        return None
    config = read_json(file)
    for each in (config, field(config, "text_config", dict, str(file)) or {}):
        if settings := field(each, "quantization_config", dict, str(file)):
            return settings, f"the quantization_config of {file}"
    return (read_json(file), str(file)) if (file := source.find(MODELOPT_SETTINGS)) else None


class SafetensorsCheckpoint:
    def __init__(self, source: Source, settings: Mapping[str, Any], settings_title: str) -> None:
        self._title, self._schemes = source.name, schemes_in(settings, settings_title)
        self._method = settings.get("quant_method") or "modelopt"
        self._check(settings, settings_title)
        file, generation = source.fetch("config.json"), source.find("generation_config.json")
        self.config = configs.model_config(read_json(file), str(file))
        self.generation_config = generation and configs.generation_config(generation)
        self._tensors = tensors_in(source)
        self.files = list(dict.fromkeys(each.file for each in self._tensors.values()))
        if field(settings, "scale_fmt", str, settings_title) == "ue8m0":
            for key, each in self._tensors.items():
                each.is_e8m0 = each.dtype == "U8" and key.endswith(("weight_scale_inv", "weight_scale"))

    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        names, by_owner = Names(model), defaultdict[str, dict[str, Unread]](dict)
        for key in filter(names.is_needed, self._tensors):
            owner, _, member = key.rpartition(".")
            by_owner[owner][member] = self._tensors[key]
        tensors, layers = dict[str, Unread](), dict[str, ReadLayer]()
        of_experts = defaultdict[str, dict[Place, list[Unread]]](dict)
        for owner, members in by_owner.items():
            keys = [each.key for each in members.values()]
            if not any(map(is_quantised, members.values())):
                tensors |= dict(zip(keys, members.values(), strict=True))
            elif found := names.place_among_experts(owner):
                of_experts[found[0]][found[1]] = self._expert_matrix(owner, members)
            elif not any(map(names.has_place, keys)):
                raise InputError(f"{type(model).__name__} has no place for {listed(keys)} of {self._title}")
            elif (path := names.module_for(owner)) in layers:
                raise InputError(f"{self._title} has the tensors of {path!r} twice, once as {owner!r}")
            else:
                read = self._reader(owner, members, model.get_submodule(path) if path else None)
                layers[path] = partial(self._with_scheme, read, (path, owner))
                tensors |= {each.key: each for name, each in members.items() if name == "bias"}
        for path, matrices in of_experts.items():
            title, owner = f"{path} of {self._title}", min(matrices.items())[1][0].key.rpartition(".")[0]
            read = experts_reader(title, _usual_experts(title, model.get_submodule(path)), matrices)
            layers[path] = partial(self._with_scheme, read, (f"{path}.0.gate_proj", owner))
        self._check_plain(tensors, names)
        return Contents(tensors, layers)

    def _check(self, settings: Mapping[str, Any], title: str) -> None:
        if self._method not in _METHODS and not self._method.startswith("modelopt"):
            raise UnsupportedError(
                f"{self._title} is quantised with {quoted(self._method)}, "
                f"and not with {' or '.join(_METHODS)}"
            )
        if field(settings, "transform_config", dict, title):
            raise UnsupportedError(
                f"{self._title} has a transform_config, whose rotations lt-tuner does not compute"
            )
        sparsity = field(field(settings, "sparsity_config", dict, title) or {}, "format", str, title)
        others = [each.name for each in self._schemes.named if not each.is_supported]
        if others := others or [quoted(sparsity)] * (sparsity not in (None, "dense")):
            raise UnsupportedError(
                f"{self._title} has weights in {others[0]}, a format that lt-tuner lacks. It computes NVFP4, "
                "and e4m3 with a scale for the matrix, for each row or for each block of 128x128"
            )

    def _check_plain(self, tensors: Mapping[str, Unread], names: Names) -> None:
        """Before transformers allocates a tensor of the config's shape in place of one that does not fit."""
        seen, misfits = dict[str, str](), list[str]()
        for key, tensor in tensors.items():
            name, converter = names.renamed(key)
            if converter or name not in names.tensors:
                continue
            if seen.setdefault(name, key) != key:
                raise InputError(f"{self._title} has {name!r} twice, as {seen[name]!r} and as {key!r}")
            if names.tensors[name].is_floating_point() and not tensor.dtype.startswith(("F", "BF")):
                raise InputError(f"{key!r} of {self._title} is of type {tensor.dtype}, and has no scale")
            misfits += [key] * (list(names.tensors[name].shape) != tensor.shape)
        if misfits:
            raise InputError(f"in {self._title}, the config gives another shape to {listed(misfits)}")

    def _with_scheme(self, read: ReadLayer, names: Sequence[str], device: torch.device) -> PackedModule:
        """The settings may know a layer by the model's name for it, or by the file's."""
        if isinstance(layer := read(device), FP8Linear | FP8Experts):
            schemes = filter(None, (self._schemes.of(name, False) for name in names))
            layer.quantize_x = {each.quantize_x for each in schemes} == {True}
        return layer

    def _reader(self, owner: str, members: dict[str, Unread], module: Any) -> ReadLayer:
        is_ours = self._method == OURS
        if is_ours and is_experts(module):
            _usual_experts(f"{owner} of {self._title}", module)
            stacks = self._picked(owner, members, FP8Experts.stored, FP8Experts.misfit)
            return partial(read_layer, FP8Experts, stacks)
        if is_plain_linear(module) or (is_ours and type(module) is nn.Embedding):
            kind, wanted = format_of(members, matrix_of(module).shape[1], self._method, self._title)
            if is_plain_linear(module) or issubclass(kind, KQuantLinear):
                return partial(read_layer, kind, self._picked(owner, members, wanted, "bias"))
        raise UnsupportedError(
            f"{owner!r} of {self._title} is quantised, but is no plain linear layer of the model. "
            "Quantised embeddings cannot be loaded, and nor can experts that are stored in one tensor"
        )

    def _expert_matrix(self, owner: str, members: dict[str, Unread]) -> list[Unread]:
        kind, wanted = format_of(members, 0, self._method, self._title)
        if kind is not FP8Linear:
            raise UnsupportedError(
                f"{self._title} has 4-bit experts, such as {owner!r}; only FP8 ones can be loaded"
            )
        return self._picked(owner, members, wanted)

    def _picked(
        self, owner: str, members: dict[str, Unread], wanted: Sequence[str], *others: str
    ) -> list[Unread]:
        if absent := [f"{owner}.{name}" for name in wanted if name not in members]:
            raise InputError(f"{self._title} lacks {' and '.join(absent)}; that layer has {sorted(members)}")
        if unknown := [name for name in members if name not in (*wanted, *others)]:
            raise UnsupportedError(f"{self._title} has {f'{owner}.{unknown[0]}'!r}, whose meaning is unknown")
        return [members[name] for name in wanted]


def _usual_experts(title: str, module: Any) -> Any:
    if reason := other_formula(module) if is_experts(module) else "it is no layer of experts that we know":
        raise UnsupportedError(f"{title} is quantised, and cannot be loaded, since {reason}")
    return module
