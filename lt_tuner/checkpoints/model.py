"""Builds a checkpoint's model: transformers loads the plain tensors, and then the quantised layers follow."""

import copy
import os
import re
from math import inf, isnan
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from lt_tuner.adapters.huggingface import dtype_plan, is_experts
from lt_tuner.checkpoints.base import Checkpoint, Contents, Stored
from lt_tuner.checkpoints.configs import blaming, model_class
from lt_tuner.checkpoints.gguf.checkpoint import PART, GgufCheckpoint
from lt_tuner.checkpoints.no_fetching import no_hub_kernels
from lt_tuner.checkpoints.quantizer import QuantizationConfig
from lt_tuner.checkpoints.safetensors.checkpoint import SafetensorsCheckpoint, quantization_of
from lt_tuner.checkpoints.safetensors.files import has_safetensors, kept_open
from lt_tuner.checkpoints.source import Origin, Source
from lt_tuner.errors import InputError
from lt_tuner.formats.damage import value_range
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.embedding import QuantizedEmbedding
from lt_tuner.nn.experts import shape_of
from lt_tuner.nn.linear import QuantizedLinear, linear_layer
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.quantize import untie_quantized
from lt_tuner.nn.quantized_experts import QuantizedExperts
from lt_tuner.nn.survey import listed, matrix_of, weight_names

# A file holds fewer than six weights in a byte. The rest is room for the buffers that a model computes.
_MOST_VALUES_A_BYTE, _MOST_OTHER_VALUES = 8, 2**28
# These may rightly be minus infinity: a bias masks a logit, and A_log is a logarithm.
_LOGARITHMS = ("bias", "A_log")
_METADATA = (".json", ".safetensors")


def find_origin(path_or_hub_name: str, gguf_file: str | None, revision: str | None) -> Origin:
    """Finds the folder or the repository, and which of its GGUF files is meant if it has no other model."""
    name = path_or_hub_name
    if os.path.isfile(name):
        name, gguf_file = str(Path(name).parent), None if name.endswith(_METADATA) else Path(name).name
    elif name.lower().endswith(".gguf") and not os.path.isdir(name) and Path(name).parent.is_dir():
        raise InputError(f"there is no file {name}")
    source = Source(name, revision)
    if gguf_file or quantization_of(source):
        return Origin(name, gguf_file, revision)
    try:
        files = source.gguf_files()
    except InputError:  # a repository cannot be listed offline, though its files may be cached
        if not has_safetensors(source):
            raise
        files = []
    models = {PART.sub("", each): each for each in reversed(files)}
    if len(models) > 1:
        raise InputError(f"{name} has several GGUF files: choose gguf_file= from {sorted(models.values())}")
    return Origin(name, next(iter(models.values()), None), revision)


def open_checkpoint(origin: Origin) -> Checkpoint:
    source = Source(origin.name, origin.revision)
    if origin.gguf_file:
        return GgufCheckpoint(source, origin.gguf_file)
    if not (settings := quantization_of(source)) and not (
        source.find("config.json") and has_safetensors(source)
    ):
        raise InputError(f"{origin.name} has no GGUF file, and no config.json with weights in safetensors")
    return SafetensorsCheckpoint(source, *settings or ({}, ""))


