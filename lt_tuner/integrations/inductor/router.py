"""Gives a layer of experts its ids and weights from one launch, where the graph shows how they are chosen.

torch leaves the order of a tie's winners open, so only that layer may read the ids.
"""

from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from lt_tuner.adapters.pytorch.dynamo import OpOverload, equal
from lt_tuner.cuda.nvrtc import OLDEST
from lt_tuner.formats.spec import HALVES
from lt_tuner.integrations.inductor.nodes import (
    CONVERT,
    add_node,
    aten,
    is_tensor,
    readers_of,
    same_as,
    source_of,
    value_of,
)
from lt_tuner.integrations.inductor.softmax import exact, reduces, softmax_input
from lt_tuner.ops.experts.call import FUNCTIONS
from lt_tuner.ops.experts.router import MOST_EXPERTS, MOST_TOP_K, Tail

_LAYERS = [f"lt_tuner::{name}" for name in FUNCTIONS]
_FLOATS = (*HALVES, torch.float32)


def fuse_routers(graph: Graph) -> None:
    for layer in list(graph.nodes):
        if not (isinstance(layer.target, OpOverload) and layer.target.name() in _LAYERS):
            continue
        tensors, _, formats, *_ = layer.args
        at = 1 + (len(formats.split()) or 2)
        if found := _tail_at(tensors[at], tensors[at + 1], layer):
            logits, bias, tail = found
            both = add_node(graph, layer, torch.ops.lt_tuner.choose_experts.default, logits, bias, *tail)
            chosen = [add_node(graph, layer, getitem, both, index) for index in range(2)]
            layer.update_arg(0, [*tensors[:at], *chosen, *tensors[at + 2 :]])
            graph.eliminate_dead_code()


def _tail_at(ids: Node, weights: Node, layer: Node) -> tuple[Node, Node | None, Tail] | None:
    """Returns the logits, any bias and what is done to them."""
    ids, dtype = same_as(ids), value_of(weights).dtype
    if not (top := _top_k_of(ids, 1)) or dtype not in _FLOATS:
        return None
    chosen, scale = exact(weights), 1.0
    if chosen.target == aten.mul.Tensor and type(chosen.args[1]) in (int, float):
        chosen, scale = exact(source_of(chosen)), float(value_of(chosen.args[1]))
    before = softmax_input(chosen)
    chosen, eps = (before, None) if before else _undivided(chosen)
    if not (scored := _scores_of(chosen, top, ids)) or not {layer, chosen}.issuperset(readers_of(ids)):
        return None
    scores, bias = scored
    logits, scoring = _logits_of(scores)
    return (
        logits,
        bias,
        Tail(scoring, value_of(scores).dtype, value_of(top.args[1]), bool(before), eps, scale, dtype),
    )


def _top_k_of(node: Node, index: int) -> Node | None:
    """Returns the `topk` whose result the node is, if the kernel can choose so."""
    if (
        node.target is not getitem
        or node.args[1] != index
        or (top := source_of(node)).target != aten.topk.default
    ):
        return None
    given = list[Any](top.args)
    scores, count, dim, largest, _ = given + [-1, True, True][len(given) - 2 :]
    value = value_of(scores)
    is_usual = not top.kwargs and value.dim() == 2 and dim in (-1, 1) and largest and value.dtype in _FLOATS
    fits = (
        is_usual
        and type(count) is int
        and type(value.shape[1]) is int
        and 0 < count <= MOST_TOP_K
        and value.shape[1] <= MOST_EXPERTS
    )
    return (
        top
        if fits and not (value.is_cuda and torch.cuda.get_device_capability(value.device) < OLDEST)
        else None
    )


def _undivided(node: Node) -> tuple[Node, float | None]:
    """Returns the weights before any division by their sum and an eps, and that eps."""
    if node.target != aten.div.Tensor or not is_tensor(divisor := node.args[1]):
        return node, None
    total: Any = exact(divisor)  # type: ignore[arg-type]
    eps = 0.0
    if total.target == aten.add.Tensor and not total.kwargs and type(total.args[1]) in (int, float):
        total, eps = exact(source_of(total)), float(total.args[1])
    return (
        (exact(source_of(node)), eps)
        if reduces(total, source_of(node), aten.sum.dim_IntList)
        else (node, None)
    )


def _scores_of(chosen: Node, top: Node, ids: Node) -> tuple[Node, Node | None] | None:
    """Returns the scores that the chosen values come from, and any bias that only the choice has."""
    choice = same_as(source_of(top))
    if _top_k_of(chosen, 0) is top:
        return choice, None
    arguments: Any = chosen.args
    if (
        chosen.target != aten.gather.default
        or arguments[1] not in (-1, 1)
        or same_as(arguments[2]) is not ids
    ):
        return None
    if (scores := same_as(arguments[0])) is choice:
        return scores, None
    terms: Any = choice.args
    if (
        choice.target != aten.add.Tensor
        or choice.kwargs
        or not all(map(is_tensor, terms))
        or same_as(terms[0]) is not scores
    ):
        return None
    bias, wanted = value_of(terms[1]), value_of(choice)
    is_plain = bias.dtype == wanted.dtype == torch.float32 and equal(bias.shape, wanted.shape[1:])
    return (scores, terms[1]) if is_plain and equal(value_of(scores).shape, wanted.shape) else None


def _logits_of(scores: Node) -> tuple[Node, str]:
    """Returns what the scores are a softmax or a sigmoid of. Rounding decides ties, so none may be lost."""
    unrounded = (
        same_as(source_of(scores))
        if scores.target == CONVERT and value_of(source_of(scores)).dtype == torch.float32
        else scores
    )
    if unrounded.target == aten.sigmoid.default:
        given, scoring = source_of(unrounded), "sigmoid"
    elif softmax_input(unrounded) and (shifted := source_of(source_of(unrounded))).target == aten.sub.Tensor:
        given, scoring = source_of(shifted), "softmax"
    else:
        return scores, "none"
    given = same_as(given)
    is_widened = (
        given.target == CONVERT
        and value_of(given).dtype == torch.float32
        and value_of(source_of(given)).dtype in HALVES
    )
    return (
        (source_of(given) if is_widened else given, scoring)
        if value_of(given).dtype in _FLOATS
        else (scores, "none")
    )
