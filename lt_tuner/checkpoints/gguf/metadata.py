"""Typed access to a GGUF file's metadata, which notes the keys that nothing has read."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lt_tuner.errors import InputError, UnsupportedError, quoted

_REQUIRED: Any = object()


class Metadata:
    """The keys under one prefix, such as "llama.". A key with no default must be in the file."""

    def __init__(self, fields: Mapping[str, Any], title: str, prefix: str) -> None:
        self.title, self._prefix = title, prefix
        self._values = {key.removeprefix(prefix): fields[key] for key in fields if key.startswith(prefix)}
        self._read = set[str]()

    def integer(self, key: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        return self.get(
            key,
            default,
            f"a whole number from {least} to 2**32 - 1",
            lambda value: type(value) is int and least <= value < 2**32,
        )

    def integer_of_every_layer(self, key: str, layers: int, default: Any = _REQUIRED) -> Any:
        """Reads a size that the file may give once, or once for each layer."""
        sizes = self._values.get(key)
        if isinstance(sizes, list) and len(sizes) == layers and type(sizes[0]) is int:
            if len(set(sizes)) > 1:
                raise self.unsupported(key, "lt-tuner loads only models whose layers have one size")
            self._values[key] = sizes[0]
        return self.integer(key, default)

    def number(self, key: str, default: Any = _REQUIRED, least: float = 0, most: float = math.inf) -> Any:
        value = self.get(
            key,
            default,
            f"a finite number in [{least}, {most}]",
            lambda value: type(value) in (int, float) and math.isfinite(value) and least <= value <= most,
        )
        return None if value is None else float(value)

    def positive(self, key: str, default: Any = _REQUIRED) -> Any:
        if (value := self.number(key, default)) == 0:
            raise self.damaged(key, "it must be above 0")
        return value

    def text(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, "a string", lambda value: type(value) is str)

    def array(self, key: str, kind: type) -> Any:
        """Reads an array, which is empty if the file lacks the key."""
        return self.get(
            key,
            [],
            f"an array of {kind.__name__}",
            lambda value: type(value) is list and all(type(each) is kind for each in value),
        )

    def get(self, key: str, default: Any, wanted: str, is_valid: Callable[[Any], bool]) -> Any:
        self._read.add(key)
        if key not in self._values:
            if default is _REQUIRED:
                raise InputError(f"{self.title} lacks the key {self._prefix + key!r}")
            return default
        if not is_valid(self._values[key]):
            raise self.damaged(key, f"it must be {wanted}")
        return self._values[key]

    def require(self, key: str, only: object) -> None:
        """Refuses any value of an optional key but the one that lt-tuner computes."""
        kinds = (int, float) if type(only) is float else (type(only),)
        if self.get(key, only, f"of type {type(only).__name__}", lambda value: type(value) in kinds) != only:
            raise self.unsupported(key, f"lt-tuner computes this model only with {only!r}")

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def refuse_unread(self) -> None:
        if unread := [quoted(self._prefix + key) for key in self._values if key not in self._read]:
            raise UnsupportedError(
                f"{self.title} has metadata that may change the model's results, and that lt-tuner does not "
                f"apply: {', '.join(unread[:8])}{', ...' * (len(unread) > 8)}"
            )

    def damaged(self, key: str, why: str) -> InputError:
        return InputError(self._about(key, why))

    def unsupported(self, key: str, why: str) -> UnsupportedError:
        return UnsupportedError(self._about(key, why))

    def _about(self, key: str, why: str) -> str:
        value = self._values.get(key, "not given")
        shown = value if isinstance(value, int | float) or key not in self._values else quoted(value)
        return f"{self._prefix + key!r} of {self.title} is {shown}, but {why}"
