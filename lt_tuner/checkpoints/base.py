"""What `load` needs from each kind of checkpoint."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from lt_tuner.adapters.huggingface import conv1d
from lt_tuner.errors import InputError, LtTunerWarning
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.nn.embedding import is_embedding
from lt_tuner.nn.module import QuantizedModule, unstacked


class StoredWeight(NamedTuple):
    """A format's name, and a function that reads its standard tensors onto a device."""

    format: str
    keys: tuple[str, ...]  # the file's names for those tensors
    read: Callable[[torch.device], Sequence[Any]]
    quantize_x: bool = False
    parts: tuple["StoredWeight", ...] = ()  # the matrices from which `read` gathers a stack

    def load(self, layer: type[QuantizedModule], device: torch.device) -> QuantizedWeight:
        """Makes the weight for a layer of that class, and refuses damaged values."""
        tensors = self.read(device)
        try:
            weight = layer.weight_from(self.format, tensors)
        except InputError as error:
            raise InputError(f"in {self.keys[0]!r}, {error}") from None
        try:  # a whole stack at once, since each check waits for the GPU
            weight.kind.check_values(weight.packed, self.keys)
        except InputError:
            for part in self.parts:  # so that the error names the damaged one
                part.load(QuantizedModule, device)
            raise
        weight.quantize_x = self.quantize_x
        return weight


class StoredStack(NamedTuple):
    """A projection's weights for all experts, which go to the device one expert at a time."""

    format: str
    matrices: Callable[[], Iterable[StoredWeight]]
    quantize_x: bool = False

    @classmethod
    def of_stacked(
        cls, format: str, keys: tuple[str, ...], read: Callable[[], Sequence[Any]]
    ) -> "StoredStack":
        """Takes a function that reads stacks of the standard tensors onto the CPU."""

        def moved(tensors: Sequence[Any], device: torch.device) -> list[Any]:
            return [None if each is None else each.to(device) for each in tensors]

        return cls(
            format, lambda: (StoredWeight(format, keys, partial(moved, each)) for each in unstacked(read()))
        )

    def load(self, layer: type[QuantizedModule], device: torch.device) -> QuantizedWeight:
        return QuantizedWeight.stack(each.load(QuantizedModule, device) for each in self.matrices())


Stored = StoredWeight | StoredStack


@dataclass(frozen=True)
class Computed:
    """A plain tensor that is made when transformers reads it."""

    read: Callable[[], torch.Tensor]

    def __getitem__(self, everything: object) -> torch.Tensor:
        return self.read()


class Contents(NamedTuple):
    """A checkpoint's tensors under the model's names, before any has been read."""

    tensors: Mapping[str, Any]  # for transformers, which reads each with `[...]`
    layers: Mapping[str, tuple[Stored, ...]]  # by the names of their modules. Tied ones are equal


class Checkpoint(Protocol):
    files: list[Path]
    config: Any
    generation_config: Any

    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        """Matches the tensors to a model on the meta device, which will have that type."""


def is_replaceable(module: nn.Module | None) -> bool:
    """Whether a quantised layer can stand in for the module. A subclass may compute something else."""
    return type(module) in (nn.Linear, conv1d()) or is_embedding(module)


def warn_of_widening(kinds: Counter[str], title: str, dtype: torch.dtype, before: int, count: int) -> None:
    """Says what it costs to decode tensors of those kinds, which have `count` weights in `before` bytes."""
    counts = " and ".join(f"{number} {kind}" for kind, number in sorted(kinds.items()))
    warnings.warn(
        f"{counts} tensors of {title} are widened to {dtype}, so that each step reads "
        f"{count * dtype.itemsize / 1e6:,.1f} MB of them where the file has {before / 1e6:,.1f} MB",
        LtTunerWarning,
        stacklevel=6,
    )
