"""Builds a checkpoint's model: transformers loads the plain tensors, and then the quantised layers follow."""

import copy
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils.logging import tqdm

from lt_tuner.checkpoints.base import Checkpoint, Contents, ReadLayer, named_class
from lt_tuner.checkpoints.configs import blaming
from lt_tuner.checkpoints.gguf_checkpoint import PART, GgufCheckpoint
from lt_tuner.checkpoints.no_fetching import no_hub_kernels
from lt_tuner.checkpoints.quantizer import QuantizationConfig
from lt_tuner.checkpoints.safetensors_checkpoint import (
    MODELOPT_SETTINGS,
    SafetensorsCheckpoint,
    quantization_of,
)
from lt_tuner.checkpoints.source import Source
from lt_tuner.checkpoints.values import check_plain
from lt_tuner.errors import InputError, UnsupportedError, quoted
from lt_tuner.nn.embedding import KQuantEmbedding
from lt_tuner.nn.experts import is_experts
from lt_tuner.nn.fp8_experts import FP8Experts
from lt_tuner.nn.linear import FP8Linear
from lt_tuner.nn.quantize import mark_quantized
from lt_tuner.nn.survey import listed, matrix_of, weight_names

# A file holds fewer than two weights in a byte. The rest is room for the buffers that a model computes.
_MOST_VALUES_A_BYTE, _MOST_OTHER_VALUES = 4, 2**28


def open_checkpoint(name: str, gguf_file: str | None, revision: str | None) -> Checkpoint:
    source = Source(name, revision)
    if gguf_file:
        return GgufCheckpoint(source, gguf_file)
    if settings := quantization_of(source):
        return SafetensorsCheckpoint(source, *settings)
    models = {PART.sub("", each): each for each in reversed(source.gguf_files())}
    if len(models) > 1:
        raise InputError(f"{name} has several GGUF files: choose gguf_file= from {sorted(models.values())}")
    if not models:
        raise InputError(
            f"{name} has no GGUF file, no quantization_config in a config.json, and no {MODELOPT_SETTINGS}. "
            "Load a model that is not quantised with transformers, and then call lt_tuner.quantize"
        )
    return GgufCheckpoint(source, *models.values())


def build(
    checkpoint: Checkpoint, title: str, device: torch.device, dtype: torch.dtype, quantize_x: bool | None
) -> Any:
    with no_hub_kernels():
        kind = _model_class(checkpoint.config, title)
        with blaming(f"the config of {title} makes no {kind.__name__}"), torch.device("meta"):
            skeleton = kind(copy.deepcopy(checkpoint.config))
        contents = checkpoint.contents(skeleton, dtype)
        _check_size(skeleton, checkpoint, title)
        # transformers 5.17 would choose SDPA, which drops a soft cap on the attention's logits.
        is_capped = getattr(checkpoint.config.get_text_config(), "attn_logit_softcapping", None)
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
                **({"attn_implementation": "eager"} if is_capped else {}),
            )
    if report["missing_keys"]:
        raise InputError(f"{title} lacks {listed(sorted(report['missing_keys']))}")
    if strays := sorted(report["unexpected_keys"]):
        raise InputError(f"{kind.__name__} has no place for {listed(strays)} of {title}")
    shapes = {name: each.shape for name, each in skeleton.state_dict().items()}
    misfits = [name for name, each in model.state_dict().items() if each.shape != shapes[name]]
    if misfits := misfits or [name for name, *_ in report["mismatched_keys"]]:
        raise InputError(f"in {title}, the config gives another shape to {listed(misfits)}")
    check_plain(model, title)
    # An ordinary model from here on: transformers refuses `.half()` on those that it takes for quantised.
    model.hf_quantizer.remove_quantization_config(model)
    _widen_fp32_layers(model, contents, dtype)
    _add_layers(model, contents, title, device)
    for layer in model.modules():
        if quantize_x is not None and isinstance(layer, FP8Linear | FP8Experts):
            layer.quantize_x = quantize_x
    mark_quantized(model)
    return model.requires_grad_(False).eval()


def _model_class(config: Any, title: str) -> Any:
    if kind := named_class(config.architectures or ()):
        return kind
    if config.architectures and getattr(config, "auto_map", None):
        raise UnsupportedError(
            f"{quoted(config.architectures[0])} of {title} needs remote code, which is never run"
        )
    for mapping in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise UnsupportedError(f"transformers has no model for {config.architectures or config.model_type}")


def _check_size(skeleton: nn.Module, checkpoint: Checkpoint, title: str) -> None:
    """transformers would allocate and initialise all that the files lack before it said so."""
    tensors = dict((*skeleton.named_parameters(), *skeleton.named_buffers()))
    size = sum(each.stat().st_size for each in checkpoint.files)
    if (count := sum(map(torch.numel, tensors.values()))) > _MOST_VALUES_A_BYTE * size + _MOST_OTHER_VALUES:
        name = max(tensors, key=lambda each: tensors[each].numel())
        raise InputError(
            f"the config of {title} gives {count:,} values, with {tuple(tensors[name].shape)} in {name!r}, "
            f"but its files have only {size:,} bytes"
        )


def _widen_fp32_layers(model: Any, contents: Contents, dtype: torch.dtype) -> None:
    """A quantised layer takes its type from the weight that it replaces, and model code casts x to that."""
    for pattern, own in model._get_dtype_plan(dtype).items():
        for path in contents.layers:
            layer = model.get_submodule(path)
            for name in weight_names(layer):
                if re.search(pattern.replace("*", ".*"), f"{path}.{name}"):
                    setattr(layer, name, getattr(layer, name).to(own))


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
