"""`lt_tuner.accelerate` and `lt_tuner.restore`.

A layer only changes class, to a subclass of the same name, so all that it holds stays where it was.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from lt_tuner import dispatcher
from lt_tuner.dispatcher.matmul_calls import describe_affine, describe_linear
from lt_tuner.errors import InputError, LtTunerWarning

Model = TypeVar("Model", bound=nn.Module)
Forward = Callable[..., torch.Tensor]

_STOCK = "_lt_tuner_stock"


def accelerate(model: Model) -> Model:
    """Routes the model's `nn.Linear` and transformers `Conv1D` layers through the dispatcher, in place."""
    routed = 0
    for layer in _layers(model):
        if _routed_forward(_class_of(layer)):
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
    return model


def _linear(self: Any, input: torch.Tensor) -> torch.Tensor:
    try:
        # `self.weight` goes through Module.__getattr__, which takes about as long as the dispatcher's lookup.
        weight, bias = self._parameters["weight"], self._parameters["bias"]
    except KeyError:  # pruned or parametrised
        weight, bias = self.weight, self.bias
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return dispatcher._router.dispatch(describe_linear, (None, None), tensors, None)


def _conv1d(self: Any, x: torch.Tensor) -> torch.Tensor:
    try:
        tensors = (x, self._parameters["weight"], self._parameters["bias"])
    except KeyError:
        tensors = (x, self.weight, self.bias)
    return dispatcher._router.dispatch(describe_affine, (), tensors, None)


def _layers(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        hint = "; for a pipeline, pass its .model" if hasattr(model, "model") else ""
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}{hint}")
    return list(model.modules())


def _routed_forward(stock: type[nn.Module]) -> Forward | None:
    """A subclass with a `forward` of its own, as a quantised layer has, is left alone."""
    if issubclass(stock, nn.modules.lazy.LazyModuleMixin):  # which sets its own class on its first call
        return None
    if stock.forward is nn.Linear.forward:
        return _linear
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return _conv1d if conv1d and stock.forward is conv1d.forward else None


@cache
def _routed(stock: type) -> type[nn.Module]:
    members = {
        "forward": _routed_forward(stock),
        "__module__": stock.__module__,  # by which torch.fx knows a leaf
        "__qualname__": stock.__qualname__,
        "__reduce_ex__": lambda self, protocol: (_new_routed, (stock,), self.__getstate__()),
        _STOCK: stock,
    }
    return type(stock.__name__, (stock,), members)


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
