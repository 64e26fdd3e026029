"""The pass over vLLM's graphs. It chooses each layer's kernel for a range of batch sizes, and fuses ours."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from lt_tuner.adapters import vllm
from lt_tuner.adapters.pytorch import never_compiled
from lt_tuner.adapters.pytorch.dynamo import symbols_at, traced_value
from lt_tuner.adapters.pytorch.inductor import source_hash
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.integrations.inductor.launches import find_launches
from lt_tuner.integrations.inductor.nodes import (
    CONVERT,
    RESHAPES,
    add_node,
    aten,
    columns_of,
    keeps_rows,
    origin_of,
    readers_of,
    source_of,
    value_of,
)
from lt_tuner.integrations.inductor.rewrite import rewrite
from lt_tuner.integrations.inductor.singles import is_ours
from lt_tuner.integrations.vllm.ahead import PROMPT_SIZES, prepare

# vLLM's result, and the tensors of our own call for it.
_library = torch.library.Library("lt_tuner", "FRAGMENT")
_library.define("either(Tensor theirs, Tensor[] tensors, int most_tokens) -> Tensor")
_library.impl("either", never_compiled(lambda theirs, *_: theirs.clone()), "CompositeExplicitAutograd")
torch.library.register_fake(
    "lt_tuner::either", lambda theirs, *_: theirs.new_empty(theirs.shape), lib=_library
)
EITHER: Any = torch.ops.lt_tuner.either.default


class FusionPass(vllm.InductorPass):  # type: ignore[misc]
    def __init__(self, captured_sizes: Sequence[int], device: torch.device) -> None:
        self._captured_sizes, self._device = sorted(captured_sizes), device

    def __call__(self, graph: Graph) -> None:
        tokens = vllm.compile_range()
        with symbols_at(tokens[-1]):
            _choose_kernels(graph)
            _split_cats(graph)
            _spell_out_norms(graph)
            launches = find_launches(graph, only_ours=True)
            problems = {each.problem for each in launches if each.problem}
        # The largest first, as vLLM captures them.
        sizes = [
            each for each in dict.fromkeys([*self._captured_sizes[::-1], *PROMPT_SIZES]) if each in tokens
        ]
        prepare(DISPATCHER.compile_ahead, problems, sizes, self._device)
        rewrite(graph, launches)

    def uuid(self) -> str:
        return source_hash().hex()


def _choose_kernels(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=EITHER):
        chosen, tensors, most_tokens = node.args
        x, weight, *_ = map(value_of, tensors)
        if traced_value(prod(x.shape[:-1])) <= most_tokens:
            ours: Any = torch.ops.lt_tuner
            call = (ours.linear.default, tensors, None, None)
            chosen = add_node(
                graph, node, *(call if weight.dtype == x.dtype else (ours.w8a16_linear.default, tensors))
            )
        node.replace_all_uses_with(chosen)
    graph.eliminate_dead_code()


def _split_cats(graph: Graph) -> None:
    """Gives the readers of an int4 gate's and up's joined results each its own."""
    for joined in graph.find_nodes(op="call_function", target=aten.cat.default):
        parts, width = source_of(joined), value_of(joined).shape[-1]
        if len(parts) != 2 or not all(
            is_ours(each) and 2 * value_of(each).shape[-1] == width for each in parts
        ):
            continue
        halves = dict(zip((range(width // 2), range(width // 2, width)), parts, strict=True))
        views = [each for each in joined.users if each.target in RESHAPES and keeps_rows(each)]
        for node in list[Node](graph.nodes):
            whole: Any
            whole, columns = columns_of(node) or (None, range(0))
            if (part := halves.get(columns)) and whole in (joined, *views):
                shape = [*whole.args[1][:-1], width // 2] if whole in views else None
                node.replace_all_uses_with(
                    add_node(graph, node, aten.view.default, part, shape) if shape else part
                )
    graph.eliminate_dead_code()


def _spell_out_norms(graph: Graph) -> None:
    """Spells out each norm of a residual's sum that lies between our products, which can then take both.

    After an all-reduce, the sum needs a launch anyway, and vLLM fuses the norm into that.
    """
    for node in graph.find_nodes(op="call_function", target=vllm.FUSED_ADD_RMS_NORM):
        x, residual, *norm = node.args
        results = {user.args[1]: user for user in node.users}
        if value_of(x).dtype == value_of(residual).dtype and _lies_between(node, [x], norm, results.get(0)):
            total = add_node(graph, node, aten.add.Tensor, x, residual)
            results[0].replace_all_uses_with(_norm(node, total, *norm[:2]))
            if 1 in results:
                results[1].replace_all_uses_with(total)
    for node in graph.find_nodes(op="call_function", target=vllm.RMS_NORM):
        total, *norm = node.args
        if total.target == aten.add.Tensor and _lies_between(node, total.all_input_nodes, norm, node):
            node.replace_all_uses_with(_norm(node, total, *norm[:2]))
    graph.eliminate_dead_code()


def _lies_between(node: Node, terms: Sequence[Node], norm: Sequence[Any], result: Node | None) -> bool:
    weight, _, *variance_size = norm
    if result is None or weight is None or any(variance_size) or node.kwargs:
        return False
    return any(is_ours(origin_of(each)) for each in terms) and all(map(is_ours, readers_of(result)))


def _norm(before: Node, x: Node, weight: Node, eps: float) -> Node:
    add = partial(add_node, before.graph, before)
    wide = add(CONVERT, x, torch.float32)
    mean_square = add(aten.mean.dim, add(aten.pow.Tensor_Scalar, wide, 2), [-1], True)
    normalised = add(aten.mul.Tensor, wide, add(aten.rsqrt.default, add(aten.add.Tensor, mean_square, eps)))
    return add(CONVERT, add(aten.mul.Tensor, normalised, weight), value_of(x).dtype)
