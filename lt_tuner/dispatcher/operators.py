"""The dispatcher's functions as operators that torch.compile keeps whole.

An operator dispatches when it runs, on real sizes, so one graph with dynamic shapes finds each M's own plan.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.dispatcher import end_of_k
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.outputs import check_like, check_no_grad
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.arguments import check_tensors
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.call import Function, Tensors, torch_only
from lt_tuner.ops.experts import router


def _trace(
    function: Function, options: tuple[Any, ...], tensors: Tensors, out: torch.Tensor | None
) -> torch.Tensor:
    check_tensors("each " * len(tensors), tensors)
    if out is not None:
        check_no_grad(out, tensors)
    if function.traceable and not all(map(pytorch.is_plain, tensors)):
        result = function.traceable(tensors, *options)  # which their class may know
    elif written := function.written:
        if pytorch.needs_grad(tensors):
            raise UnsupportedError(f"compiled, {function.name} has no gradients: use torch.no_grad()")
        operator = getattr(torch.ops.lt_tuner, function.name)
        result = operator(list(tensors[:written]), list(tensors[written:]), *options)
    else:
        if function.traceable and out is None and (not options or options[-1] is None):  # no out_dtype
            tensors = _autocast(tensors)  # which is off by the time that the graph runs
        name = f"{function.name}_with_grad" if pytorch.needs_grad(tensors) else function.name
        result = getattr(torch.ops.lt_tuner, name)(list(tensors), *options)
    if out is None:
        return result
    check_like(out, result)
    return out.copy_(result)


def _autocast(tensors: Tensors) -> Tensors:
    dtype = pytorch.autocast_dtype(tensors[0].device.type)
    return [
        each.to(dtype) if dtype and each.is_floating_point() and each.dtype != torch.float64 else each
        for each in tensors
    ]


def _run(function: Function, tensors: Tensors, *options: Any) -> torch.Tensor:
    return DISPATCHER.dispatch(function, options, tensors, None).contiguous()


def _in_torch(function: Function, tensors: Tensors, *options: Any) -> torch.Tensor:
    with pytorch.autocast_off(tensors[0].device.type):
        return function.describe(tensors, *options).through_torch(*tensors)


def _guarded(function: Function, tensors: Tensors, *options: Any) -> torch.Tensor:
    with pytorch.autocast_off(tensors[0].device.type):
        return DISPATCHER.dispatch(torch_only(function), options, tensors, None)


def _like_torch(function: Function, tensors: Tensors, *options: Any) -> torch.Tensor:
    result = _in_torch(function, tensors, *options)
    return result.new_empty(result.shape)


def _gradients(
    compute: Callable[..., torch.Tensor],
    gradient: torch.Tensor,
    wanted: Sequence[int],
    tensors: Tensors,
    *options: Any,
) -> list[torch.Tensor]:
    """Returns the gradients of the tensors at the `wanted` places."""
    with pytorch.autograd_on():
        inputs = [each.detach().requires_grad_(place in wanted) for place, each in enumerate(tensors)]
        result = compute(inputs, *options)
        found = torch.autograd.grad(
            result, [inputs[place] for place in wanted], gradient, materialize_grads=True
        )
    return [each.contiguous() for each in found]


def _like_gradients(
    gradient: object, wanted: Sequence[int], tensors: Tensors, *_: object
) -> list[torch.Tensor]:
    return [tensors[place].new_empty(tensors[place].shape) for place in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.options = inputs[1:]


def _may_be_traced(function: Function, tensors: Tensors, *options: Any) -> bool:
    """Whether the compiler may see the backward pass, whose products then escape the split-K probe."""
    if function.fake:
        return False
    call, device = function.describe(tensors, *options), tensors[0].device
    if call.problem is None:  # its sizes are symbolic
        return not end_of_k.is_exposed(device)
    return not (end_of_k.product_is_suspect(call, device) or end_of_k.gradients_are_suspect(call, device))


def _backward(
    function: Function, operator: Callable[..., list[torch.Tensor]], ctx: Any, gradient: torch.Tensor
) -> tuple[Any, ...]:
    tensors, needed = list(ctx.saved_tensors), ctx.needs_input_grad[0]
    is_traced = _may_be_traced(function, tensors, *ctx.options)
    gradients = partial(_gradients, partial(_in_torch, function)) if is_traced else operator
    found = iter(
        gradients(gradient, [place for place, each in enumerate(needed) if each], tensors, *ctx.options)
    )
    return [next(found) if each else None for each in needed], *[None] * len(ctx.options)


def _define(schema: str, run: Callable[..., object], empty: Callable[..., object]) -> Any:
    """Defines an operator without `custom_op`, whose checks cost each call more than a launch does."""
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    _library.impl(name, pytorch.never_compiled(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"lt_tuner::{name}", empty, lib=_library)
    return getattr(torch.ops.lt_tuner, name).default


def _joining(compute: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda written, tensors, *options: compute([*written, *tensors], *options)


def _register(function: Function) -> None:
    name, arguments = function.name, f"Tensor[] tensors, {function.options}".rstrip(", ")
    run, empty = partial(_run, function), function.fake or partial(_like_torch, function)
    if function.written:
        _define(f"{name}(Tensor(a!)[] written, {arguments}) -> Tensor", _joining(run), _joining(empty))
        return
    schema = f"{name}_backward(Tensor gradient, int[] wanted, {arguments}) -> Tensor[]"
    gradients = _define(schema, partial(_gradients, partial(_guarded, function)), _like_gradients)
    # Two operators, so that inference does not pay for autograd's wrapper.
    _define(f"{name}({arguments}) -> Tensor", run, empty)
    with_grad = _define(f"{name}_with_grad({arguments}) -> Tensor", run, empty)
    torch.library.register_autograd(
        with_grad, partial(_backward, function, gradients), setup_context=_save, lib=_library
    )


def _choose_experts(
    logits: torch.Tensor, bias: torch.Tensor | None, *tail: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return router.choose_experts(logits, bias, router.Tail(*tail))


_library = torch.library.Library("lt_tuner", "DEF")
for _function in dict.fromkeys(each for operation in OPERATIONS.values() for each in operation.functions):
    _register(_function)
_define(
    "choose_experts(Tensor logits, Tensor? bias, str scoring, ScalarType score_dtype, int top_k, "
    "bool softmax, float? eps, float scale, ScalarType dtype) -> (Tensor, Tensor)",
    _choose_experts,
    lambda logits, bias, *tail: router.in_torch(logits, bias, router.Tail(*tail)),
)
DISPATCHER.trace = _trace
