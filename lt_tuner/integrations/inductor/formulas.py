"""Recognises a norm or a gate by the formula that its nodes compute, however a model spells it.

Only smooth arithmetic is read, so a clamp, a mask or any other step ends the match.
"""

import operator
from collections.abc import Callable, Mapping
from functools import cache
from math import isclose, isfinite
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from lt_tuner.integrations.inductor.nodes import (
    CONVERT,
    aten,
    equal,
    is_tensor,
    keeps_rows,
    source_of,
    value_of,
)

_MOST_NODES = 32
_X, _WEIGHT, _GATE, _UP = sympy.symbols("x weight gate up", real=True)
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

_GATES = {
    "silu": _GATE / (1 + sympy.exp(-_GATE)),
    "gelu": _GATE / 2 * (1 + sympy.erf(_GATE / sympy.sqrt(2))),
    "gelu_tanh": _GATE / 2 * (1 + sympy.tanh(sympy.sqrt(2 / sympy.pi) * (_GATE + 0.044715 * _GATE**3))),
}
# Models round a gate's constants, so its values are compared and not its formula.
_SAMPLES = [
    {_GATE: gate, _UP: up}
    for gate, up in [(-2.3, 1.7), (-0.6, -31.0), (0.01, 0.4), (1.1, -2.9), (2.7, 900.0), (70.0, 0.02)]
]
_GATE_TOLERANCE = 1e-5  # the two GELUs are a thousand times further apart


class Norm(NamedTuple):
    x: Node
    weight: Node
    eps: float
    offset: float


def is_arithmetic(node: Node) -> bool:
    """A conversion counts too, and so does a mere view."""
    packet = getattr(node.target, "overloadpacket", None)
    return is_tensor(node) and (
        keeps_rows(node) or node.target == CONVERT or (packet in _ARITHMETIC and not node.kwargs)
    )


class _NotRead(Exception):
    pass


class _Reader:
    """Turns nodes into sympy expressions. `other` answers for any that it knows better, and else is None."""

    def __init__(self, dtype: torch.dtype, other: Callable[[Node], Any]) -> None:
        self._dtypes, self._other = (dtype, torch.float32, torch.float64), other
        self.read: dict[Node, Any] = {}
        self._visits = 0

    def __call__(self, node: Any) -> Any:
        if type(node) in (int, float) and isfinite(node):
            return sympy.Rational(node)
        if not is_tensor(node) or value_of(node).dtype not in self._dtypes or self._visits > _MOST_NODES:
            raise _NotRead
        if node not in self.read:
            self._visits += 1
            self.read[node] = self._formula(node)
        return self.read[node]

    def _formula(self, node: Any) -> Any:
        if (known := self._other(node)) is not None:
            return known
        if not is_arithmetic(node):
            raise _NotRead
        if node.target.overloadpacket not in _ARITHMETIC:
            return self(source_of(node))
        return _ARITHMETIC[node.target.overloadpacket](*map(self, node.args))


def gate_at(root: Node, first: Node, second: Node) -> tuple[str, set[Node]] | None:
    """The activation, if `root` is activation(first) * second, and the nodes that compute that."""
    reader = _Reader(value_of(first).dtype, {first: _GATE, second: _UP}.get)
    try:
        name = _gate_named(reader(root))
    except _NotRead:
        return None
    wanted = value_of(first)
    unbroadcast = all(
        equal((value.numel(), value.shape[-1]), (wanted.numel(), wanted.shape[-1]))
        for value in map(value_of, reader.read)
    )
    return (name, set(reader.read)) if name and unbroadcast and value_of(root).dtype == wanted.dtype else None


@cache
def _gate_named(formula: Any) -> str | None:
    def agrees(gate: Any, sample: Mapping[Any, float]) -> bool:
        found = formula.evalf(subs=sample)
        return bool(found.is_real) and isclose(
            found, (gate * _UP).evalf(subs=sample), rel_tol=_GATE_TOLERANCE
        )

    return next((name for name, gate in _GATES.items() if all(agrees(gate, each) for each in _SAMPLES)), None)


def norm_at(root: Node) -> Norm | None:
    """If `root` is an RMSNorm along its last dimension, with its input and weight in its own type."""
    result, x, weights = value_of(root), _squared_input(root), list[Node]()
    if x is None or value_of(x).dtype != result.dtype or not equal(value_of(x).shape, result.shape):
        return None

    def other(node: Any) -> Any:
        value = value_of(node)
        if node is x:
            return _X
        if node.target in _REDUCTIONS:
            kept = equal(value.shape, (*result.shape[:-1], 1)) and equal(
                value_of(source_of(node)).shape, result.shape
            )
            if not kept or reader(source_of(node)) != _X**2:
                raise _NotRead
            return _MEAN_SQUARE * (1 if node.target == aten.mean.dim else reader(result.shape[-1]))
        if keeps_rows(node) and not equal(value.shape, value_of(source_of(node)).shape):
            raise _NotRead  # its rows might then meet others' sums
        if not is_arithmetic(node) and value.dtype == result.dtype and equal(value.shape, result.shape[-1:]):
            weights.append(node)
            return _WEIGHT
        return None

    reader = _Reader(result.dtype, other)
    try:
        numbers = _norm_numbers(reader(root))
    except _NotRead:
        return None
    return Norm(x, weights[0], *numbers) if numbers and len(weights) == 1 else None


def _squared_input(root: Node) -> Node | None:
    """What the nearest reduction would sum the squares of, before any widening."""
    nearest = [root]
    for node in nearest:
        if node.target in _REDUCTIONS:
            x: Node = next(iter(source_of(node).all_input_nodes), node)
            return source_of(x) if x.target == CONVERT and value_of(x).dtype != value_of(root).dtype else x
        if is_arithmetic(node) and len(nearest) < _MOST_NODES:
            nearest += filter(is_tensor, node.all_input_nodes)
    return None


@cache
def _norm_numbers(formula: Any) -> tuple[float, float] | None:
    """Its epsilon and its offset."""
    gain = formula.diff(_X, _WEIGHT)
    eps, offset = sympy.expand(gain**-2 - _MEAN_SQUARE), sympy.expand(formula / (_X * gain) - _WEIGHT)
    if not (eps.is_Rational and offset.is_Rational and eps >= 0 and gain.is_positive):
        return None
    return float(eps), float(offset)
