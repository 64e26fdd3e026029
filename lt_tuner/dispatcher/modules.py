"""`lt_tuner.accelerate` and `lt_tuner.restore`.

A layer only changes class, to a subclass of the same name, so all that it holds stays where it was.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from operator import setitem
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from lt_tuner import dispatcher
from lt_tuner.dispatcher.call import Describe
from lt_tuner.dispatcher.matmul_calls import describe_affine, describe_linear
from lt_tuner.dispatcher.shortcuts import NO_SHORTCUT, Shortcut
from lt_tuner.errors import InputError, LtTunerWarning

Model = TypeVar("Model", bound=nn.Module)

_STOCK = "_lt_tuner_stock"
_LAST = "_lt_tuner_last"  # the shortcut that the layer took last, which saves the dispatcher's lookup


class _Routing(NamedTuple):
    forward: Callable[..., torch.Tensor]
    describe: Describe
    options: tuple[Any, ...]


def accelerate(model: Model) -> Model:
    """Routes the model's `nn.Linear` and transformers `Conv1D` layers through the dispatcher, in place."""
    routed = 0
    for layer in _layers(model):
        if _routing(_class_of(layer)):
            _set_class(layer, _routed(_class_of(layer)))
        # A hook that has wrapped `forward` keeps calling the one that it found.
        routed += _STOCK in vars(_class_of(layer)) and "forward" not in vars(layer)
    if not routed:
        message = (
            f"{type(model).__name__} has no plain nn.Linear or Conv1D to route; see lt_tuner.route_torch"
        )
        warnings.warn(message, LtTunerWarning, stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`."""
    for layer in _layers(model):
        if stock := vars(_class_of(layer)).get(_STOCK):
            _set_class(layer, stock)
            vars(layer).pop(_LAST, None)
    return model


def _forward(self: Any, input: torch.Tensor) -> torch.Tensor:
    """Between a model's other calls the CPU's caches are cold, and each step here costs severalfold."""
    try:
        # `self.weight` goes through Module.__getattr__, which takes about as long as the guard.
        weight, bias = self._parameters["weight"], self._parameters["bias"]
    except KeyError:  # pruned or parametrised
        weight, bias = self.weight, self.bias
    tensors = (input, weight) if bias is None else (input, weight, bias)
    keep = None
    if not is_dynamo_compiling():
        last: Shortcut = self._lt_tuner_last
        try:
            as_before = last.matches(*tensors)
        except TypeError:  # the layer has gained or lost its bias
            as_before = False
        if as_before:
            last.tally.count += 1
            return last.run(*tensors)
        keep = partial(setitem, vars(self), _LAST)
    describe, options = self._lt_tuner_call
    return dispatcher._router.dispatch(describe, options, tensors, None, keep)


def _conv1d_forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    return _forward(self, x)


def _layers(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        hint = "; for a pipeline, pass its .model" if hasattr(model, "model") else ""
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    return list(model.modules())


def _routing(stock: type[nn.Module]) -> _Routing | None:
    """A subclass with a `forward` of its own, as a quantised layer has, is left alone."""
    if issubclass(stock, nn.modules.lazy.LazyModuleMixin):  # which sets its own class on its first call
        return None
    if stock.forward is nn.Linear.forward:
        return _Routing(_forward, describe_linear, (None, None))
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    is_conv1d = conv1d and stock.forward is conv1d.forward
    return _Routing(_conv1d_forward, describe_affine, ()) if is_conv1d else None


@cache
def _routed(stock: type) -> type[nn.Module]:
    routing = _routing(stock)
    assert routing is not None
    members = {
        "forward": routing.forward,
        "__module__": stock.__module__,  # by which torch.fx knows a leaf
        "__qualname__": stock.__qualname__,
        "__reduce_ex__": lambda self, protocol: (_new_routed, (stock,), _state(self)),
        "_lt_tuner_call": (routing.describe, routing.options),
        _LAST: NO_SHORTCUT,
        _STOCK: stock,
    }
    return type(stock.__name__, (stock,), members)


def _state(layer: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in layer.__getstate__().items() if name != _LAST}


def _new_routed(stock: type) -> nn.Module:
    """Pickles name this function, so it keeps its name and place."""
    return object.__new__(_routed(stock))


def _class_of(layer: nn.Module) -> type:
    """A parametrised layer has a class to itself, whose base torch goes back to afterwards."""
    return type(layer).__bases__[0] if is_parametrized(layer) else type(layer)


def _set_class(layer: nn.Module, kind: type[nn.Module]) -> None:
    if is_parametrized(layer):
        type(layer).__bases__ = (kind,)
    else:
        layer.__class__ = kind
