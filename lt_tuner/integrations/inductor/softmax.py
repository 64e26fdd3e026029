"""Recognises a softmax along the last dimension, as Inductor spells it."""

from operator import getitem
from typing import Any

from torch.fx import Node

from lt_tuner.integrations.inductor.nodes import (
    aten,
    is_tensor,
    is_widening_or_rounding,
    same_as,
    source_of,
    value_of,
)


def exact(node: Node) -> Node:
    """Returns the node's origin before any changes of precision."""
    node = same_as(node)
    return exact(source_of(node)) if is_widening_or_rounding(node) else node


def reduces(node: Any, whole: Node, *targets: Any) -> bool:
    """Whether the node is such a reduction of each row of `whole`."""
    if not is_tensor(node):
        return False
    if node.target is getitem and node.args[1] == 0:
        node = source_of(node)
    last = value_of(whole).dim() - 1
    is_along_rows = node.args[1:] in (([-1], True), ([last], True), (-1, True), (last, True))
    return node.target in targets and is_along_rows and exact(source_of(node)) is exact(whole)


def softmax_input(node: Node) -> Node | None:
    """Returns the logits, if the node is their softmax."""
    if node.target != aten.div.Tensor or (powers := source_of(node)).target != aten.exp.default:
        return None
    if not reduces(node.args[1], powers, aten.sum.dim_IntList):
        return None
    logits = shifted = exact(source_of(powers))
    while (
        logits.target == aten.sub.Tensor
        and not logits.kwargs
        and reduces(logits.args[1], source_of(logits), aten.amax.default, aten.max.dim)
    ):
        logits = exact(source_of(logits))
    return None if logits is shifted else logits
