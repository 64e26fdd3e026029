"""Reads a kernel's `struct Arguments` from its source, so that the host can fill it by name.

Every field is an 8-byte word, or an array or a struct of them. A word is named as in C++: `grid[1].down`.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lt_tuner.cuda import nvrtc
from lt_tuner.errors import CudaError

POINTER = "P"
# A struct is a mapping and an array a sequence. None zeroes a field that this launch never reads.
Constant = int | float | None | Sequence["Constant"] | Mapping[str, "Constant"]

_NUMBERS = {"i64": "q", "u64": "Q", "double": "d"}
_DECLARATION = re.compile(r"(?:const |alignas\(8\) )*(\w+)(?:<.*>)?(.+)")
_DECLARATOR = re.compile(r"\s*(\*?)\s*(\w+)(?:\[(\w+)\])?")


class Layout(NamedTuple):
    """`codes` has each word's `struct` format, and `fields` the words of each field at every depth."""

    kernel: str
    names: list[str]
    codes: list[str]
    fields: dict[str, range]

    def words(self, name: str) -> range:
        if name not in self.fields:
            raise CudaError(f"the kernel {self.kernel} has no argument {name}")
        return self.fields[name]

    def fill(self, values: dict[int, int | float], name: str, constant: Constant) -> None:
        """Sets the value of each word that a constant has."""
        if isinstance(constant, (int, float)):
            if self.names[word := self.words(name).start] != name:
                raise CudaError(f"the argument {name} of the kernel {self.kernel} is not one number")
            values[word] = constant
        elif constant is None:
            values |= dict.fromkeys(self.words(name), 0)
        elif isinstance(constant, Mapping):
            for member, value in constant.items():
                self.fill(values, f"{name}.{member}", value)
        else:
            for index, value in enumerate(constant):
                self.fill(values, f"{name}[{index}]", value)


@cache
def layout_of(variant: nvrtc.Variant) -> Layout:
    source, layout = _source(variant.path), Layout(variant.path.stem, [], [], {})
    sizes = {**dict(re.findall(r"^constexpr int (\w+) = (\d+);", source, re.M)), **dict(variant.defines)}

    def add(name: str, kind: str, count: str | None = None) -> None:
        start = len(layout.names)
        if count:
            for index in range(int(sizes.get(count, count))):
                add(f"{name}[{index}]", kind)
        elif kind == "*" or kind in _NUMBERS or f"enum {kind} " in source or f"enum class {kind} " in source:
            layout.names.append(name)
            layout.codes.append(POINTER if kind == "*" else _NUMBERS.get(kind, "q"))
        else:
            for member, *declared in _members(variant.path, kind):
                add(f"{name}.{member}", *declared)
        layout.fields[name] = range(start, len(layout.names))

    for member in _members(variant.path, "Arguments"):
        add(*member)
    return layout


@cache
def _source(path: Path) -> str:
    return re.sub(r"//.*", "", "\n".join(nvrtc.sources(path).values()))


@cache
def _members(path: Path, struct: str) -> list[tuple[str, str, str]]:
    """Returns the name, the type or "*", and any array's size of each field. Fields come before methods."""
    refusal = CudaError(f"{path.name} has a {struct} in its arguments that is not plain 8-byte words")
    head = rf"^struct (?:alignas\(\d+\) )?{struct} {{"
    if not (body := re.search(head + r"(.*?)(?:__device__|};)", _source(path), re.M | re.S)):
        raise refusal
    members = []
    for text in body[1].split(";")[:-1]:
        if not (declaration := _DECLARATION.fullmatch(" ".join(text.split()))):
            raise refusal
        for each in declaration[2].split(","):
            if not (declarator := _DECLARATOR.fullmatch(each)):
                raise refusal
            star, name, count = declarator.groups()
            members.append((name, star or declaration[1], count))
    return members
