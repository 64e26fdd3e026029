"""A folder of safetensors: unquantised, in FP8, FP4 or packed integers, or as lt-tuner saved it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from lt_tuner.adapters.huggingface import QUANT_METHOD, conv1d, is_experts
from lt_tuner.checkpoints import configs
from lt_tuner.checkpoints.base import (
    Computed,
    Contents,
    Stored,
    StoredWeight,
    is_replaceable,
    warn_of_widening,
)
from lt_tuner.checkpoints.json_files import field, read_json
from lt_tuner.checkpoints.safetensors.conventions import (
    Members,
    format_of,
    is_quantized,
    picked,
    stored_weight,
)
from lt_tuner.checkpoints.safetensors.experts import Place, from_stacks, gathered, matrix_shape
from lt_tuner.checkpoints.safetensors.files import Unread, kept_open, tensors_in
from lt_tuner.checkpoints.safetensors.integer_schemes import METHODS
from lt_tuner.checkpoints.safetensors.integers import PACKINGS, PackedMatrix
from lt_tuner.checkpoints.safetensors.names import Names
from lt_tuner.checkpoints.safetensors.scheme import Schemes
from lt_tuner.checkpoints.safetensors.schemes import schemes_in
from lt_tuner.checkpoints.source import Source
from lt_tuner.errors import InputError, UnsupportedError, quoted
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.experts import other_formula
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.survey import layers_of, listed, matrix_of, routers_in

_MODELOPT_FILE = "hf_quant_config.json"
_METHODS = ("awq", "gptq", "auto-round", "fp8", "compressed-tensors", "modelopt", "mxfp4", QUANT_METHOD)
# Older versions of these tools write their settings only to a file, which names no method.
_OWN_FILES = {"gptq": "quantize_config.json", "awq": "quant_config.json"}


def quantization_of(source: Source) -> tuple[Mapping[str, Any], str] | None:
    """Returns a checkpoint's quantisation settings and their title in messages, if it has any."""
    if not (file := source.find("config.json")):
        return None
    config = read_json(file)
    for each in (config, field(config, "text_config", dict, str(file)) or {}):
        if settings := field(each, "quantization_config", dict, str(file)):
            return with_own_file(settings, source.find)[0], f"the quantization_config of {file}"
    settings, own = with_own_file(None, source.find)
    return (settings, str(own)) if own else None


def with_own_file(settings: Any, find: Callable[[str], Path | None]) -> tuple[Any, Path | None]:
    """Returns a config's quantisation settings with those in their tool's own file, and that file."""
    if settings:  # transformers copies only some of GPTQ's
        is_gptq = isinstance(settings, dict) and settings.get("quant_method") == "gptq"
        file = find(_OWN_FILES["gptq"]) if is_gptq else None
        return {**read_json(file), **settings} if file else settings, file
    for method, name in _OWN_FILES.items():
        if file := find(name):
            return {"quant_method": method, **read_json(file)}, file
    return (read_json(file), file) if (file := find(_MODELOPT_FILE)) else (None, None)


