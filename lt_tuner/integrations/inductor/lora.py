"""Turns the unmerged LoRA adapters of products with few rows into addends of those products.

Added afterwards, an adapter's result would part a product from its GLU or its residual. Computed first, it
goes into the product's own launch. The adapters' two small products become sums that Inductor fuses.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from lt_tuner.adapters.pytorch.dynamo import equal
from lt_tuner.integrations.inductor.nodes import (
    CONVERT,
    add_node,
    aten,
    is_tensor,
    is_widening_or_rounding,
    keeps_rows,
    origin_of,
    readers_of,
    source_of,
    value_of,
)
from lt_tuner.integrations.inductor.singles import Single

READS_FOR_ADAPTER = "lt_tuner_adapter"  # marks such a node, for which Inductor computes a fused norm again
_MOST_RANK = 256


class _Adapter(NamedTuple):
    """It adds `scaling * x @ a.T @ b.T`."""

    a: Node
    b: Node
    scaling: float


def take_adapters(graph: Graph, singles: Iterable[Single]) -> dict[Node, Node]:
    """Takes the adapters out of the graph, and returns the addend that each product must now be given."""
    found = [(each, *_adapters_of(each)) for each in singles]
    inputs = {origin_of(single.tensors[0]) for single, adapters, _ in found if adapters}
    addends = {
        single.node: _addend(graph, single, adapters)
        for single, adapters, _ in found
        # A launch has biases or addends, so a sibling's bias becomes one too.
        if adapters or (origin_of(single.tensors[0]) in inputs and single.bias and _is_ready(single.bias))
    }
    for single, adapters, total in found:
        if adapters:
            _bypass(graph, total, single.node)
    return addends


def _is_ready(weight: Node | None) -> bool:
    """Whether the weight exists before any x does."""
    return weight is None or weight.op == "placeholder"


def _adapters_of(single: Single) -> tuple[list[_Adapter], Node]:
    """The adapters whose results alone are added to the product's, and the sum in the product's type."""
    x, total, adapters = origin_of(single.tensors[0]), single.node, []
    while len(readers := list(readers_of(total))) == 1 and readers[0].target == aten.add.Tensor:
        terms: Sequence[Any] = readers[0].args
        others = [each for each in terms if is_tensor(each) and origin_of(each) is not total]
        is_plain = not readers[0].kwargs and len(others) == 1
        if not (
            is_plain and equal(*(value_of(each).shape for each in terms)) and (own := _adapter(others[0], x))
        ):
            break
        adapters.append(own)
        total = readers[0]
    if value_of(total).dtype != value_of(x).dtype and len(readers) == 1 and readers[0].target == CONVERT:
        total = readers[0]
    return adapters if _is_ready(single.bias) and value_of(total).dtype == value_of(
        single.node
    ).dtype else [], total


def _adapter(term: Node, x: Node) -> _Adapter | None:
    scaling: Any = 1.0
    if (node := origin_of(term)).target == aten.mul.Tensor and type(node.args[1]) in (int, float):
        node, scaling = origin_of(source_of(node)), node.args[1]
    weights = []
    for _ in "ba":
        right: Any = node.args[-1] if node.target == aten.mm.default else None
        if right is None or right.target != aten.permute.default or list(right.args[1]) != [1, 0]:
            return None
        node = origin_of(source_of(node))
        weights.append(source_of(right))
    if is_widening_or_rounding(node) and value_of(node).dtype == torch.float32:
        node = origin_of(source_of(node))
    b, a = weights
    rank = value_of(a).shape[0]
    is_small = isinstance(rank, int) and rank <= _MOST_RANK
    return _Adapter(a, b, scaling) if node is x and is_small and _is_ready(a) and _is_ready(b) else None


def _addend(graph: Graph, single: Single, adapters: Sequence[_Adapter]) -> Node:
    """Computes the adapters' results and any bias in fp32, as soon as x is there."""
    x = origin_of(single.tensors[0])
    place = x.next
    while place.op == "placeholder":
        place = place.next
    add = partial(add_node, graph, place)
    (wide := add(CONVERT, x, torch.float32)).meta[READS_FOR_ADAPTER] = True
    wide = add(
        aten.view.default,
        add(aten.clone.default, wide, memory_format=torch.contiguous_format),
        [-1, 1, int(value_of(x).shape[-1])],
    )
    terms = []
    for a, b, scaling in adapters:
        low = add(aten.sum.dim_IntList, add(aten.mul.Tensor, wide, a), [-1])
        high = add(aten.sum.dim_IntList, add(aten.mul.Tensor, add(aten.unsqueeze.default, low, 1), b), [-1])
        terms.append(add(aten.mul.Tensor, high, scaling))
    if not terms:  # a column of zeros, which gives the bias a row for each token
        column = add(aten.slice.Tensor, add(aten.select.int, wide, 1, 0), 1, 0, 1)
        terms.append(add(aten.mul.Tensor, column, 0))
    total = terms[0]
    for term in (*terms[1:], *filter(None, [single.bias])):
        total = add(aten.add.Tensor, total, term)
    return add(CONVERT, total, value_of(x).dtype)


def _bypass(graph: Graph, total: Node, product: Node) -> None:
    """Gives the sum's readers the product, and erases what only the sum needed."""
    shaped = total
    while origin_of(shaped) is not product:
        shaped = next(each for each in shaped.all_input_nodes if _comes_from(each, product))
    total.replace_all_uses_with(shaped)
    unused = [total]
    for node in unused:
        if not node.users and node.op == "call_function" and node in graph.nodes:
            unused += node.all_input_nodes
            graph.erase_node(node)


def _comes_from(node: Node, product: Node) -> bool:
    passes_on = keeps_rows(node) or node.target == aten.add.Tensor
    return node is product or (passes_on and any(_comes_from(each, product) for each in node.all_input_nodes))
