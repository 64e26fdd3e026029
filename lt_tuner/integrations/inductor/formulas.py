"""Recognises an RMSNorm, an activation or a GLU by its formula, however a model spells it.

Only smooth arithmetic is read, so a clamp, a mask or any other step ends the match.
"""

import operator
from collections.abc import Callable
from functools import cache
from math import isclose, isfinite
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from lt_tuner.adapters.pytorch.dynamo import equal
from lt_tuner.integrations.inductor.nodes import (
    CONVERT,
    aten,
    is_tensor,
    keeps_rows,
    packet_of,
    source_of,
    value_of,
)

MOST_NODES = 32
_X, _WEIGHT, _GATE_PROJ, _UP_PROJ = sympy.symbols("x weight gate_proj up_proj", real=True)
_MEAN_SQUARE = sympy.Symbol("mean_square", positive=True)

_ARITHMETIC: dict[object, Callable[..., Any]] = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
    aten.div: operator.truediv,
    aten.pow: operator.pow,
    aten.neg: operator.neg,
    aten.reciprocal: lambda value: 1 / value,
    aten.sqrt: sympy.sqrt,
    aten.rsqrt: lambda value: 1 / sympy.sqrt(value),
    aten.exp: sympy.exp,
    aten.erf: sympy.erf,
    aten.tanh: sympy.tanh,
    aten.sigmoid: lambda value: 1 / (1 + sympy.exp(-value)),
}
_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList)

_ACTIVATIONS = {
    "silu": _X / (1 + sympy.exp(-_X)),
    "gelu": _X / 2 * (1 + sympy.erf(_X / sympy.sqrt(2))),
    "gelu_tanh": _X / 2 * (1 + sympy.tanh(sympy.sqrt(2 / sympy.pi) * (_X + 0.044715 * _X**3))),
}
# Models round an activation's constants, so its values are compared at these (gate_proj, up_proj).
_SAMPLES = [(-2.3, 1.7), (-0.6, -31.0), (0.01, 0.4), (1.1, -2.9), (2.7, 900.0), (70.0, 0.02)]
_TOLERANCE = 1e-5  # the two GELUs are a thousand times further apart


class Norm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    offset: float


def is_arithmetic(node: Node) -> bool:
    """Whether the node is elementwise arithmetic, a conversion or a view that keeps the rows."""
    return is_tensor(node) and (
        keeps_rows(node) or node.target == CONVERT or (packet_of(node) in _ARITHMETIC and not node.kwargs)
    )


class _NoMatchError(Exception):
    pass


class _Reader:
    """Turns nodes into sympy expressions. `other` may give a node's expression first, or return None."""

    def __init__(self, dtype: torch.dtype, other: Callable[[Node], Any]) -> None:
        self._dtypes, self._other = (dtype, torch.float32, torch.float64), other
        self.read: dict[Node, Any] = {}
        self._visits = 0

    def __call__(self, node: Any) -> Any:
        if type(node) in (int, float) and isfinite(node):
            return sympy.Rational(node)
        if not is_tensor(node) or value_of(node).dtype not in self._dtypes or self._visits > MOST_NODES:
            raise _NoMatchError
        if node not in self.read:
            self._visits += 1
            self.read[node] = self._formula(node)
        return self.read[node]

    def _formula(self, node: Any) -> Any:
        if (known := self._other(node)) is not None:
            return known
        if not is_arithmetic(node):
            raise _NoMatchError
        operation = _ARITHMETIC.get(packet_of(node))
        return operation(*map(self, node.args)) if operation else self(source_of(node))


def activation_at(root: Node, first: Node, second: Node | None = None) -> tuple[str, set[Node]] | None:
    """The activation's name and the nodes involved, if `root` is activation(first), times any `second`."""
    reader = _Reader(value_of(first).dtype, {first: _GATE_PROJ, second: _UP_PROJ}.get)
    try:
        name = _activation_of(reader(root) * (1 if second else _UP_PROJ))
    except _NoMatchError:
        return None
    wanted = value_of(first)
    unbroadcast = all(
        equal((value.numel(), value.shape[-1]), (wanted.numel(), wanted.shape[-1]))
        for value in map(value_of, reader.read)
    )
    return (name, set(reader.read)) if name and unbroadcast and value_of(root).dtype == wanted.dtype else None


@cache
def _activation_of(formula: Any) -> str | None:
    def agrees(activation: Any, x: float, up: float) -> bool:
        found = formula.evalf(subs={_GATE_PROJ: x, _UP_PROJ: up})
        return bool(found.is_real) and isclose(found, activation.evalf(subs={_X: x}) * up, rel_tol=_TOLERANCE)

    names = (name for name, each in _ACTIVATIONS.items() if all(agrees(each, *at) for at in _SAMPLES))
    return next(names, None)


def norm_at(root: Node) -> Norm | None:
    """The RMSNorm that `root` computes along its last dimension, if its input and weight have its type."""
    result, x, weights = value_of(root), _squared_input(root), list[Node]()
    if x is None or value_of(x).dtype != result.dtype or not equal(value_of(x).shape, result.shape):
        return None

    def other(node: Any) -> Any:
        value = value_of(node)
        if node is x:
            return _X
        if node.target in _REDUCTIONS:
            summed = source_of(node)
            kept = equal(value.shape, (*result.shape[:-1], 1)) and equal(value_of(summed).shape, result.shape)
            if not kept or reader(summed) != _X**2:
                raise _NoMatchError
            return _MEAN_SQUARE * (1 if node.target == aten.mean.dim else reader(result.shape[-1]))
        if keeps_rows(node) and not equal(value.shape, value_of(source_of(node)).shape):
            raise _NoMatchError  # its rows might then meet others' sums
        if not is_arithmetic(node) and value.dtype == result.dtype and equal(value.shape, result.shape[-1:]):
            weights.append(node)
            return _WEIGHT
        return None

    reader = _Reader(result.dtype, other)
    try:
        numbers = _norm_numbers(reader(root))
    except _NoMatchError:
        return None
    return Norm(x, weights[0], *numbers) if numbers and len(weights) == 1 else None


def _squared_input(root: Node) -> Node | None:
    """The input of the nearest sum of squares above `root`, before any widening."""
    nearest = [root]
    for node in nearest:
        if node.target in _REDUCTIONS:
            x: Node = next(iter(source_of(node).all_input_nodes), node)
            return source_of(x) if x.target == CONVERT and value_of(x).dtype != value_of(root).dtype else x
        if is_arithmetic(node) and len(nearest) < MOST_NODES:
            nearest += filter(is_tensor, node.all_input_nodes)
    return None


@cache
def _norm_numbers(formula: Any) -> tuple[float, float] | None:
    """The epsilon and the weight's offset, if the formula is an RMSNorm."""
    gain = formula.diff(_X, _WEIGHT)
    eps, offset = sympy.expand(gain**-2 - _MEAN_SQUARE), sympy.expand(formula / (_X * gain) - _WEIGHT)
    if not (eps.is_Rational and offset.is_Rational and eps >= 0 and gain.is_positive):
        return None
    return float(eps), float(offset)