class SafetensorsCheckpoint:
    def __init__(self, source: Source, settings: Mapping[str, Any], settings_title: str) -> None:
        self._title, self._method = source.name, settings.get("quant_method") or "modelopt"
        self._schemes = (
            schemes_in(settings, settings_title) if settings_title else Schemes([], lambda *_: None)
        )
        self._check(settings, settings_title)
        file, generation = source.fetch("config.json"), source.find("generation_config.json")
        self.config = configs.model_config(read_json(file), str(file))
        self.generation_config = generation and configs.generation_config(generation)
        by_auto_gptq = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        stem = field(settings, "model_file_base_name", str, settings_title) or by_auto_gptq
        self._tensors = tensors_in(source, *[f"{stem}.safetensors"] * (self._method == "gptq"))
        self.files = list(dict.fromkeys(each.file for each in self._tensors.values()))
        if not settings_title and (
            keys := [key for key, each in self._tensors.items() if is_quantized(each)]
        ):
            raise InputError(
                f"{self._title} has quantised tensors, such as {quoted(keys[0])}, but no "
                f"quantization_config in its config.json and no {_MODELOPT_FILE} to say what they mean"
            )
        if field(settings, "scale_fmt", str, settings_title) == "ue8m0":
            for key, each in self._tensors.items():
                each.is_e8m0 = each.dtype == "U8" and key.endswith(("weight_scale_inv", "weight_scale"))

    @kept_open()
    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        names, by_owner = Names(model), defaultdict[str, dict[str, Unread]](dict)
        for key in filter(names.is_needed, self._tensors):
            owner, _, member = key.rpartition(".")
            by_owner[owner][member] = self._tensors[key]
        tensors, layers = dict[str, Unread](), dict[str, tuple[Stored, ...]]()
        widened, biases, routers = (
            dict[str, tuple[PackedMatrix, Any]](),
            dict[str, Any](),
            routers_in(layers_of(model)),
        )
        of_experts = defaultdict[str, dict[Place, StoredWeight]](dict)
        usual_experts = cache(
            lambda path: _usual_experts(f"{path} of {self._title}", model.get_submodule(path))
        )
        for owner, members in by_owner.items():
            keys = [each.key for each in members.values()]
            if not any(map(is_quantized, members.values())):
                tensors |= dict(zip(keys, members.values(), strict=True))
            elif found := names.place_among_experts(owner):
                path, place = found
                of_experts[path][place] = self._expert_matrix(
                    owner, members, matrix_shape(usual_experts(path), place)
                )
            elif not any(map(names.has_place, keys)):
                raise InputError(f"{type(model).__name__} has no place for {listed(keys)} of {self._title}")
            elif (path := names.module_for(owner)) in layers:
                raise InputError(f"{self._title} has the tensors of {path!r} twice, once as {owner!r}")
            elif is_experts(module := model.get_submodule(path) if path else None) and self._method in (
                QUANT_METHOD,
                "mxfp4",
            ):
                stacks, own_biases = from_stacks(owner, members, usual_experts(path), self._title)
                layers[path], biases = self._with_scheme(stacks, path, owner), biases | own_biases
            else:
                # A router's own code multiplies its weight, so that is widened.
                is_layer = is_replaceable(module) and (
                    self._method == QUANT_METHOD or not isinstance(module, torch.nn.Embedding)
                )
                matrix = (
                    self._packed_matrix(members, matrix_of(module).shape, path, owner)
                    if is_replaceable(module) or path in routers
                    else None
                )
                if matrix and (stored := None if path in routers else matrix.stored()):
                    layers[path] = (stored,)
                elif matrix:
                    widened[f"{owner}.weight"] = matrix, module
                elif is_layer:
                    layers[path] = self._with_scheme(
                        [self._weight(owner, members, matrix_of(module).shape[1])], path, owner
                    )
                else:
                    raise UnsupportedError(
                        f"{owner!r} of {self._title} is quantised, but is no plain linear layer of the "
                        "model. Quantised embeddings cannot be loaded, and nor can experts that are stored "
                        "in one tensor, except gpt-oss's"
                    )
                # AutoGPTQ gives every layer a bias, of zeros if it had none.
                if (bias := members.get("bias")) and (
                    getattr(module, "bias", None) is not None or bias[...].any()
                ):
                    tensors[bias.key] = bias
        for path, matrices in of_experts.items():
            stacks, owner = (
                gathered(f"{path} of {self._title}", usual_experts(path), matrices),
                matrices[min(matrices)].keys[0].rpartition(".")[0],
            )
            layers[path] = self._with_scheme(stacks, f"{path}.0.gate_proj", owner)
        self._check_plain(tensors, names)
        return Contents({**tensors, **biases, **self._widened(widened, dtype)}, layers)

    def _packed_matrix(self, members: Members, shape: Sequence[int], *names: str) -> PackedMatrix | None:
        """Returns the layer's matrix, if it is of packed integers. `names` are the model's and the file's."""
        schemes = [
            *(self._schemes.of(name, name.endswith("lm_head")) for name in names),
            *self._schemes.named,
        ]
        candidates = [each.integers for each in schemes if each and each.integers]
        has_floats = any(each.dtype in ("U8", "F8_E4M3") for each in members.values())
        if not candidates or has_floats:
            return None
        picked(names[-1], members, self._title, [], *PACKINGS[candidates[0].packing], "weight_shape", "bias")
        return PackedMatrix(members, candidates, shape, self._title)

    def _widened(
        self, matrices: Mapping[str, tuple[PackedMatrix, Any]], dtype: torch.dtype
    ) -> dict[str, Computed]:
        def weight(matrix: PackedMatrix, module: Any) -> torch.Tensor:
            return matrix.widened(dtype).T.contiguous() if type(module) is conv1d() else matrix.widened(dtype)

        if found := [each for each, _ in matrices.values()]:
            sizes = sum(each.nbytes for each in found), sum(each.n * each.k for each in found)
            warn_of_widening(Counter(each.kind for each in found), self._title, dtype, *sizes)
        return {key: Computed(partial(weight, *each)) for key, each in matrices.items()}

    def _check(self, settings: Mapping[str, Any], title: str) -> None:
        if self._method not in (*_METHODS, *METHODS) and not self._method.startswith("modelopt"):
            raise UnsupportedError(
                f"{self._title} is quantised with {quoted(self._method)}, "
                f"and not with {' or '.join(_METHODS)}"
            )
        if field(settings, "transform_config", dict, title):
            raise UnsupportedError(
                f"{self._title} has a transform_config, whose rotations lt-tuner does not compute"
            )
        sparsity = field(field(settings, "sparsity_config", dict, title) or {}, "format", str, title)
        others = [each.name for each in self._schemes.named if not each.op]
        if others := others or [quoted(sparsity)] * (sparsity not in (None, "dense")):
            raise UnsupportedError(
                f"{self._title} has weights in {others[0]}, a format that lt-tuner lacks. It computes NVFP4, "
                "MXFP4, "
                "integers of 2, 4 or 8 bits under 16-bit activations, "
                "and e4m3 with a scale for the matrix, for each row or for each block of 128x128"
            )

    def _check_plain(self, tensors: Mapping[str, Unread], names: Names) -> None:
        """Refuses plain tensors that do not fit, before transformers allocates others in their place."""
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

    def _with_scheme(self, weights: Sequence[Stored], *names: str) -> tuple[Stored, ...]:
        """Sets `quantize_x` by the settings, which may know a layer by the model's name or by the file's."""
        schemes = filter(None, (self._schemes.of(name, False) for name in names))
        may_round = all(FORMATS[each.format].spec.plain_op for each in weights)
        rounds = may_round and {each.quantize_x for each in schemes} == {True}
        return tuple(each._replace(quantize_x=rounds) for each in weights)

    def _weight(self, owner: str, members: Members, k: int) -> StoredWeight:
        format, wanted = format_of(members, k, self._method, self._title)
        required, misfits = (
            len(FORMATS[format].stored),
            QuantizedModule.misfits(format) * (self._method == QUANT_METHOD),
        )
        picked(owner, members, self._title, wanted[:required], *wanted[required:], *misfits, "bias")
        return stored_weight(format, list(map(members.get, wanted)))

    def _expert_matrix(self, owner: str, members: Members, shape: tuple[int, int]) -> StoredWeight:
        if (bias := members.get("bias")) and bias[...].any():  # AutoGPTQ gives every layer one, of zeros
            raise UnsupportedError(f"{self._title} has {bias.key!r}, and the model's experts have no bias")
        if not (matrix := self._packed_matrix(members, shape, owner)):
            return self._weight(owner, members, shape[1])
        if not (stored := matrix.stored()):
            raise UnsupportedError(
                f"no format holds the {matrix.kind} of {matrix.key!r} in {self._title} exactly, "
                "and experts are never widened"
            )
        return stored


def _usual_experts(title: str, module: Any) -> Any:
    if reason := other_formula(module) if is_experts(module) else "it is no layer of experts that we know":
        raise UnsupportedError(f"{title} is quantised, and cannot be loaded, since {reason}")
    return module
