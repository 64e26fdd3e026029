"""Questions about the nodes of an ATen graph, whose sizes may be symbolic."""

from collections.abc import Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lt_tuner.adapters.pytorch.dynamo import equal, traced_value

aten = torch.ops.aten
CONVERT = torch.ops.prims.convert_element_type.default

SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.slice.Tensor, aten.expand.default, CONVERT)


def value_of(node: Any) -> Any:
    """The fake tensor or the number that the node computes."""
    return node.meta.get("val") if isinstance(node, Node) else node


def add_node(graph: Graph, before: Node, target: Any, *arguments: Any, **keywords: Any) -> Node:
    with graph.inserting_before(before):
        node = graph.call_function(target, arguments, keywords)
    node.meta["val"] = target(*map_arg(arguments, value_of), **keywords)
    return node


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value_of(node), torch.Tensor)


def source_of(node: Node) -> Any:
    return node.args[0]


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def keeps_rows(node: Node) -> bool:
    """Whether the node has its input's rows, in the same order and type."""
    if node.target not in (*RESHAPES, *_COPIES):
        return False
    before, after = value_of(source_of(node)), value_of(node)
    kept = slice(-1 if node.target in RESHAPES else 0, None)
    return bool(before.dtype == after.dtype and equal(before.shape[kept], after.shape[kept]))


def origin_of(node: Node) -> Node:
    """The earliest node that has the same rows as this one."""
    while keeps_rows(node):
        node = source_of(node)
    return node


def same_as(node: Node) -> Node:
    """The earliest node that has the same values and shape as this one."""
    while keeps_rows(node) and equal(value_of(node).shape, value_of(source_of(node)).shape):
        node = source_of(node)
    return node


def is_widening_or_rounding(node: Node) -> bool:
    """Whether the node converts among floating-point types of at least 16 bits."""
    both = (value_of(each).dtype for each in (node, *node.all_input_nodes))
    return node.target == CONVERT and all(each.is_floating_point and each.itemsize > 1 for each in both)


def readers_of(node: Node) -> Iterator[Node]:
    """The node's users, looking through those that only pass its rows on."""
    for user in node.users:
        yield from readers_of(user) if keeps_rows(user) else [user]


def columns_of(node: Node) -> tuple[Node, range] | None:
    """The source and the columns, if the node is a slice along the last dimension."""
    cut = source_of(node) if node.target is getitem else node
    if cut.target not in ((aten.slice.Tensor,) if cut is node else SPLITS):
        return None
    whole, rest = source_of(cut), list[Any](cut.args[1:])
    dims, width = value_of(whole).dim(), value_of(whole).shape[-1]
    if cut.kwargs or cut.all_input_nodes != [whole] or not isinstance(width, int):
        return None
    if cut is node:
        dim, start, stop, step = rest + [0, None, None, 1][len(rest) :]
        columns = range(width)[start:stop:step]
    else:
        (sizes, dim), index = [*rest, 0][:2], value_of(node.args[1])
        start = sizes * index if isinstance(sizes, int) else sum(sizes[:index])
        columns = range(width)[start : start + (sizes if isinstance(sizes, int) else sizes[index])]
    return (whole, columns) if dim % dims == dims - 1 and columns.step == 1 else None


def stand_in(node: Node) -> torch.Tensor | None:
    """A meta tensor with the node's traced sizes and strides, or None if those depend on data."""
    value = value_of(node)
    shape, strides = list(map(traced_value, value.shape)), list(map(traced_value, value.stride()))
    if None in (*shape, *strides):
        return None
    return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
