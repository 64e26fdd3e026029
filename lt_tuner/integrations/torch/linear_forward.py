"""`nn.Linear.forward` under `route_torch`.

A kernel written in Python costs each product about 10 us, which is more than a plan saves an eager model.
So the usual call goes to the dispatcher before it enters torch's.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from lt_tuner.adapters.pytorch import has_function_modes, needs_grad, needs_only_a_kernel, stock_linear
from lt_tuner.dispatcher import bypass
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.fast_path import NO_FAST_PATH, FastPath
from lt_tuner.ops.matmul.call import LINEAR

_MOST_SHAPES = 4096
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_ROUTED_LINEAR = replace(LINEAR, describe=lambda *call: replace(LINEAR.describe(*call), is_routed=True))


def replace_forward() -> Callable[[], None]:
    """Replaces `nn.Linear.forward`, and returns a function that restores it."""
    stock = nn.Linear.forward
    if getattr(stock, "__globals__", None) is not vars(nn.modules.linear):  # another library has replaced it
        return lambda: None
    fast_paths: dict[object, FastPath] = {}  # those of usual calls; layers must stay picklable

    def keep(shapes: object, fast_path: FastPath) -> None:
        if len(fast_paths) >= _MOST_SHAPES:
            fast_paths.clear()
        fast_paths[shapes] = fast_path

    @wraps(stock)  # by which TorchScript finds the stock source, whose names it looks up here
    def forward(self: Any, input: Tensor) -> Tensor:
        if is_dynamo_compiling() or type(self) is not nn.Linear or type(input) is not Tensor:
            return stock(self, input)
        if has_function_modes() or F.linear is not stock_linear:
            return stock(self, input)
        try:
            parameters: Any = self._parameters
            weight, bias = parameters["weight"], parameters["bias"]
            shapes = input.shape, weight.shape, bias is None
            fast_path = fast_paths.get(shapes, NO_FAST_PATH)
        except (AttributeError, KeyError, RuntimeError, TypeError):  # a computed weight, or no fixed sizes
            pass
        else:
            tensors: Any = (input, weight) if bias is None else (input, weight, bias)
            if fast_path.matches(*tensors) and not (torch.is_grad_enabled() and needs_grad(tensors)):
                return fast_path.run(*tensors)
            if _is_usual(tensors):
                return DISPATCHER.dispatch(_ROUTED_LINEAR, (None, None), tensors, None, partial(keep, shapes))
        return stock(self, input)

    def undo() -> None:
        fast_paths.clear()  # hooks may have kept a bound `forward`
        if nn.Linear.forward is forward:
            nn.Linear.forward = stock  # type: ignore[method-assign]

    nn.Linear.forward = forward  # type: ignore[method-assign]
    return undo


def _is_usual(tensors: tuple[Tensor, ...]) -> bool:
    """Whether the operands can go straight to the dispatcher. torch converts or copies any others first."""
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
