"""Our entries in transformers' `ExpertsInterface`, for `accelerate` and for the compiler's backend."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from lt_tuner import dispatcher
from lt_tuner.adapters.huggingface import ExpertsConfig, experts_interface
from lt_tuner.adapters.pytorch import needs_grad
from lt_tuner.dispatcher.plans import warn_once
from lt_tuner.formats.spec import HALVES
from lt_tuner.nn import experts

NAME = "lt_tuner"
_TRACEABLE = ("grouped_mm", "batched_mm", "auto")
_SCALARS = frozenset((bool, int, float, str, type(None)))


class RoutedConfig(ExpertsConfig):
    __module__ = "lt_tuner"
    # The layer's settings when its formula was last tried, and whether that was not ours.
    tried: list[object] | None = None
    has_other_formula = False

    def __init__(self, stock: Any) -> None:
        super().__init__(stock, NAME, _forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return RoutedConfig, (self.stock,)


def route(layer: Any) -> None:
    if not is_routed(layer):
        layer.config = RoutedConfig(layer.config)
    layer.config.tried, layer.config.has_other_formula = _settings(layer), False


def restore(layer: Any) -> None:
    if is_routed(layer):
        layer.config = layer.config.stock


def is_routed(layer: nn.Module) -> bool:
    return isinstance(vars(layer).get("config"), RoutedConfig)


def route_under_backend() -> None:
    """Makes transformers' implementations call ours while they are traced for our backend."""
    if "transformers" in sys.modules:
        _wrap_implementations()


@cache
def _wrap_implementations() -> None:
    try:
        interface = experts_interface()
    except ImportError:  # before version 5
        return
    for name, stock in interface().items():
        if name in _TRACEABLE:
            interface.register(name, _unless_ours_compiles(stock))


def _unless_ours_compiles(stock: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    # A backend sees only the finished graph, so the implementation must ask who is tracing it.
    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def is_ours(obstacle: str) -> bool:
        from lt_tuner.adapters.pytorch.dynamo import current_backend

        if (is_named := current_backend() == NAME) and obstacle:
            warn_once(f"the backend leaves a layer to transformers, since {obstacle}")
        return is_named and not obstacle

    def forward(self: Any, *arguments: torch.Tensor, **keywords: torch.Tensor) -> torch.Tensor:
        is_candidate = is_dynamo_compiling() and len(arguments) == 3 and not _trains(self, *arguments)
        if is_candidate and is_ours(experts.plain_obstacle(self)):
            return _multiply(self, *arguments)
        return stock(self, *arguments, **keywords)

    return forward


def _forward(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    arguments = hidden_states, top_k_index, top_k_weights
    config, is_fp8 = self.config, experts.is_fp8(self)
    # The model may have changed its settings or its type since.
    if not is_dynamo_compiling() and (settings := _settings(self)) != config.tried:
        config.tried, config.has_other_formula = settings, bool(experts.other_formula(self))
    is_taken = not (config.has_other_formula or experts.plain_obstacle(self))
    if is_taken and (is_fp8 or not _trains(self, *arguments)):
        return _multiply(self, *arguments)
    return config.stock_forward(self, is_fp8)(self, *arguments)


def _settings(layer: Any) -> list[object]:
    return [each for each in vars(layer).values() if type(each) in _SCALARS]


def _trains(layer: Any, *arguments: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and needs_grad((*arguments, *layer.parameters()))


def _multiply(layer: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    gate_up, down = layer.gate_up_proj, layer.down_proj
    if experts.is_fp8(layer):
        gate_up = dispatcher.FP8Weight(gate_up, layer.gate_up_proj_scale_inv)
        down = dispatcher.FP8Weight(down, layer.down_proj_scale_inv)
        dtype = x.dtype if x.dtype in HALVES else torch.bfloat16
    else:
        dtype = gate_up.dtype
    glu = str(experts.glu_of(layer))
    return dispatcher.experts(x.to(dtype), gate_up, down, ids, weights, activation=glu).to(x.dtype)
