"""Reads a graph's nodes that multiply as calls to the dispatcher."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from lt_tuner.adapters.pytorch.dynamo import OpOverload, at_most, equal
from lt_tuner.formats.base import STEP
from lt_tuner.formats.spec import ALIGNMENT, HALVES
from lt_tuner.integrations.inductor.nodes import CONVERT, aten, origin_of, source_of, value_of
from lt_tuner.ops.call import Function
from lt_tuner.ops.fused.call import SINGLES, most_rows
from lt_tuner.ops.grouped.call import GROUPED_MATMUL, from_aten
from lt_tuner.ops.matmul.call import AFFINE, LINEAR, MATMUL
from lt_tuner.problems.problem import ceil_div

_OURS = {f"lt_tuner::{each.name}": each for each in (*SINGLES.values(), MATMUL, AFFINE)}


class Single(NamedTuple):
    """A node that multiplies, as a call to the dispatcher."""

    node: Node
    function: Function
    options: tuple[Any, ...]
    tensors: Sequence[Node]  # x first
    rows: range | None = None  # of its weight and bias, if not all
    addend: Node | None = None  # (rows of x, N), which the graph no longer adds itself

    @property
    def input(self) -> tuple[Node, torch.dtype]:
        """What tells whether two products have the same x, which autocast converts anew for each."""
        x = origin_of(self.tensors[0])
        return origin_of(source_of(x)) if x.target == CONVERT else x, value_of(x).dtype

    @property
    def is_plain(self) -> bool:
        return self.function is LINEAR and not any(self.options)

    @property
    def bias(self) -> Node | None:
        return next(iter(self.tensors[self._bias_at : len(self.tensors) - self._alphas]), None)

    @property
    def _bias_at(self) -> int:
        return 2 if self.function is LINEAR else 3

    @property
    def _alphas(self) -> int:
        return 0 if self.function is LINEAR else self.options.count(None)

    def cuts(self) -> list[range | None] | None:
        """Which rows of each tensor after x make up `rows`, or None if the weight cannot be cut there."""
        codes, *others = map(value_of, self.tensors[1:])
        if not self.rows or not (self.function is LINEAR or codes.dtype == torch.float8_e4m3fn):
            return None
        rows = self.rows
        cuts: list[range | None] = [rows]
        if self.function is not LINEAR:
            scale = others.pop(0)
            if equal(scale.numel(), 1) or equal(scale.shape[0], codes.shape[0]):
                cuts.append(None if equal(scale.numel(), 1) else rows)
            elif (
                rows.start % STEP == 0
                and rows.start // STEP * scale.stride(0) * scale.itemsize % ALIGNMENT == 0
            ):
                cuts.append(range(rows.start // STEP, ceil_div(rows.stop, STEP)))
            else:
                return None
        is_broadcast = any(not equal(bias.shape, codes.shape[:1]) for bias in others)  # and has no such rows
        return None if is_broadcast else cuts + [rows] * len(others)

    def with_addend(self, addend: Node | None) -> "Single":
        """The product with any addend, which holds its bias too."""
        tensors = *self.tensors[: self._bias_at], *self.tensors[len(self.tensors) - self._alphas :]
        return self._replace(tensors=tensors, addend=addend) if addend else self


def is_ours(node: Node) -> bool:
    """Whether the node calls one of the dispatcher's single products."""
    return isinstance(node.target, OpOverload) and node.target.name() in _OURS


def single_at(node: Node) -> Single | None:
    arguments: Sequence[Any] = node.args
    if node.kwargs or not isinstance(node.target, OpOverload):
        return None
    if function := _OURS.get(node.target.name()):
        return Single(node, function, tuple(arguments[1:]), arguments[0])
    if node.target == aten._grouped_mm.default and from_aten(*map(value_of, arguments)):
        return Single(node, GROUPED_MATMUL, (), arguments[:3])
    if node.target not in (aten.mm.default, aten.addmm.default):
        return None
    *bias, x, b = arguments
    if b.target == aten.permute.default and list(b.args[1]) == [1, 0]:
        return Single(node, LINEAR, (None, None), [x, source_of(b), *bias])
    return Single(node, AFFINE, (), [x, b, *bias]) if bias else Single(node, MATMUL, (None,), [x, b])


def may_fuse(single: Single) -> bool:
    """Whether the product has few enough rows to fuse. A limit gives a dynamic M a guard, and two graphs."""
    x = value_of(single.tensors[0])
    if single.function.name not in SINGLES or (single.function is LINEAR and any(single.options)):
        return False
    most = most_rows(single.function, x.device)
    return x.dtype in HALVES and (most is None or at_most(prod(x.shape[:-1]), most))
