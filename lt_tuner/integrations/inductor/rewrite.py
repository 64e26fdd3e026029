"""Puts the dispatcher's operators in the place of a graph's products."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from lt_tuner.adapters.pytorch.dynamo import equal
from lt_tuner.integrations.inductor.launches import Launch
from lt_tuner.integrations.inductor.nodes import add_node, aten, is_tensor, value_of
from lt_tuner.integrations.inductor.storage import COPY, to_copy


def rewrite(graph: Graph, launches: Sequence[Launch]) -> None:
    # Launches name the nodes that they found, so none is replaced until all are in the graph.
    replacements = [pair for launch in launches for pair in _Writer(graph, launch).results()]
    for old, new in replacements:
        old.replace_all_uses_with(new)
    graph.eliminate_dead_code()
    graph.lint()


class _Writer:
    def __init__(self, graph: Graph, launch: Launch) -> None:
        self._graph, self._launch, self._place = graph, launch, launch.results[0]

    def results(self) -> Iterator[tuple[Node, Node]]:
        """Each old node, with the new one of the same value and shape."""
        function, options, tensors = self._launch.request(self)
        call = self._add(getattr(torch.ops.lt_tuner, function.name).default, list(tensors), *options)
        # By which Inductor keeps the strides that the operator's tag asks for.
        call.meta["eager_input_vals"] = map_arg(call.args, value_of), {}
        olds = self._launch.results
        if len(olds) == 1:
            yield olds[0], self._shaped(call, olds[0])
            return
        # Seen as a row for each output column, the buffer divides where no symbolic size is needed.
        widths = [int(value_of(old).shape[-1]) for old in olds]
        buffer = self._add(aten.view.default, call, [sum(widths), -1])
        copied = to_copy(olds)
        for old, width, end in zip(olds, widths, accumulate(widths), strict=True):
            # Flat first, or torch would guard on whether M divides the width.
            flat = self._add(aten.view.default, self.rows(buffer, range(end - width, end)), [-1])
            yield old, self._shaped(self._add(COPY, flat) if old in copied else flat, old)

    def whole(self, node: Node) -> Node:
        if node > self._place:  # autocast converts a sibling's weight only where that was multiplied
            self._place.prepend(node)
        return node

    def matrix(self, node: Node) -> Node:
        return self._add(aten.view.default, node, [-1, int(value_of(node).shape[-1])])

    def rows(self, node: Node, rows: range) -> Node:
        return self._add(aten.slice.Tensor, node, 0, rows.start, rows.stop)

    def columns(self, node: Node, columns: range) -> Node:
        cut = self._add(aten.slice.Tensor, node, 1, columns.start, columns.stop)
        return add_node(
            self._graph, self._place, aten.clone.default, cut, memory_format=torch.contiguous_format
        )

    def _shaped(self, node: Node, like: Node) -> Node:
        """A view of `node` with the shape of `like`. It goes just before that, where all sizes are known."""
        shape = value_of(like).shape
        if equal(value_of(node).shape, shape):
            return node
        return self._add(aten.view.default, node, [self._size(each, like) for each in shape], before=like)

    def _size(self, size: Any, before: Node) -> int | Node:
        if isinstance(size, int):
            return size
        for node in list[Node](self._graph.nodes):
            value = value_of(node)
            if isinstance(value, torch.SymInt) and equal(value, size):
                return node
            for dim, each in enumerate(value.shape if is_tensor(node) else ()):
                if equal(each, size):
                    return self._add(aten.sym_size.int, node, dim, before=before)
        raise AssertionError(f"no node has the size {size}")

    def _add(self, target: Any, *arguments: Any, before: Node | None = None) -> Node:
        return add_node(self._graph, before or self._place, target, *arguments)
