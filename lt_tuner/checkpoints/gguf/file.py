"""Finds the tensors of a GGUF file, and reads them one at a time."""

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from lt_tuner.errors import InputError, UnsupportedError, quoted

_MOST_NAMES = 2**16  # of keys, and of tensors
_MOST_ELEMENTS = 2**22  # of all arrays together. The largest tokenisers have under half as many
_MOST_HEADER_BYTES = 2**28
_MOST_DIMENSIONS = 4

# By the numbers that GGUF gives its types of metadata.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_PLAIN = {"F16": "f2", "F32": "f4", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}


class Entry(NamedTuple):
    file: Path
    kind: str
    shape: tuple[int, ...]  # of the values
    stored_shape: tuple[int, ...]  # of the bytes, for a quantised tensor
    dtype: numpy.dtype[Any]
    offset: int

    def read(self) -> NDArray[Any]:
        # Not through a memory map, whose pages would stay in the process's memory.
        with _reading(self.file):
            values = numpy.fromfile(self.file, self.dtype, prod(self.stored_shape), offset=self.offset)
        if values.size < prod(self.stored_shape):
            raise InputError(f"{self.file} was cut short while it was being read")
        return values.reshape(self.stored_shape)


class Header(NamedTuple):
    fields: dict[str, Any]  # but for the tokeniser's merges and scores, which are large
    tensors: dict[str, Entry]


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


@lru_cache(maxsize=4)  # since a model has hundreds of tensors
def _header(file: Path, modified_ns: int, size: int) -> Header:
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise InputError(f"{file} is cut short, or is no GGUF file: it does not start with 'GGUF'")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(file, data).header()


class _Parser:
    """Parses a header. gguf's own reader trusts every count, and takes many seconds over a tokeniser."""

    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self._file, self._data, self._size = file, data, len(data)
        self._at, self._elements = 4, 0
        self._subject = "the header"  # what is being read, for messages

    def header(self) -> Header:
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise InputError(f"{self._file} is big-endian: convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise UnsupportedError(f"{self._file} has version {version} of GGUF, and lt-tuner reads 2 and 3")
        tensor_count, key_count = self._number("Q"), self._number("Q")
        fields = {name: self._value(self._number("I")) for name in self._names(key_count, "key")}
        tensors = {name: self._entry() for name in self._names(tensor_count, "tensor")}
        return Header(fields, self._placed(tensors, fields.get("general.alignment", 32)))

    def _placed(self, tensors: dict[str, Entry], alignment: object) -> dict[str, Entry]:
        """Checks where the tensors lie, and returns them with offsets from the start of the file."""
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise InputError(f"'general.alignment' of {self._file} is {quoted(alignment)}, and no power of 2")
        start = self._at + -self._at % alignment
        spans = sorted(
            (each.offset, each.offset + prod(each.stored_shape) * each.dtype.itemsize, name)
            for name, each in tensors.items()
        )
        for first, end, name in spans:
            self._subject = f"the tensor {quoted(name)}"
            if start + end > self._size:
                raise self._cut_short()
            if first % alignment:
                raise self._damaged(f"does not start at a multiple of {alignment} bytes")
        for (_, end, name), (first, _, other) in pairwise(spans):
            if first < end:
                raise InputError(f"{self._file} is damaged: {quoted(name)} and {quoted(other)} overlap")
        return {name: each._replace(offset=start + each.offset) for name, each in tensors.items()}

    def _names(self, count: int, noun: str) -> Iterator[str]:
        if count > _MOST_NAMES:
            raise InputError(f"{self._file} claims {count:,} {noun}s, and the limit is {_MOST_NAMES:,}")
        seen = set()
        for number in range(1, count + 1):
            self._subject = f"the name of {noun} {number}"
            name = self._string()
            self._subject = f"the {noun} {quoted(name)}"
            if name in seen:
                raise self._damaged("is there twice")
            seen.add(name)
            yield name

    def _entry(self) -> Entry:
        try:
            from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
        except ImportError:
            raise UnsupportedError(
                "reading GGUF files needs the gguf package: pip install 'lt-tuner[gguf]'"
            ) from None

        if not 1 <= (dimensions := self._number("I")) <= _MOST_DIMENSIONS:
            raise self._damaged(f"has {dimensions} dimensions")
        shape, number, offset = self._numbers("Q", dimensions)[::-1], self._number("I"), self._number("Q")
        if number not in GGML_QUANT_SIZES:  # of a later llama.cpp or a fork, so its size is unknown
            return Entry(self._file, f"GGML's type {number}", shape, (0,), numpy.dtype("u1"), offset)
        kind = GGMLQuantizationType(number)
        weights, size = GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % weights:
            raise self._damaged(f"is {shape}, which no {kind.name} tensor can be")
        dtype = numpy.dtype(_PLAIN.get(kind.name, "u1"))
        stored_shape = (*shape[:-1], shape[-1] // weights * size // dtype.itemsize)
        return Entry(self._file, kind.name, shape, stored_shape, dtype, offset)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._array(self._number("I"), self._number("Q"))
        (value,) = self._array(kind, 1)
        return float(str(numpy.float32(value))) if kind == _FLOAT32 else value  # 0.6, not 0.60000002

    def _array(self, kind: int, count: int) -> list[Any]:
        self._elements += count
        if self._elements > _MOST_ELEMENTS:
            raise InputError(
                f"{self._subject} of {self._file} claims {count:,} values, "
                f"and the limit for all keys together is {_MOST_ELEMENTS:,}"
            )
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind == _ARRAY:
            raise UnsupportedError(f"{self._subject} of {self._file} has nested arrays, which are not read")
        if kind not in _NUMBERS:
            raise self._damaged(f"has the type {kind}, which GGUF lacks")
        return list(self._numbers(_NUMBERS[kind], count))

    def _string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        return layout.unpack(self._bytes(layout.size))

    def _bytes(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > self._size:
            raise self._cut_short()
        if self._at > _MOST_HEADER_BYTES:
            raise self._damaged(f"ends beyond a header's limit of {_MOST_HEADER_BYTES >> 20} MiB")
        return self._data[start : self._at]

    def _cut_short(self) -> InputError:
        return InputError(f"{self._file} is cut short or damaged: it ends before {self._subject} does")

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self._file} is damaged: {self._subject} {how}")
