"""The private names of Dynamo, AOTAutograd and fx. Importing them takes seconds."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch._dynamo import config, maybe_mark_dynamic
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable, UserFunctionVariable
from torch._functorch.aot_autograd import aot_function
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import (
    StrictMinMaxConstraint,
    guard_or_false,
    statically_known_true,
    sym_eq,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "InstructionTranslatorBase",
    "OpOverload",
    "TensorVariable",
    "UserFunctionVariable",
    "aot_function",
    "config",
    "maybe_mark_dynamic",
    "statically_known_true",
    "unset_fake_temporarily",
]


_symbols_value = ContextVar[int | None]("symbols_value", default=None)


@contextmanager
def symbols_at(value: int) -> Iterator[None]:
    """Has `traced_value` and `at_most` give every symbol this value, and add no guard."""
    token = _symbols_value.set(value)
    try:
        yield
    finally:
        _symbols_value.reset(token)


def current_backend() -> str | None:
    """The name of the backend for which Dynamo is tracing."""
    return getattr(InstructionTranslator.current_tx().output.compiler_fn, "compiler_name", None)


def traced_value(number: Any) -> Any:
    """The value that a symbolic number had during tracing, or None if it depends on data."""
    if isinstance(number, int):
        return number
    if (value := _symbols_value.get()) is None:
        return number.node.hint
    return int(number.node.expr.subs(dict.fromkeys(number.node.expr.free_symbols, value)))


def equal(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are equal for every input that the graph may meet."""
    return statically_known_true(sym_eq(first, second))


def guard_equal(first: Any, second: Any) -> bool:
    """Whether two sizes or shapes are equal now. The graph is then used only while that stays so."""
    return guard_or_false(sym_eq(first, second))


def at_most(size: Any, limit: int) -> bool:
    """Whether `size <= limit`. Adds a guard, unless that might narrow a range given to `mark_dynamic`."""
    if _symbols_value.get() is not None:
        return bool(traced_value(size) <= limit)
    inputs = None if isinstance(size, int) else size.node.shape_env.tracked_fakes
    ranges = (
        each for fake in inputs or () for each in getattr(fake.symbolic_context, "constraint_sizes", ())
    )
    is_promised = any(isinstance(each, StrictMinMaxConstraint) for each in ranges)
    return (statically_known_true if is_promised else guard_or_false)(size <= limit)
