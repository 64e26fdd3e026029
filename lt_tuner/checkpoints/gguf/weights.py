"""`QuantizedWeight`s that name one of GGML's types, and can be read from a GGUF file."""

import os
from difflib import get_close_matches
from typing import TypeVar

import numpy
import torch
from numpy.typing import NDArray

from lt_tuner.checkpoints.gguf.file import read_header
from lt_tuner.errors import InputError
from lt_tuner.formats.table import FORMATS
from lt_tuner.formats.weight import Device, QuantizedWeight

Weight = TypeVar("Weight", bound="_GgmlWeight")


class _GgmlWeight(QuantizedWeight):
    format = ""

    def __init__(self, *arguments: object) -> None:
        raise InputError(f"a {type(self).__name__} comes from a method such as its from_blocks")

    @classmethod
    def from_blocks(cls: type[Weight], blocks: torch.Tensor | NDArray[numpy.uint8]) -> Weight:
        """Repacks GGML's bytes, (N, K / 256 * bytes) or (N, K / 256, bytes), on their device."""
        if (dtype := getattr(blocks, "dtype", type(blocks).__name__)) not in (torch.uint8, numpy.uint8):
            raise InputError(f"{FORMATS[cls.format]} blocks must be uint8, not {dtype}")
        return cls.from_stored(cls.format, blocks)

    @classmethod
    def from_gguf(
        cls: type[Weight], path: str | os.PathLike[str], name: str, *, device: Device = "cpu"
    ) -> Weight:
        """Loads the tensor `name`, such as "blk.0.attn_q.weight". Needs the gguf extra."""
        if not isinstance(path, str | os.PathLike) or not isinstance(name, str):
            raise InputError("a GGUF tensor is given by the file's path and the tensor's name")
        entries, kind = read_header(path).tensors, FORMATS[cls.format].spec.title
        if name not in entries:
            near = ", ".join(get_close_matches(name, entries))
            raise InputError(f"{path} has no tensor {name!r}{'; the nearest are ' * bool(near)}{near}")
        if (entry := entries[name]).kind != kind:
            raise InputError(f"{name} in {path} is {entry.kind}, not {kind}; even a Q4_K_M file mixes types")
        if len(entry.shape) != 2:
            raise InputError(f"{name} in {path} has {len(entry.shape)} dimensions, and a weight matrix has 2")
        return cls.from_blocks(torch.from_numpy(entry.read()).to(device))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, device='{self.device}')"


class Q4KWeight(_GgmlWeight):
    """An (N, K) matrix at 5 bits a weight. Make one with `from_blocks`, `from_gguf` or `quantize`."""

    __module__, format = "lt_tuner", "q4k"

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> "Q4KWeight":  # type: ignore[override]
        """Fits Q4_K blocks to floating-point weights (N, K), on their device."""
        return super().quantize(weights, cls.format)


class Q6KWeight(_GgmlWeight):
    """An (N, K) matrix at 7 bits a weight. Make one with `from_blocks` or `from_gguf`."""

    __module__, format = "lt_tuner", "q6k"
