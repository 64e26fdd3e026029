"""Writes problems as the JSON that `--from` reads."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from lt_tuner.errors import InputError
from lt_tuner.problems.demand import Demand, costliest_first
from lt_tuner.store.locations import PathLike


def check_writable(path: PathLike) -> Path:
    """Leaves what the file holds as it is. The path returned outlasts a change of directory."""
    return _write(Path(os.path.expanduser(path)).absolute(), "a", "")


def write_demands(path: PathLike, demands: Iterable[Demand]) -> None:
    lines = ",\n".join(json.dumps(demand.as_json()) for demand in costliest_first(demands))
    _write(check_writable(path), "w", f"[\n{lines}\n]\n")


def _write(path: Path, mode: str, text: str) -> Path:
    try:
        with path.open(mode, encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return path
