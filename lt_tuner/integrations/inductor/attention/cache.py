"""Recognises a KV cache's update, and its repeat for each query head."""

from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lt_tuner.adapters.pytorch.dynamo import equal, guard_equal
from lt_tuner.integrations.inductor.nodes import RESHAPES, aten, is_tensor, same_as, source_of, value_of


class Update(NamedTuple):
    """`result` is `cache` with `new` in the slots from `position` on."""

    result: Node
    cache: Node
    position: Node
    new: Node


def unrepeated(node: Node) -> Node:
    """Returns the tensor of which the node repeats each head in a row, or else the node's own origin."""
    node = same_as(node)
    batch, heads, *rest = value_of(node).shape
    wide = same_as(source_of(node)) if node.target in RESHAPES else node
    if wide.target != aten.expand.default:
        return node
    narrow = same_as(source_of(wide))
    if wide is node:
        return narrow if equal(value_of(narrow).shape, (batch, 1, *rest)) else node
    if narrow.target != aten.unsqueeze.default or value_of(narrow).dim() != 5:
        return node
    found = same_as(source_of(narrow))
    kv_heads, group = value_of(found).shape[1], value_of(wide).shape[2]
    shapes = {
        found: (batch, kv_heads, *rest),
        narrow: (batch, kv_heads, 1, *rest),
        wide: (batch, kv_heads, group, *rest),
    }
    fits = all(equal(value_of(each).shape, shape) for each, shape in shapes.items())
    return found if fits and equal(kv_heads * group, heads) else node


def update_at(node: Node) -> Update | None:
    """Returns the update, if the node writes neighbouring slots of one of the graph's inputs."""
    arguments: Any = node.args
    if node.target != aten.index_put.default or node.kwargs or any(arguments[3:]):
        return None
    cache, indices, new = arguments[:3]
    is_in_place = any(user.target == aten.copy_.default and user.args == (cache, node) for user in node.users)
    if not is_in_place or [index is None for index in indices] != [True, True, False]:
        return None
    (batch, heads, _, size), slots = value_of(cache).shape, value_of(indices[2])
    if slots.dtype != torch.int64 or not guard_equal(value_of(new).shape, (batch, heads, *slots.shape, size)):
        return None
    position = _first_of(indices[2])
    return Update(node, cache, position, new) if position else None


def _first_of(slots: Node) -> Node | None:
    """Returns the first slot, if the others are known to follow it."""
    if slots.target == aten.add.Tensor and not slots.kwargs and all(map(is_tensor, slots.args)):
        for steps, first in permutations(slots.all_input_nodes, 2):
            is_iota = steps.target == torch.ops.prims.iota.default
            counts = is_iota and (steps.kwargs["start"], steps.kwargs["step"]) == (0, 1)
            if counts and equal(value_of(first).numel(), 1) and value_of(first).dtype == torch.int64:
                return first
    return slots if equal(value_of(slots).numel(), 1) else None
