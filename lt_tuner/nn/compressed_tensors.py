"""`accelerate` for a model that transformers loaded through the compressed-tensors package.

Its layers are nn.Linear with another `forward`, and a hook decompresses them all at the model's first call.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from lt_tuner.dispatcher import FP8Weight, NVFP4Weight
from lt_tuner.errors import InputError
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.linear import multiply

_FORWARD, _HOOK = "_lt_tuner_stock_forward", "_lt_tuner_stock_hook"


def is_quantized(layer: Any) -> bool:
    return "quantization_scheme" in vars(layer)


def is_routed(layer: Any) -> bool:
    return _FORWARD in vars(layer)


def route(modules: Iterable[Any]) -> None:
    """Gives our forward to the quantised layers of each compressed model among the modules."""
    for model in (each for each in modules if "ct_decompress_hook" in vars(each) and _HOOK not in vars(each)):
        layers = [each for each in model.modules() if is_quantized(each) and each.quantization_scheme.weights]
        if all(map(_can_be_routed, layers)):  # all or none, since the hook that decompresses them must go
            vars(model)[_HOOK] = model._forward_pre_hooks.pop(model.ct_decompress_hook.id)
            for layer in layers:
                # A bound method is pickled by its name, and would reopen as nn.Linear's, which has no scales.
                bound: Any = partial(_compressed_forward, layer)
                bound.__func__ = _compressed_forward  # which that package reads when it offloads a layer
                vars(layer).update({_FORWARD: layer.forward, "forward": bound})
                layer._lt_tuner_quantize_x = _rounds_to_fp8(layer.quantization_scheme.input_activations)


def restore(module: Any) -> None:
    if is_routed(module):
        module.forward = vars(module).pop(_FORWARD)
        vars(module).pop("_lt_tuner_quantize_x", None)
    if _HOOK in vars(module):
        module.ct_decompress_hook = module.register_forward_pre_hook(vars(module).pop(_HOOK))


def _compressed_forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    if "weight_packed" not in self._parameters:
        quantize_x = getattr(self, "_lt_tuner_quantize_x", False)
        return multiply(input, FP8Weight(self.weight, self.weight_scale, quantize_x), self.bias)
    alpha = self.weight_global_scale.float().reciprocal()
    return multiply(input, NVFP4Weight(self.weight_packed, self.weight_scale, alpha), self.bias)


_compressed_forward.__module__ = "lt_tuner"  # where pickles look for it


def _rounds_to_fp8(activations: Any) -> bool:
    return activations is not None and activations.type == "float" and activations.num_bits == 8


def _can_be_routed(layer: Any) -> bool:
    scheme = layer.quantization_scheme.weights
    tensors = {name for name, _ in layer.named_parameters(recurse=False) if name.startswith("weight")}
    is_plain = isinstance(layer, torch.nn.Linear) and not hasattr(layer, "_hf_hook")
    if not is_plain or scheme.type != "float":
        return False
    if tensors == {"weight_packed", "weight_scale", "weight_global_scale"}:
        return bool(scheme.group_size == 16 and layer.weight_scale.dtype == torch.float8_e4m3fn)
    if tensors != {"weight", "weight_scale"} or scheme.block_structure not in (None, [128, 128]):
        return False
    try:
        return bool(FORMATS["fp8"].check(layer.weight, layer.weight_scale, "plain"))
    except InputError:
        return False
