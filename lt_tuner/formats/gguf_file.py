"""Finds a Q4_K tensor in a GGUF file."""

import os
from difflib import get_close_matches
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from lt_tuner.errors import InputError, UnsupportedError, first_line


class _Entry(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # of the bytes, for a quantised tensor
    offset: int


def read_q4k_blocks(path: str | os.PathLike[str], name: str) -> torch.Tensor:
    """As bytes (N, K / 256 * 144)."""
    if not isinstance(path, str | os.PathLike) or not isinstance(name, str):
        raise InputError("a GGUF tensor is given by the file's path and the tensor's name")
    try:
        file = Path(path).expanduser().resolve()
        status = file.stat()
        entries = _entries(file, status.st_mtime_ns, status.st_size)
        if name not in entries:
            near = get_close_matches(name, entries)
            raise InputError(
                f"{path} has no tensor {name!r}{'; the nearest are ' * bool(near)}{', '.join(near)}"
            )
        kind, shape, offset = entries[name]
        if kind != "Q4_K":
            raise InputError(f"{name} in {path} is {kind}, not Q4_K; even a Q4_K_M file mixes types")
        if len(shape) != 2:
            raise InputError(f"{name} in {path} has {len(shape)} dimensions, and a weight matrix has 2")
        return torch.from_numpy(numpy.fromfile(file, numpy.uint8, prod(shape), offset=offset).reshape(shape))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


@lru_cache(maxsize=4)
def _entries(file: Path, modified_ns: int, size: int) -> dict[str, _Entry]:
    """Kept, since the reader takes seconds over a tokenizer and a model has hundreds of tensors."""
    try:
        from gguf import GGUFReader
    except ImportError:
        raise UnsupportedError(
            "reading GGUF files needs the gguf package: pip install 'lt-tuner[gguf]'"
        ) from None
    try:
        reader = GGUFReader(file)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is cut short, or is no GGUF file that gguf can read: {first_line(error)}"
        ) from None
    if reader.byte_order != "I":
        raise InputError(f"{file} is big-endian: convert it with gguf-convert-endian")
    return {
        each.name: _Entry(each.tensor_type.name, each.data.shape, each.data_offset) for each in reader.tensors
    }
