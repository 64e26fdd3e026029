"""`lt_tuner.accelerate` and `lt_tuner.restore`.

A layer only changes class, to a subclass of the same name, so all that it holds stays where it was.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import setitem
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import TorchFunctionMode

from lt_tuner.adapters.huggingface import conv1d, is_experts
from lt_tuner.adapters.pytorch import is_plain
from lt_tuner.dispatcher.core import AFFINE_CALL, DISPATCHER, LINEAR_CALL
from lt_tuner.dispatcher.fast_path import NO_FAST_PATH, FastPath
from lt_tuner.nn import compressed_tensors, experts, experts_interface, foreign
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.survey import is_a_product, layers_of, multiplied_by_owners, routers_in, warn_of

_ADVICE = "; see lt_tuner.route_torch"
Model = TypeVar("Model", bound=nn.Module)

_STOCK = "_lt_tuner_stock"
_LAST = "_lt_tuner_last"  # the fast path that the layer took last, which saves the dispatcher's lookup


def accelerate(model: Model) -> Model:
    """Routes `nn.Linear`, and transformers' `Conv1D`, FP8, NVFP4, experts and routers, in place.

    An `LtTunerWarning` names those that were left alone, and why.
    """
    layers, left_alone = layers_of(model), defaultdict[str, list[str]](list)
    unused = multiplied_by_owners(layers)
    compressed_tensors.route(layers.values())
    for router in routers_in(layers).values():
        if _STOCK not in vars(_class_of(router)):
            _set_class(router, _routed(_class_of(router)))
    for name, layer in layers.items():
        if is_experts(layer):
            reason = experts.plain_obstacle(layer) or experts.other_formula(layer)
            (experts_interface.restore if reason else experts_interface.route)(layer)
            left_alone[reason].append(name)
            continue
        if _forward_for(_class_of(layer)) and not (
            foreign.obstacle(layer) or compressed_tensors.is_quantized(layer)
        ):
            _set_class(layer, _routed(_class_of(layer)))
        if is_a_product(layer):
            left_alone[unused.get(layer) or _obstacle(layer)].append(name)
    total, title = sum(map(len, left_alone.values())), type(model).__name__
    routed = len(left_alone.pop("", ()))
    if not total:
        warn_of({}, f"{title} has no plain nn.Linear or Conv1D to route", title, _ADVICE)
    elif left_alone:
        warn_of(left_alone, f"{routed} of {title}'s {total} linear layers are routed", title, _ADVICE)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`."""
    for layer in layers_of(model).values():
        compressed_tensors.restore(layer)
        experts_interface.restore(layer)
        if stock := vars(_class_of(layer)).get(_STOCK):
            _set_class(layer, stock)
            vars(layer).pop(_LAST, None)
    return model


def stock_class(layer: nn.Module) -> type:
    """Returns the class that the layer had before any `accelerate`."""
    return vars(type(layer)).get(_STOCK, type(layer))  # type: ignore[no-any-return]


def _forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    # Between a model's other calls the CPU's caches are cold, and each step here costs severalfold.
    try:
        # `self.weight` goes through Module.__getattr__, which takes about as long as the guard.
        weight, bias = self._parameters[self._lt_tuner_weight], self._parameters["bias"]
    except KeyError:  # pruned, parametrised or computed
        weight, bias = self.weight, self.bias
    tensors = (input, weight) if bias is None else (input, weight, bias)
    keep = None
    if not is_dynamo_compiling():
        last: FastPath = self._lt_tuner_last
        try:
            as_before = last.matches(*tensors)
        except TypeError:  # the layer has gained or lost its bias
            as_before = False
        if as_before:
            return last.run(*tensors)
        keep = partial(setitem, vars(self), _LAST)
    if not isinstance(input, torch.Tensor):  # such as torch.fx's proxy
        return self._lt_tuner_stock.forward(self, input)  # type: ignore[no-any-return]
    function, options = self._lt_tuner_call
    return DISPATCHER.dispatch(function, options, tensors, None, keep)


def _conv1d_forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    return _forward(self, x)