def build(
    checkpoint: Checkpoint, title: str, device: torch.device, dtype: torch.dtype, quantize_x: bool | None
) -> Any:
    with no_hub_kernels():
        kind = model_class(checkpoint.config, title, transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
        with blaming(f"the config of {title} makes no {kind.__name__}"), torch.device("meta"):
            skeleton = kind(copy.deepcopy(checkpoint.config))
        contents = checkpoint.contents(skeleton, dtype)
        _check_size(skeleton, checkpoint, title)
        with blaming(f"transformers cannot load {title}"):
            model, report = kind.from_pretrained(
                None,
                config=checkpoint.config,
                state_dict=dict(contents.tensors),
                dtype=dtype,
                device_map={"": device},
                quantization_config=QuantizationConfig(list(contents.layers)),
                generation_config=checkpoint.generation_config,
                ignore_mismatched_sizes=True,  # which are named below
                output_loading_info=True,
                use_kernels=False,
                **attention_for(checkpoint.config),
            )
    if report["missing_keys"]:
        raise InputError(f"{title} lacks {listed(sorted(report['missing_keys']))}")
    if strays := sorted(report["unexpected_keys"]):
        raise InputError(f"{kind.__name__} has no place for {listed(strays)} of {title}")
    shapes = {name: each.shape for name, each in skeleton.state_dict().items()}
    misfits = [name for name, each in model.state_dict().items() if each.shape != shapes[name]]
    if misfits := misfits or [name for name, *_ in report["mismatched_keys"]]:
        raise InputError(f"in {title}, the config gives another shape to {listed(misfits)}")
    _check_finite(model, title)
    # An ordinary model from here on: transformers refuses `.half()` on those that it takes for quantised.
    model.hf_quantizer.remove_quantization_config(model)
    _widen_fp32_layers(model, contents, dtype)
    _add_layers(model, contents, title, device)
    for layer in model.modules():
        if quantize_x is not None and isinstance(layer, QuantizedModule):
            layer.quantize_x = quantize_x and bool(FORMATS[layer.format].spec.plain_op)
    untie_quantized(model)
    return model.requires_grad_(False).eval()


def attention_for(config: Any) -> dict[str, str]:
    """Returns the options that keep a soft cap on attention, which transformers 5.17's SDPA drops."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"attn_implementation": "eager"} if is_capped else {}


def _check_finite(model: nn.Module, title: str) -> None:
    """Refuses NaN and infinities. Buffers may be infinite, as masks and bounds are, but for RoPE's."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_floating_point() or tensor.element_size() == 1 or tensor.is_meta:
            continue
        low, high = value_range(tensor)
        is_bounded = isinstance(tensor, nn.Parameter) or name.endswith("inv_freq")
        is_infinite = high == inf or (low == -inf and not name.endswith(_LOGARITHMS))
        if isnan(high) or (is_bounded and is_infinite):
            hint = ", or too large for torch.float16" * (tensor.dtype == torch.float16 and not isnan(high))
            raise InputError(f"{name!r} of {title} has values that are not finite{hint}")


def _check_size(skeleton: nn.Module, checkpoint: Checkpoint, title: str) -> None:
    """Refuses a config far larger than its files, before transformers allocates all that they lack."""
    tensors = dict((*skeleton.named_parameters(), *skeleton.named_buffers()))
    size = sum(each.stat().st_size for each in checkpoint.files)
    if (count := sum(map(torch.numel, tensors.values()))) > _MOST_VALUES_A_BYTE * size + _MOST_OTHER_VALUES:
        name = max(tensors, key=lambda each: tensors[each].numel())
        raise InputError(
            f"the config of {title} gives {count:,} values, with {tuple(tensors[name].shape)} in {name!r}, "
            f"but its files have only {size:,} bytes"
        )


def _widen_fp32_layers(model: Any, contents: Contents, dtype: torch.dtype) -> None:
    # A quantised layer takes its type from the weight that it replaces, and model code casts x to that.
    for pattern, own in dtype_plan(model, dtype).items():
        for path in contents.layers:
            layer = model.get_submodule(path)
            for name in weight_names(layer):
                if re.search(pattern.replace("*", ".*"), f"{path}.{name}"):
                    setattr(layer, name, getattr(layer, name).to(own))


def _add_layers(model: nn.Module, contents: Contents, title: str, device: torch.device) -> None:
    made: dict[tuple[Stored, ...], Any] = {}
    for name, stored in tqdm(contents.layers.items(), desc="Loading quantised layers"):
        module: Any = model.get_submodule(name)
        try:
            with kept_open():
                layer = made[stored] = made.get(stored) or _layer_for(module, stored, device)
        except InputError as error:
            raise InputError(f"{name} of {title}: {error}") from None
        wanted = shape_of(module, "down_proj") if is_experts(module) else tuple(matrix_of(module).shape)
        if (found := tuple(layer.quantized_weights[-1].shape)) != wanted:
            raise InputError(f"{name} of {title} has weights of {found}, where the config gives {wanted}")
        if is_experts(module) or getattr(module, "bias", None) is not None:
            layer.take_place_of(module)
        else:  # a tied head and its embedding share one layer
            layer.dtype = module.weight.dtype
            if isinstance(module, nn.Embedding):
                layer = QuantizedEmbedding(layer, module.padding_idx, module._buffers.get("embed_scale"))
            model.set_submodule(name, layer)


def _layer_for(module: nn.Module, stored: tuple[Stored, ...], device: torch.device) -> Any:
    if is_experts(module):
        gate, *up, down = (each.load(QuantizedExperts, device) for each in stored)
        return QuantizedExperts((gate, up[0]) if up else gate, down)
    return linear_layer(stored[0].load(QuantizedLinear, device))
