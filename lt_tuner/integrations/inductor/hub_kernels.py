"""Has Dynamo trace a norm's or an activation's own `forward`, where `kernels` has bound a Hub kernel.

Such a kernel is opaque in a graph, and stands for the `forward` that it replaces. The model is not changed,
so eager calls and other backends still run the kernel.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from lt_tuner.adapters.pytorch import TorchDispatchMode, dynamo, tree_leaves, tree_map_only
from lt_tuner.adapters.pytorch.dynamo import InstructionTranslatorBase, TensorVariable, UserFunctionVariable
from lt_tuner.integrations.inductor.nodes import aten

_REDUCTIONS = (aten.mean, aten.sum, aten.linalg_vector_norm, aten._fused_rms_norm)
_COPIES = (aten._to_copy, aten._unsafe_view, aten.cat, aten.stack, aten.repeat)


def bypass_under(backend: str) -> None:
    """Hooks the place where Dynamo inlines calls, since a backend sees neither the model nor the trace."""
    stock = InstructionTranslatorBase.inline_user_function_return

    @wraps(stock)
    def inline(tx: Any, fn: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if args and _is_kernel(fn) and dynamo.current_backend() == backend:
            fn, args = _own_call(args, kwargs) or (fn, args)
        return stock(tx, fn, args, kwargs, *rest, **options)

    InstructionTranslatorBase.inline_user_function_return = inline  # type: ignore[method-assign, assignment]


def _is_kernel(called: Any) -> bool:
    """Whether the function is a Hub kernel. Any other replaced `forward` may compute something else."""
    if not isinstance(called, UserFunctionVariable) or not (kernels := sys.modules.get("kernels")):
        return False
    # A program may have a module of its own by that name.
    namespace = getattr(getattr(kernels, "replace_kernel_forward_from_hub", None), "__globals__", {})
    return any(called.fn is layer.forward for layer in namespace.get("_CACHED_LAYER", {}).values())


def _own_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Sequence[Any]] | None:
    """The function and arguments to trace in the kernel's place. The first of `args` is the module."""
    module = getattr(args[0].realize(), "value", None)
    if not (isinstance(module, nn.Module) and hasattr(module, "kernel_layer_name")) or any(module.children()):
        return None
    forward = type(module).forward
    # `kernels` makes a module of a function, and that module's `forward` would call the kernel again.
    is_function = forward.__module__.startswith("kernels.")
    own = inspect.getclosurevars(forward).nonlocals.get("func") if is_function else forward
    # transformers wraps those that choose among other packages' kernels, and those that have no body.
    if not inspect.isfunction(own) or hasattr(own, "__wrapped__"):
        return None
    if not _is_worth_tracing(own if is_function else partial(own, module), module, args[1:], kwargs):
        return None
    return UserFunctionVariable(own), args[is_function:]


def _is_worth_tracing(
    own: Callable[..., Any], module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether `own` needs no gradients and only works along rows. A scan or attention keeps its kernel."""
    try:
        given, named = [_example(each) for each in args], {key: _example(kwargs[key]) for key in kwargs}
        inputs = tree_leaves((given, named, list(module.parameters())))
        if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs):
            return False
        with torch.inference_mode(False), torch.no_grad(), _RowwiseOnMeta():
            return own(*given, **named) is not None
    except Exception:  # whatever the module's code raises, the kernel is still right
        return False


def _example(variable: Any) -> Any:
    if not isinstance(variable := variable.realize(), TensorVariable):
        return variable.as_python_constant()
    value = variable.as_proxy().node.meta["example_value"]
    shape = list(map(dynamo.traced_value, value.shape))
    return torch.empty(shape, dtype=value.dtype, device="meta", requires_grad=value.requires_grad)


class _RowwiseOnMeta(TorchDispatchMode):
    """Runs operators on meta tensors, and raises at any that a norm, a GLU or RoPE would not use."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_listed = func.overloadpacket in (*_REDUCTIONS, *_COPIES)
        if not (is_listed or func.is_view or torch.Tag.pointwise in func.tags):
            raise NotImplementedError(func)
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs or {}))
        return func(*args, **kwargs)