class _LinearIsOurs(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs:
            return DISPATCHER.dispatch(*LINEAR_CALL, [each for each in args if each is not None], None)
        return func(*args, **kwargs or {})


def _router_forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
    # Each model's router has a `forward` of its own, with one `F.linear` among its steps.
    with _LinearIsOurs():
        return self._lt_tuner_stock.forward(self, *arguments, **keywords)


# A bound method is pickled by its name.
_forward.__name__ = _conv1d_forward.__name__ = _router_forward.__name__ = "forward"


def _obstacle(layer: nn.Module) -> str:
    """Says why the layer's product does not reach a plan, or else is empty."""
    if isinstance(layer, QuantizedModule) or compressed_tensors.is_routed(layer):
        return ""
    if compressed_tensors.is_quantized(layer):
        return "compressed-tensors has decompressed the model, or must do so for another format"
    if reason := foreign.obstacle(layer):
        return reason
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy and has not run yet"
    if _STOCK not in vars(_class_of(layer)):
        return f"{type(layer).__name__} has a forward of its own"
    if "forward" in vars(layer) and not any(_kept_forwards(layer, type(layer).forward)):
        return "something has replaced its forward"
    weight = layer._parameters.get("weight")
    # transformers' tensor parallelism wraps `forward`, and gives it the local shard.
    is_unwrapped = "forward" in vars(layer) and hasattr(weight, "to_local")
    if weight is not None and not (is_plain(weight) or is_unwrapped):
        return f"its weight's class, {type(weight).__name__}, has a product of its own"
    return ""


def _kept_forwards(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[Callable[[Any], None]]:
    """Yields a setter for each place where a hook keeps the bound `forward` that it found.

    That is an attribute under accelerate's `device_map`, and a closure under tensor parallelism.
    """
    places: list[tuple[Any, Callable[[Any], None]]] = [
        (value, partial(setitem, vars(layer), name)) for name, value in vars(layer).items()
    ]
    seen = set()
    for value, put in places:
        function = value.func if isinstance(value, partial) else value
        if isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is forward:
            yield put
        elif isinstance(function, FunctionType | MethodType) and id(function) not in seen:
            seen.add(id(function))
            for cell in getattr(function, "__closure__", None) or ():
                with suppress(ValueError):  # an empty cell
                    places.append((cell.cell_contents, partial(setattr, cell, "cell_contents")))


def _forward_for(stock: type[nn.Module]) -> Callable[..., torch.Tensor] | None:
    """Returns our forward for a class of linear layer, or None if the class has a `forward` of its own."""
    if issubclass(stock, nn.modules.lazy.LazyModuleMixin):  # which sets its own class on its first call
        return None
    if stock.forward is nn.Linear.forward:
        return _forward
    return _conv1d_forward if conv1d() and stock.forward is conv1d().forward else foreign.forward_for(stock)


@cache
def _routed(stock: type) -> type[nn.Module]:
    forward = _forward_for(stock) or _router_forward
    members = {
        "forward": forward,
        "__module__": stock.__module__,  # by which torch.fx knows a leaf
        "__qualname__": stock.__qualname__,
        "__reduce_ex__": lambda self, protocol: (_new_routed, (stock,), _state(self)),
        "_lt_tuner_call": AFFINE_CALL if forward is _conv1d_forward else LINEAR_CALL,
        "_lt_tuner_weight": "" if _computes_attributes(stock) else "weight",  # its name in `_parameters`
        _LAST: NO_FAST_PATH,
        _STOCK: stock,
    }
    return type(stock.__name__, (stock,), members)


def _computes_attributes(stock: type) -> bool:
    lookups = ("__getattr__", "__getattribute__")
    overrides = any(getattr(stock, name) is not getattr(nn.Module, name) for name in lookups)
    return overrides or hasattr(stock, "weight") or hasattr(stock, "bias")


def _state(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in layer.__getstate__().items() if name != _LAST}


def _new_routed(stock: type) -> nn.Module:
    return object.__new__(_routed(stock))


_new_routed.__module__ = "lt_tuner"  # where pickles look for it


def _class_of(layer: nn.Module) -> type:
    """Returns the layer's class, or if it is parametrised, the one that torch goes back to afterwards."""
    return type(layer).__bases__[0] if is_parametrized(layer) else type(layer)


def _set_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    for put in list(_kept_forwards(layer, type(layer).forward)):
        put(MethodType(kind.forward, layer))
    if is_parametrized(layer):
        type(layer).__bases__ = (kind,)
    else:
        layer.__class__ = kind
