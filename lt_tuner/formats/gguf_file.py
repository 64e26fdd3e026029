"""Finds the tensors of a GGUF file, and reads them one at a time."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray

from lt_tuner.errors import InputError, UnsupportedError, first_line

_WRITERS_OWN = ("GGUF.", "general.architecture", "general.alignment")


class Entry(NamedTuple):
    file: Path
    kind: str
    shape: tuple[int, ...]  # of the values
    stored_shape: tuple[int, ...]  # of the bytes, for a quantised tensor
    dtype: numpy.dtype[Any]
    offset: int

    def read(self) -> NDArray[Any]:
        """Not through a memory map, whose pages would stay in the process's memory."""
        with _reading(self.file):
            values = numpy.fromfile(self.file, self.dtype, prod(self.stored_shape), offset=self.offset)
        return values.reshape(self.stored_shape)


class Header(NamedTuple):
    fields: dict[str, Any]  # but for arrays of strings, and the tokeniser's other arrays
    types: dict[str, list[Any]]  # of the fields, and of an array's elements
    tensors: dict[str, Entry]

    def write_outline(self, path: Path) -> None:
        """A file of a few kilobytes, with these fields and the tensors' names."""
        from gguf import GGUFWriter

        writer = GGUFWriter(path, self.fields["general.architecture"])
        for name, value in self.fields.items():
            if value != [] and not name.startswith(_WRITERS_OWN):
                writer.add_key_value(name, value, *self.types[name][:2])
        writer.add_token_list(["a", "b"])
        for name in self.tensors:
            writer.add_tensor(name, numpy.zeros(1, numpy.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def read_header(path: str | os.PathLike[str]) -> Header:
    with _reading(path):
        file = Path(path).expanduser().resolve()
        status = file.stat()
        return _header(file, status.st_mtime_ns, status.st_size)


def read_blocks(path: str | os.PathLike[str], name: str, kind: str) -> torch.Tensor:
    """A matrix of that quantised type, as N rows of bytes."""
    if not isinstance(path, str | os.PathLike) or not isinstance(name, str):
        raise InputError("a GGUF tensor is given by the file's path and the tensor's name")
    entries = read_header(path).tensors
    if name not in entries:
        near = get_close_matches(name, entries)
        raise InputError(f"{path} has no tensor {name!r}{'; the nearest are ' * bool(near)}{', '.join(near)}")
    if (entry := entries[name]).kind != kind:
        raise InputError(f"{name} in {path} is {entry.kind}, not {kind}; even a Q4_K_M file mixes types")
    if len(entry.shape) != 2:
        raise InputError(f"{name} in {path} has {len(entry.shape)} dimensions, and a weight matrix has 2")
    return torch.from_numpy(entry.read())


@lru_cache(maxsize=4)
def _header(file: Path, modified_ns: int, size: int) -> Header:
    """Kept, since a model has hundreds of tensors."""
    try:
        from gguf import GGUFReader, GGUFValueType
    except ImportError:
        raise UnsupportedError(
            "reading GGUF files needs the gguf package: pip install 'lt-tuner[gguf]'"
        ) from None

    class Reader(GGUFReader):
        def _get_field_parts(self, start: int, kind: int) -> Any:
            """Skips arrays of strings, since gguf takes many seconds over a tokeniser's."""
            if kind == GGUFValueType.ARRAY and self.byte_order == "I":
                data, end = self.data.data, start + 12
                element, count = struct.unpack_from("<IQ", data, start)
                if element == GGUFValueType.STRING:
                    for _ in range(count):
                        end += 8 + struct.unpack_from("<Q", data, end)[0]
                    return end - start, [], [], []
            return super()._get_field_parts(start, kind)

    try:
        reader = Reader(file)
        fields = {
            name: bytes(each.parts[-1]).decode(errors="replace")
            if each.types == [GGUFValueType.STRING]
            else each.contents()
            for name, each in reader.fields.items()
            if each.types and not (GGUFValueType.ARRAY in each.types and name.startswith("tokenizer."))
        }
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError, struct.error) as error:
        raise InputError(
            f"{file} is cut short, or is no GGUF file that gguf can read: {first_line(error)}"
        ) from None
    if reader.byte_order != "I":
        raise InputError(f"{file} is big-endian: convert it with gguf-convert-endian")
    return Header(
        fields,
        {name: reader.fields[name].types for name in fields},
        {
            each.name: Entry(
                file,
                each.tensor_type.name,
                tuple(reversed(each.shape.tolist())),
                each.data.shape,
                each.data.dtype,
                each.data_offset,
            )
            for each in reader.tensors
        },
    )
