"""The hot path: a route's usual case, behind one guard that stands in for the route's own tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.ops.call import Tensors

Matches = Callable[..., bool]


@dataclass(slots=True)
class FastPath:
    """A guard and what it guards: if `matches(*tensors)`, the result is `run(*tensors)`."""

    matches: Matches
    run: Callable[..., torch.Tensor]

    @property
    def is_open(self) -> bool:
        return self.matches is not _never

    def close(self) -> None:
        """Makes the guard match nothing from now on, whoever still holds it."""
        self.matches = _never

    def __deepcopy__(self, memo: object) -> "FastPath":
        return self  # a copy would never be closed


def _never(*_: object) -> Any:
    return False


NO_FAST_PATH = FastPath(_never, _never)


def guard_for(tensors: Tensors) -> Matches | None:
    """Returns a guard for calls that differ from this one only in their data, under the same modes."""
    if pytorch.is_observed() or not all(map(pytorch.is_plain, tensors)):
        return None
    matches = _allowing_repeats(tensors)
    first = tensors[0]
    if first.dtype is torch.float32:
        matches = while_unchanged(pytorch.fp32_precision, matches)
    if pytorch.autocast_dtype(first.device.type):
        matches = while_unchanged(partial(torch.get_autocast_dtype, first.device.type), matches)
    return matches


def _allowing_repeats(tensors: Tensors) -> Matches:
    """Returns a guard that, unlike torch's, takes one tensor twice, as a shared scale comes."""
    if len(set(map(id, tensors))) == len(tensors):
        return pytorch.guard(tensors)
    rest, last = _allowing_repeats(tensors[:-1]), pytorch.guard(tensors[-1:])
    return lambda *others: rest(*others[:-1]) and last(others[-1])


def while_unchanged(condition: Callable[[], object], matches: Matches) -> Matches:
    answer = condition()
    return lambda *tensors: condition() == answer and matches(*tensors)
