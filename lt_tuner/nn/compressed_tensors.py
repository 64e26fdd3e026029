"""`accelerate` for a model that transformers loaded through the compressed-tensors package.

Its layers are nn.Linear with another `forward`, and a hook decompresses them all at the model's first call.
"""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch

from lt_tuner.errors import InputError
from lt_tuner.nn.base import multiply
from lt_tuner.nn.linear import fp8_function
from lt_tuner.ops.fp8_linear.call import scale_mode_of
from lt_tuner.ops.quantized.call import NVFP4_LINEAR

_FORWARD, _HOOK = "_lt_tuner_stock_forward", "_lt_tuner_stock_hook"


def is_quantised(layer: Any) -> bool:
    return "quantization_scheme" in vars(layer)


def is_routed(layer: Any) -> bool:
    return _FORWARD in vars(layer)


def route(modules: Iterable[Any]) -> None:
    """All of a model's layers or none, since the hook must go."""
    for model in (each for each in modules if "ct_decompress_hook" in vars(each) and _HOOK not in vars(each)):
        layers = [each for each in model.modules() if is_quantised(each) and each.quantization_scheme.weights]
        if all(map(_can_be_routed, layers)):
            vars(model)[_HOOK] = model._forward_pre_hooks.pop(model.ct_decompress_hook.id)
            for layer in layers:
                vars(layer).update({_FORWARD: layer.forward, "forward": MethodType(forward, layer)})
                layer._lt_tuner_quantize_x = _rounds_to_fp8(layer.quantization_scheme.input_activations)


def restore(module: Any) -> None:
    if is_routed(module):
        module.forward = vars(module).pop(_FORWARD)
        vars(module).pop("_lt_tuner_quantize_x", None)
    if _HOOK in vars(module):
        module.ct_decompress_hook = module.register_forward_pre_hook(vars(module).pop(_HOOK))


def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    if "weight_packed" not in self._parameters:
        function = fp8_function(getattr(self, "_lt_tuner_quantize_x", False))
        return multiply(function, (), input, self.weight, self.weight_scale, self.bias)
    alpha = self.weight_global_scale.float().reciprocal()
    return multiply(
        NVFP4_LINEAR, ("plain", None), input, self.weight_packed, self.weight_scale, self.bias, alpha
    )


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
        return bool(scale_mode_of(layer.weight, layer.weight_scale))
    except InputError:
        return False
