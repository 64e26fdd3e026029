"""Reads a checkpoint's JSON files, and checks the types of their values."""

import json
from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from lt_tuner.errors import InputError, first_line, quoted

MAX_BYTES = 2**27  # the index of a trillion parameters takes a fifth of it

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "an object"}


def read_json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        content = file.read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None
    return parse_json(content, file)


def parse_json(content: str | bytes, file: Path) -> dict[str, Any]:
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file}, which is not valid JSON: {first_line(error)}") from None
    if not isinstance(values, dict):
        raise InputError(f"{file} holds no JSON object")
    return values


def field(values: Mapping[str, Any], key: str, kind: Any, title: str) -> Any:
    """Returns the value, or None if it is null or absent. `kind` is a type such as `int | list[int]`."""
    if (value := values.get(key)) is not None and not _fits(value, kind):
        raise InputError(
            f"{quoted(key)} in {title} makes no sense: it must be {_described(kind)}, not {quoted(value)}"
        )
    return value


def _fits(value: object, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_fits(value, each) for each in get_args(kind))
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_fits(each, *get_args(kind)) for each in value)
    return type(value) is kind or (kind is float and type(value) is int)


def _described(kind: Any) -> str:
    if isinstance(kind, UnionType):
        return ", or ".join(map(_described, get_args(kind)))
    return f"a list whose items are each {_described(*get_args(kind))}" if get_origin(kind) else _WORDS[kind]
