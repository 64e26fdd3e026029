"""Recognises RoPE, however a model spells it, by running the nodes in question on random numbers.

They may only add, multiply and move values, so they compute a polynomial, which one random point identifies.
"""

from collections.abc import Callable, Sequence
from itertools import permutations, product
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from lt_tuner.adapters.pytorch.dynamo import equal, traced_value, unset_fake_temporarily
from lt_tuner.integrations.inductor.nodes import (
    RESHAPES,
    SPLITS,
    aten,
    is_tensor,
    is_widening_or_rounding,
    same_as,
    source_of,
    stand_in,
    value_of,
)
from lt_tuner.ops.attention.in_torch import rotated

_MOVES = (aten.cat.default, aten.slice.Tensor, aten.unsqueeze.default, aten.clone.default, aten.alias.default)
_POLYNOMIAL = (
    aten.mul.Tensor,
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.neg.default,
    getitem,
    *_MOVES,
    *RESHAPES,
    *SPLITS,
)
_MOST_NODES, _MOST_VALUES = 48, 2**22


class Rotation(NamedTuple):
    x: Node
    cos: Node
    sin: Node
    kind: tuple[bool, bool]  # interleaved, and paired

    def tables(
        self, tensor: Callable[[Node], torch.Tensor], tokens: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns cos and sin as (batch or 1, tokens, width)."""
        cos, sin = tensor(self.cos), tensor(self.sin)
        return cos.reshape(-1, tokens, cos.shape[-1]), sin.reshape(-1, tokens, sin.shape[-1])


def rotation_at(root: Node, by_token: bool) -> Rotation | None:
    """Returns the rotation that the node computes, if any. `by_token` puts its tokens before its heads."""
    nearest = [root]
    for node in nearest:
        if _is_polynomial(node) and len(nearest) < _MOST_NODES:
            nearest += (each for each in _tensors_of(node) if each not in nearest)
    wanted, steps = value_of(root), sorted(filter(_is_polynomial, nearest))
    for x in filter(is_tensor, nearest[1:]):
        if value_of(x).dtype == wanted.dtype and equal(value_of(x).shape, wanted.shape):
            tables = _tables_meeting(x, steps)
            if len(tables) == 2 and (found := _probed(root, x, tables, by_token)):
                return found
    return None


def _tables_meeting(x: Node, steps: Sequence[Node]) -> list[Node]:
    """Lists the other inputs of those steps that depend on x. The steps are in the graph's order."""
    inside = {x}
    for node in steps:
        if inside.intersection(node.all_input_nodes):
            inside.add(node)
    others = (each for node in sorted(inside - {x}) for each in _tensors_of(node) if each not in inside)
    return list(dict.fromkeys(map(_table_of, others)))


def _is_polynomial(node: Node) -> bool:
    return node.target in _POLYNOMIAL or is_widening_or_rounding(node)


def _tensors_of(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if isinstance(value_of(each), torch.Tensor | list | tuple)]


def _table_of(node: Node) -> Node:
    """Returns the table before it was shaped and widened for q or for k."""
    node = same_as(node)
    is_widened = is_widening_or_rounding(node) and value_of(node).dtype == torch.float32
    return _table_of(source_of(node)) if is_widened or node.target == aten.unsqueeze.default else node


def _probed(root: Node, x: Node, tables: Sequence[Node], by_token: bool) -> Rotation | None:
    leaves: dict[Node, Any] = {
        each: isinstance(value_of(each), torch.Tensor) and stand_in(each) for each in (x, *tables)
    }
    if not all(
        isinstance(each, torch.Tensor)
        and each.dim()
        and each.is_floating_point()
        and 0 < each.numel() <= _MOST_VALUES
        for each in leaves.values()
    ):
        return None

    def run(node: Any) -> Any:
        if node not in values:
            if isinstance(value_of(node), torch.SymInt | int):
                return traced_value(value_of(node))
            if is_widening_or_rounding(node) or same_as(node) is not node:
                return run(source_of(node))
            if not _is_polynomial(node):
                raise NotImplementedError(node.target)
            target: Any = aten.reshape.default if node.target in RESHAPES else node.target
            values[node] = target(*map_arg(node.args, run), **map_arg(node.kwargs, run))
        return values[node]

    with unset_fake_temporarily():
        dice = torch.Generator().manual_seed(0)
        values = {
            node: torch.rand(each.shape, generator=dice, dtype=torch.float64, device="cpu")
            for node, each in leaves.items()
        }
        try:
            given, result = (each if by_token else each.transpose(1, 2) for each in (values[x], run(root)))
        except NotImplementedError:
            return None
        batch, tokens, _, size = given.shape
        for (cos, sin), kind in product(permutations(tables), product((False, True), repeat=2)):
            found, width = Rotation(x, cos, sin, (kind[0], kind[1])), values[cos].shape[-1]
            fits = all(
                values[each].shape[-1] == width
                and values[each].numel() in (tokens * width, batch * tokens * width)
                for each in tables
            )
            if fits and (turned := width * (1 + kind[1])) <= size and turned % 2 == 0:
                of_cos, of_sin = (each[:, :, None] for each in found.tables(values.__getitem__, tokens))
                if torch.allclose(rotated(given, of_cos, of_sin, *found.kind), result, rtol=0, atol=1e-12):
                    return found
    return None
