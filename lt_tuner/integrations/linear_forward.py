"""`nn.Linear.forward` under `route_torch`.

A kernel written in Python costs each product about 10 us, which is more than a plan saves an eager model.
So the usual call goes to the dispatcher before it enters torch's.
"""

from collections.abc import Callable
from functools import partial, wraps
from operator import setitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lt_tuner.cuda.torch_state import has_function_modes, needs_grad, needs_only_a_kernel
from lt_tuner.ops.matmul.call import LINEAR
from lt_tuner.routing import bypass
from lt_tuner.routing.fast_path import NO_FAST_PATH, FastPath
from lt_tuner.routing.router import ROUTER

_TORCHS_LINEAR = torch._C._nn.linear
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def replace_forward() -> Callable[[], None]:
    """Returns what undoes it."""
    stock = nn.Linear.forward
    if stock.__globals__ is not vars(nn.modules.linear):  # another library has replaced it
        return lambda: None
    # By the layer's id, and not on the layer, which must stay picklable. A reused id fails the guard.
    last: dict[int, FastPath] = {}

    @wraps(stock)  # by which TorchScript finds the stock source, whose names it looks up here
    def forward(self: Any, input: Tensor) -> Tensor:
        if is_dynamo_compiling() or type(self) is not nn.Linear:
            return stock(self, input)
        try:
            weight, bias = self._parameters["weight"], self._parameters["bias"]
            tensors: Any = (input, weight) if bias is None else (input, weight, bias)
            fast_path = last.get(id(self), NO_FAST_PATH)
            as_before = fast_path.matches(*tensors)
        except (KeyError, TypeError):  # pruned or computed, or it has gained or lost its bias
            last.pop(id(self), None)
            return stock(self, input)
        if F.linear is _TORCHS_LINEAR and not has_function_modes():
            if as_before and not (torch.is_grad_enabled() and needs_grad(tensors)):
                return fast_path.run(*tensors)
            if _is_usual(tensors):
                return ROUTER.dispatch(LINEAR, (None, None), tensors, None, partial(setitem, last, id(self)))
        return stock(self, input)

    def undo() -> None:
        last.clear()  # hooks may have kept a bound `forward`
        if nn.Linear.forward is forward:
            nn.Linear.forward = stock  # type: ignore[method-assign]

    nn.Linear.forward = forward  # type: ignore[method-assign]
    return undo


def _is_usual(tensors: tuple[Tensor, ...]) -> bool:
    """Any other call is routed where torch has converted, folded or copied its operands."""
    return (
        needs_only_a_kernel(tensors)
        and tensors[0].dim() > 1
        and all(
            each.device.type in bypass.replaced
            and each.dtype is tensors[0].dtype in _FLOATS
            and each.is_contiguous()
            for each in tensors
        )
    )
