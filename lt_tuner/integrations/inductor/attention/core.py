"""Recognises softmax(q @ keys.T) @ values, as one call to torch or written out."""

from typing import Any, NamedTuple

from torch.fx import Node

from lt_tuner.adapters.pytorch.dynamo import equal
from lt_tuner.integrations.inductor.attention.sdpa import MARKED
from lt_tuner.integrations.inductor.nodes import (
    RESHAPES,
    aten,
    is_tensor,
    same_as,
    source_of,
    value_of,
)
from lt_tuner.integrations.inductor.softmax import exact, softmax_input


class Core(NamedTuple):
    """The nodes are of (batch, heads, tokens or slots, size)."""

    result: Node
    q: Node
    keys: Node
    values: Node
    mask: Node | None
    scale: float | None
    soft_cap: float | None = None
    sinks: Node | None = None  # the same for every sequence and token


def core_at(node: Node) -> Core | None:
    arguments: Any = node.args
    if node.target == MARKED:
        return Core(node, *arguments[:5])
    if not (outer := _product_at(node)) or outer[2]:
        return None
    weights, values, _ = outer
    weights, sinks = exact(weights), None
    is_cut = weights.target == aten.slice.Tensor and weights.args[1:] in ((3, 0, -1), (-1, 0, -1))
    if not (logits := softmax_input(exact(source_of(weights)) if is_cut else weights)):
        return None
    if is_cut:
        parts: Any = logits.args[0]
        if logits.target != aten.cat.default or len(parts) != 2 or not _is_of_heads_alone(parts[1]):
            return None
        logits, sinks = map(exact, parts)
    terms: Any = logits.args
    is_sum = logits.target == aten.add.Tensor and not logits.kwargs and all(map(is_tensor, terms))
    for scores, mask in (terms, terms[::-1]) if is_sum else [(logits, None)]:
        scores, scale = _unscaled(scores)
        soft_cap = None
        if scores.target == aten.tanh.default:
            soft_cap, (scores, inner) = scale, _unscaled(source_of(scores))
            scale *= inner
        is_added = mask is None or value_of(mask).is_floating_point()
        if (
            (found := _product_at(scores))
            and found[2]
            and is_added
            and equal(value_of(scores).shape, value_of(logits).shape)
        ):
            return Core(node, found[0], found[1], values, mask, scale, soft_cap, sinks)
    return None


def right_operand(bmm: Node) -> tuple[Node, bool] | None:
    """Returns b with its batch as two dimensions again, and whether the product transposes it."""
    if (b := _unflattened(bmm.args[1])) and b.target == aten.permute.default and b.args[1] == [0, 1, 3, 2]:
        return same_as(source_of(b)), True
    return (b, False) if b else None


def _product_at(node: Node) -> tuple[Node, Node, bool] | None:
    """Returns a, b and whether b is transposed, if the node is a `matmul` of four dimensions."""
    if node.target not in RESHAPES or (bmm := source_of(node)).target != aten.bmm.default:
        return None
    a, b = _unflattened(bmm.args[0]), right_operand(bmm)
    if not (a and b and equal(value_of(a).shape[:2], value_of(b[0]).shape[:2])):
        return None
    return (a, *b) if equal(value_of(node).shape, (*value_of(a).shape[:3], value_of(bmm).shape[2])) else None


def _unflattened(node: Any) -> Node | None:
    if node.target not in RESHAPES:
        return None
    whole = value_of(source_of(node))
    return (
        same_as(source_of(node))
        if whole.dim() == 4 and equal(whole.shape[2:], value_of(node).shape[1:])
        else None
    )


def _unscaled(node: Node) -> tuple[Node, float]:
    """Returns the node before any multiplications by numbers, and their product."""
    node = exact(node)
    if (
        node.target not in (aten.mul.Tensor, aten.div.Tensor)
        or type(number := value_of(node.args[1])) not in (int, float)
        or not number
    ):
        return node, 1.0
    before, factor = _unscaled(source_of(node))
    return before, factor * number if node.target == aten.mul.Tensor else factor / number


def _is_of_heads_alone(node: Node) -> bool:
    value = value_of(node)
    is_constant = all(equal(value.shape[dim], 1) or equal(value.stride(dim), 0) for dim in (0, 2))
    return is_constant and equal(value.shape[3], 1)
