"""`lt_tuner.quantize`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from lt_tuner.adapters.huggingface import conv1d, is_experts, tied_weights, untie
from lt_tuner.adapters.pytorch import is_plain
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.formats.base import WeightFormat
from lt_tuner.formats.table import FORMATS
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.nn import experts, roles
from lt_tuner.nn.accelerate import restore, stock_class
from lt_tuner.nn.linear import linear_layer
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.quantized_experts import QuantizedExperts
from lt_tuner.nn.survey import is_a_product, layers_of, matrix_of, multiplied_by_owners, warn_of, weight_names
from lt_tuner.problems import spelling

Model = TypeVar("Model", bound=nn.Module)
Choice = str | Sequence[str] | Callable[[str, nn.Module], bool]

_CHOICES = {name: "" for name, each in FORMATS.items() if each.has_quantizer}


def parse_format(value: object) -> str:
    return spelling.choose("format", value, _CHOICES)


def quantize(model: Model, format: str, *, layers: Choice | None = None, quantize_x: bool = True) -> Model:
    """Converts the model's linear layers to a format such as "int4", "q4k", "mxfp4" or "fp8", in place.

    It converts transformers' layers of experts too.
    `layers` chooses them: by patterns of their names, such as "*.mlp.*", or by a function of (name, layer).
    By default it is all but the output head. Routers, adapters and what transformers keeps in fp32 are
    always left. An `LtTunerWarning` names the layers that are left, and why.
    With `quantize_x=False`, FP8 layers keep activations in 16 bits, as the other formats always do.
    """
    if not isinstance(quantize_x, bool):
        raise InputError(f"quantize_x must be True or False, not {quantize_x!r}")
    kind = FORMATS[parse_format(format)]
    modules = layers_of(model)
    products = _chosen({name: each for name, each in modules.items() if is_a_product(each)}, layers)
    owners = Counter(id(each) for module in modules.values() for each in module.parameters(recurse=False))
    reasons = multiplied_by_owners(modules)
    if layers is None:
        reasons |= {
            each: "it shares its weight"
            for each in products.values()
            if owners[id(each._parameters.get("weight"))] > 1
        }
        reasons |= dict.fromkeys(roles.heads(modules), "it is the output head")
    reasons |= roles.protected(modules)
    by_reason = defaultdict[str, list[str]](list)
    for name, layer in products.items():
        by_reason[reasons.get(layer) or _obstacle(kind, layer)].append(name)
    converted, title = by_reason.pop("", []), type(model).__name__
    for name in converted:
        for weight in _weights_of(products[name]):
            _check_values(kind, name or title, weight)
    try:
        for name in converted:
            _convert(kind, name or title, products[name], quantize_x)
    finally:
        untie_quantized(model)
    if by_reason or not converted:
        summary = f"{len(converted)} of {title}'s {len(products)} linear layers are quantised"
        warn_of(by_reason, summary, title)
    return model


def untie_quantized(model: nn.Module) -> None:
    """Tells each transformers model in the module not to tie its quantised layers again."""
    for each in filter(tied_weights, model.modules()):
        layers = each.named_modules(remove_duplicate=False)
        untie(each, {f"{name}.weight" for name, layer in layers if isinstance(layer, QuantizedModule)})


def _chosen(products: dict[str, nn.Module], layers: Choice | None) -> dict[str, nn.Module]:
    if layers is None or callable(layers):
        return {name: each for name, each in products.items() if layers is None or layers(name, each)}
    patterns: list[Any] = list(layers) if isinstance(layers, list | tuple | set) else [layers]
    if not all(isinstance(each, str) for each in patterns):
        raise InputError("layers must be patterns of names, or a function of (name, layer)")
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in products):
            raise InputError(
                f"no linear layer's name matches {pattern!r}; they are like {list(products)[:2]}"
            )
    return {name: each for name, each in products.items() if any(fnmatchcase(name, one) for one in patterns)}


def _obstacle(kind: WeightFormat, layer: Any) -> str:
    """Says why the layer cannot be converted, or else is empty."""
    if isinstance(layer, QuantizedModule) or experts.is_fp8(layer):
        return "it is quantised already"
    if is_experts(layer):
        if reason := experts.other_formula(layer):
            return reason
    elif stock_class(layer) not in (nn.Linear, conv1d()):
        return f"{type(layer).__name__} is no plain nn.Linear or Conv1D"
    if "forward" in vars(layer):
        return "something has replaced its forward, as a device_map does"
    weight = _weights_of(layer)[0]
    if not is_plain(weight) or weight.is_meta or weight.element_size() < 2 or not weight.is_floating_point():
        return "its weight is no plain floating-point parameter"
    if not weight.numel():
        return "it is empty"
    shapes = (
        [experts.shape_of(layer, name) for name in weight_names(layer)]
        if is_experts(layer)
        else [matrix_of(layer).shape]
    )
    if any(each[-1] % kind.spec.block for each in shapes):
        return f"its number of inputs is no multiple of {kind.spec.block}"
    return ""


def _weights_of(layer: nn.Module) -> list[Any]:
    return [layer._parameters.get(name) for name in weight_names(layer)]


def _check_values(kind: WeightFormat, name: str, weight: Any) -> None:
    if not float(torch.linalg.vector_norm(weight.detach(), torch.inf)) <= (largest := kind.largest_weight):
        raise InputError(f"{name} has weights that are NaN or beyond {largest:.5g}, so nothing was converted")


def _quantized_stack(kind: WeightFormat, layer: nn.Module, name: str) -> QuantizedWeight:
    matrices = (
        experts.usual_form(layer, name, each)[0] for each in layer.get_parameter(name).detach().split(1)
    )
    return QuantizedWeight.stack(
        QuantizedWeight.quantize(each.contiguous(), kind.spec.name) for each in matrices
    )


def _convert(kind: WeightFormat, name: str, layer: nn.Module, quantize_x: bool) -> None:
    quantized: QuantizedModule
    try:
        if is_experts(layer):
            gate_up, down = (_quantized_stack(kind, layer, each) for each in weight_names(layer))
            quantized = QuantizedExperts(gate_up, down)
        else:
            quantized = linear_layer(QuantizedWeight.quantize(matrix_of(layer), kind.spec.name))
    except torch.OutOfMemoryError:
        raise UnsupportedError(
            f"there is too little memory to quantise {name}. The layers before it are converted: "
            "free some, and call quantize again"
        ) from None
    quantized.quantize_x = quantize_x and bool(kind.spec.plain_op)
    quantized.take_place_of(restore(layer))
