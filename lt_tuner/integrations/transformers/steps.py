"""Keeps each model's captured step between calls, for as long as the model stays as it was."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from lt_tuner.adapters.pytorch import is_wrapper
from lt_tuner.dispatcher.fast_path import FastPath
from lt_tuner.dispatcher.plans import warn_once
from lt_tuner.errors import first_line
from lt_tuner.integrations.transformers.probe import longest_with_fixed_rope
from lt_tuner.integrations.transformers.step import Step

# Compiling and capturing change torch's global state, and the random generator's, under other threads.
LOCK = threading.RLock()

_PLAIN = frozenset((bool, int, float, str, type(None), torch.dtype))
_TABLES = frozenset((dict, OrderedDict, list, tuple, set))
_OWNERS = (torch.nn.Module, PreTrainedConfig, torch.Tensor)


class _Kept(NamedTuple):
    state: list[Any]
    step: Step | None  # or the model cannot be captured
    watch: object  # which drops this when the model's weights move


_kept: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


@contextmanager
def borrowed(model: Any, batch: int, prompt: int, longest: int) -> Iterator[Step | None]:
    """Lends a step with room for a prompt, or None. A second caller meanwhile gets one of its own."""
    if longest > longest_with_fixed_rope(model):
        yield None
        return
    state = [batch, *_state_of(model)]
    with LOCK:
        step = _ready(model, state, batch, prompt, longest)
    try:
        yield step
    finally:
        if step:
            step.finish()
    if step:
        _keep(model, state, step)


def forget(model: Any) -> None:
    """Frees the model's step, with its cache."""
    _kept.pop(model, None)


def _ready(model: Any, state: list[Any], batch: int, prompt: int, longest: int) -> Step | None:
    step = None
    if model in _kept and _kept[model].state == state and (step := _kept[model].step) is None:
        return None
    forget(model)
    try:
        step = step or Step(model, batch)
        step.reserve(model, prompt, longest)
    except Exception as error:  # whatever the model or the compiler raises, transformers' loop is right
        warn_once(f"generate leaves {type(model).__name__} to transformers' slower loop: {first_line(error)}")
        if not isinstance(error, torch.OutOfMemoryError):
            _keep(model, state, None)
        return None
    return step


def _keep(model: Any, state: list[Any], step: Step | None) -> None:
    owner = weakref.ref(model)

    def on_move(_: object) -> None:
        if (alive := owner()) is not None:
            forget(alive)

    watch = weakref.ref(next(model.parameters()).untyped_storage(), on_move)
    _kept[model] = _Kept(state, step, watch)


def _state_of(model: torch.nn.Module) -> list[Any]:
    """Lists what a captured graph takes for granted: the modules, their settings and their tensors."""
    state: list[Any] = []
    owners: list[Any] = [model]
    seen = {id(model)}
    for owner in owners:
        # This runs before every first token, so it passes quickly over a module's many empty tables.
        values = [each for each in vars(owner).values() if type(each) not in _TABLES or each]
        for value in values:
            if (kind := type(value)) in _PLAIN:
                state.append(value)
            elif kind in _TABLES:
                state.append(len(value))
                values += value.values() if issubclass(kind, dict) else value
            elif issubclass(kind, torch.Tensor) and not is_wrapper(value) and value.layout is torch.strided:
                state.append((kind, value.data_ptr(), value.shape, value.stride(), value.dtype))
            elif kind is not FastPath:  # an accelerated layer's, which follows the prompt's length
                state.append((kind, id(value)))
                if issubclass(kind, _OWNERS) and id(value) not in seen:
                    seen.add(id(value))
                    owners.append(value)
    return state
