"""`torch.compile(backend="lt_tuner")`: Inductor, with a pass that gives its products to the dispatcher."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from lt_tuner.adapters.pytorch import cuda_graph_trees, inductor
from lt_tuner.adapters.pytorch.dynamo import traced_value
from lt_tuner.adapters.pytorch.inductor import compile_fx, config, select_decomp_table
from lt_tuner.dispatcher import operators  # noqa: F401 (the pass calls the operators)
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.plans import warn_once
from lt_tuner.integrations.inductor import hub_kernels
from lt_tuner.integrations.inductor.attention import fuse_attention, sdpa
from lt_tuner.integrations.inductor.guard import guard_products
from lt_tuner.integrations.inductor.launches import find_launches
from lt_tuner.integrations.inductor.nodes import value_of
from lt_tuner.integrations.inductor.rewrite import rewrite
from lt_tuner.integrations.inductor.router import fuse_routers
from lt_tuner.nn import experts_interface
from lt_tuner.problems.spelling import parse_switch

SHOW_VARIABLE = "LT_TUNER_SHOW_FUSIONS"

_FUSION_HOOK = "joint_custom_pre_pass"  # before Inductor pads or merges any product
_GUARD_HOOK = "post_grad_custom_pre_pass"  # after it has padded K, and in the backward graph too


class _Backend:
    __name__ = experts_interface.NAME

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        experts_interface.route_under_backend()  # for later graphs, if transformers has come since
        patches, table = inductor.config_patches(mode, options), None
        values = [node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"]
        with config.patch(patches):
            patches = {**patches, _GUARD_HOOK: _Pass(guard_products, getattr(config, _GUARD_HOOK))}
            if any(isinstance(value, torch.Tensor) and value.grad_fn for value in values):
                warn_once(
                    "this graph needs gradients, so the backend fuses and tunes none of its products. "
                    "For inference, call the model under torch.no_grad() or torch.inference_mode()"
                )
            else:
                _fix_epsilons(module.graph)
                sdpa.mark(module)
                shows = parse_switch(SHOW_VARIABLE, os.environ.get(SHOW_VARIABLE) or "0")
                patches[_FUSION_HOOK] = _Pass(partial(_fuse, shows), getattr(config, _FUSION_HOOK), not shows)
                # Only where needed, since newer versions of torch cache nothing under a table of our own.
                table = _without_mm() if config.coordinate_descent_tuning else None
        return compile_fx(module, inputs, config_patches=patches, decompositions=table)

    def reset(self) -> None:
        """Drops the captured CUDA graphs when `torch.compiler.reset` asks."""
        if trees := cuda_graph_trees():
            trees.reset_cudagraph_trees()


def _without_mm() -> dict[Any, Any]:
    """Inductor's decompositions less `mm`'s, which would turn a GEMV into a sum before the pass sees it."""
    return {op: rule for op, rule in select_decomp_table().items() if op != torch.ops.aten.mm.default}


def _fix_epsilons(graph: Graph) -> None:
    """Keeps each norm's epsilon a number, which `dynamic=True` would turn into a tensor."""
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and traced_value(value) is not None:
            sources = (each for user in node.users for each in (user, *user.all_input_nodes))
            if any(word in str(each.target) for each in sources for word in ("mean", "rms_norm")):
                float(value)  # which guards on it


def _fuse(shows: bool, graph: Graph) -> None:
    attentions = fuse_attention(graph)
    fuse_routers(graph)
    launches = find_launches(graph)
    if len(devices := {value_of(each.results[0]).device for each in launches}) == 1:
        problems = {*attentions, *filter(None, (each.problem for each in launches))}
        DISPATCHER.compile_ahead(problems, *devices)
    if shows and (launches or attentions):
        counts = Counter(
            map(str, [*(each.problem or "a product of unknown size" for each in launches), *attentions])
        )
        products = sum(len(each.singles) for each in launches) + 2 * len(attentions)
        lines = (f"{count:6}  {name}" for name, count in counts.items())
        print(f"lt-tuner: {products} products in {counts.total()} calls", *lines, sep="\n", file=sys.stderr)
    rewrite(graph, launches)


class _Pass(inductor.CustomGraphPass):
    def __init__(self, own: Callable[[Graph], None], earlier: Any, may_be_cached: bool = True) -> None:
        # `earlier` is whatever the user has put on the same hook.
        others = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)
        self._steps, self._may_be_cached = [*others, own], may_be_cached and not others

    def __call__(self, graph: Graph) -> None:
        for each in self._steps:
            each(graph)

    def uuid(self) -> object:
        """The pass's part of Inductor's cache key, or None to turn that cache off so that the pass runs."""
        return inductor.source_hash() if self._may_be_cached else None


BACKEND = _Backend()
hub_kernels.bypass_under(experts_interface.NAME)
experts_interface.route_under_backend()
