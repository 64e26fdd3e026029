"""What `load` needs from each kind of checkpoint."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import nn

from lt_tuner.nn.packed import PackedModule
from lt_tuner.nn.survey import conv1d

ReadLayer = Callable[[torch.device], PackedModule]


class Contents(NamedTuple):
    """Nothing in it has been read yet."""

    tensors: Mapping[str, Any]  # for transformers, which reads each with `[...]`
    layers: Mapping[str, ReadLayer]  # by the names of their modules. Tied ones have the same function


class Checkpoint(Protocol):
    files: list[Path]
    config: Any
    generation_config: Any

    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        """For a model on the meta device, which will have that type."""


def is_plain_linear(module: nn.Module | None) -> bool:
    """A subclass may compute something else, or have more than a quantised layer could stand in for."""
    return type(module) in (nn.Linear, conv1d())


def named_class(names: Iterable[object]) -> Any:
    """The first of a config's architectures that transformers has, or None."""
    for name in names:
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    return None
