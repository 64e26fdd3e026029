"""Builds a checkpoint's model: transformers loads the plain tensors, and then the quantised layers follow."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from lt_tuner.errors import InputError, UnsupportedError, first_line
from lt_tuner.integrations.checkpoints.base import Checkpoint, Contents, ReadLayer, named_class
from lt_tuner.integrations.checkpoints.gguf_checkpoint import PART, GgufCheckpoint
from lt_tuner.integrations.checkpoints.quantizer import QuantizationConfig
from lt_tuner.integrations.checkpoints.safetensors_checkpoint import (
    MODELOPT_SETTINGS,
    SafetensorsCheckpoint,
    quantization_of,
)
from lt_tuner.integrations.checkpoints.source import Source
from lt_tuner.integrations.layers.embedding import KQuantEmbedding
from lt_tuner.integrations.layers.experts import is_experts
from lt_tuner.integrations.layers.survey import listed, matrix_of
from lt_tuner.integrations.quantize import mark_quantized


def open_checkpoint(name: str, gguf_file: str | None, revision: str | None) -> Checkpoint:
    source = Source(name, revision)
    if gguf_file:
        return GgufCheckpoint(source, gguf_file)
    if settings := quantization_of(source):
        return SafetensorsCheckpoint(source, settings)
    models = {PART.sub("", each): each for each in reversed(source.gguf_files())}
    if len(models) > 1:
        raise InputError(f"{name} has several GGUF files: choose gguf_file= from {sorted(models.values())}")
    if not models:
        raise InputError(
            f"{name} has no GGUF file, no quantization_config in a config.json, and no {MODELOPT_SETTINGS}. "
            "Load a model that is not quantised with transformers, and then call lt_tuner.quantize"
        )
    return GgufCheckpoint(source, *models.values())


def build(checkpoint: Checkpoint, title: str, device: torch.device, dtype: torch.dtype) -> Any:
    kind = _model_class(checkpoint.config)
    try:
        with torch.device("meta"):
            skeleton = kind(copy.deepcopy(checkpoint.config))
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the config of {title} makes no {kind.__name__}: {first_line(error)}") from None
    contents = checkpoint.contents(skeleton, dtype)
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
    )
    if report["missing_keys"]:
        raise InputError(f"{title} lacks {listed(sorted(report['missing_keys']))}")
    shapes = {name: each.shape for name, each in skeleton.state_dict().items()}
    misfits = [name for name, each in model.state_dict().items() if each.shape != shapes[name]]
    if misfits := misfits or [name for name, *_ in report["mismatched_keys"]]:
        raise InputError(f"in {title}, the config gives another shape to {listed(misfits)}")
    # An ordinary model from here on: transformers refuses `.half()` on those that it takes for quantised.
    model.hf_quantizer.remove_quantization_config(model)
    _add_layers(model, contents, title, device)
    mark_quantized(model)
    return model.requires_grad_(False).eval()


def _model_class(config: Any) -> Any:
    if kind := named_class(config.architectures or ()):
        return kind
    for mapping in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise UnsupportedError(f"transformers has no model for {config.architectures or config.model_type}")


def _add_layers(model: nn.Module, contents: Contents, title: str, device: torch.device) -> None:
    made: dict[ReadLayer, Any] = {}
    for name, read in tqdm(contents.layers.items(), desc="Loading quantised layers"):
        module: Any = model.get_submodule(name)
        try:
            layer = made[read] = made.get(read) or read(device)
        except InputError as error:
            raise InputError(f"{name} of {title}: {error}") from None
        wanted = tuple((module.gate_up_proj if is_experts(module) else matrix_of(module)).shape)
        if (found := layer._sizes()[0]) != wanted:
            raise InputError(f"{name} of {title} has weights of {found}, where the config gives {wanted}")
        if is_experts(module):
            layer.take_place_of(module)
            continue
        layer.dtype = module.weight.dtype
        if isinstance(module, nn.Embedding):
            model.set_submodule(name, KQuantEmbedding(layer, module.padding_idx))
        elif module.bias is None:
            model.set_submodule(name, layer)
        else:
            layer.take_place_of(module)
