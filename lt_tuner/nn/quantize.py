"""`lt_tuner.quantize`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from lt_tuner.adapters.pytorch import is_plain
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.nn import experts, roles
from lt_tuner.nn.accelerate import restore, stock_class
from lt_tuner.nn.base import QuantizedLinear
from lt_tuner.nn.fp8_experts import FP8Experts
from lt_tuner.nn.linear import FP8Linear, NVFP4Linear, Q4KLinear
from lt_tuner.nn.packed import PackedModule
from lt_tuner.nn.saving import QUANT_METHOD
from lt_tuner.nn.survey import (
    conv1d,
    is_a_product,
    layers_of,
    matrix_of,
    multiplied_by_owners,
    warn_of,
    weight_names,
)
from lt_tuner.problems import spelling

__all__ = ["QUANT_METHOD", "mark_quantized", "quantize", "untie"]

Model = TypeVar("Model", bound=nn.Module)
Choice = str | Sequence[str] | Callable[[str, nn.Module], bool]

_FORMATS: dict[str, type[Q4KLinear | NVFP4Linear | FP8Linear]] = {
    "q4k": Q4KLinear,
    "nvfp4": NVFP4Linear,
    "fp8": FP8Linear,
}
_LARGEST_Q4K = 2**14  # so that a group's scale and middle stay within fp16


def quantize(model: Model, format: str, *, layers: Choice | None = None, quantize_x: bool = True) -> Model:
    """Converts the model's linear layers to "q4k", "nvfp4" or "fp8", in place and one at a time.

    "fp8" also converts transformers' layers of experts.
    `layers` chooses them: by patterns of their names, such as "*.mlp.*", or by a function of (name, layer).
    By default it is all but the output head. Routers, adapters and what transformers keeps in fp32 are
    always left. An `LtTunerWarning` names the layers that are left, and why.
    With `quantize_x=False`, FP8 layers keep activations in 16 bits, as the other formats always do.
    """
    if not isinstance(quantize_x, bool):
        raise InputError(f"quantize_x must be True or False, not {quantize_x!r}")
    kind = _FORMATS[spelling.choose("format", format, dict.fromkeys(_FORMATS, ""))]
    modules = layers_of(model)
    products = _chosen({name: each for name, each in modules.items() if is_a_product(each)}, layers)
    owners = Counter(id(each) for module in modules.values() for each in module.parameters(recurse=False))
    reasons = dict.fromkeys(multiplied_by_owners(modules), "its owner multiplies the weight itself")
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
        mark_quantized(model)
    if by_reason or not converted:
        warn_of(
            by_reason, f"{len(converted)} of {title}'s {len(products)} linear layers are quantised", title
        )
    return model


def mark_quantized(model: nn.Module) -> None:
    """Tells each transformers model in it not to tie its quantised layers again."""
    for each in model.modules():
        if "all_tied_weights_keys" in vars(each):
            layers = each.named_modules(remove_duplicate=False)
            untie(each, (name for name, layer in layers if isinstance(layer, PackedModule)))


def untie(model: Any, layers: Iterable[str]) -> None:
    weights = {f"{name}.weight" for name in layers}
    kept = {
        tied: source
        for tied, source in model.all_tied_weights_keys.items()
        if weights.isdisjoint((tied, source))
    }
    if kept != model.all_tied_weights_keys:
        model.all_tied_weights_keys, model._tied_weights_keys = kept, dict(kept)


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


def _obstacle(kind: type[QuantizedLinear], layer: Any) -> str:
    """Why it cannot be converted. Empty if it can."""
    if isinstance(layer, PackedModule) or experts.is_fp8(layer):
        return "it is quantised already"
    if experts.is_experts(layer):
        if reason := experts.other_formula(layer) if kind is FP8Linear else 'experts take only "fp8"':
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
    if kind.k_multiple > 1 and matrix_of(layer).shape[1] % kind.k_multiple:
        return f"its number of inputs is no multiple of {kind.k_multiple}"
    return ""


def _weights_of(layer: nn.Module) -> list[Any]:
    return [layer._parameters.get(name) for name in weight_names(layer)]


def _check_values(kind: type[QuantizedLinear], name: str, weight: Any) -> None:
    largest = _LARGEST_Q4K if kind is Q4KLinear else torch.finfo().max
    if not float(torch.linalg.vector_norm(weight.detach(), torch.inf)) <= largest:
        raise InputError(f"{name} has weights that are NaN or beyond {largest:.5g}, so nothing was converted")


def _convert(
    kind: type[Q4KLinear | NVFP4Linear | FP8Linear], name: str, layer: nn.Module, quantize_x: bool
) -> None:
    try:
        stacks = [each.detach() for each in _weights_of(layer)]
        quantized = (
            FP8Experts.quantize(*stacks) if experts.is_experts(layer) else kind.quantize(matrix_of(layer))
        )
    except torch.OutOfMemoryError:
        raise UnsupportedError(
            f"there is too little memory to quantise {name}. The layers before it are converted: "
            "free some, and call quantize again"
        ) from None
    if isinstance(quantized, FP8Linear | FP8Experts):
        quantized.quantize_x = quantize_x
    quantized.take_place_of(restore(layer))
