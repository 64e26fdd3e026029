"""Finds the cache directories."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from platformdirs import user_cache_path

from lt_tuner.problems import Problem

CACHE_VARIABLE = "LT_TUNER_CACHE"

PathLike = str | os.PathLike[str]

_searched: list[Path] = []
_listeners: set[Callable[[Sequence[Problem]], None]] = set()


def user_cache(directory: PathLike | None = None) -> Path:
    """Returns `directory`, else `LT_TUNER_CACHE`, else the user's cache directory."""
    chosen = directory or os.environ.get(CACHE_VARIABLE)
    return Path(os.path.expanduser(chosen)).absolute() if chosen else user_cache_path("lt-tuner")


def shipped_cache() -> Path:
    """The records that come with lt-tuner: inside an installed package, or beside a checkout's."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "shipped"
    return installed if os.path.isdir(installed) else package.parent / "cache"


def lookup_order(directory: PathLike | None = None) -> list[Path]:
    """The caches that this process has searched into, latest first; then the user's; then the shipped."""
    return list(dict.fromkeys([*_searched, user_cache(directory), shipped_cache()]))


def note_search(directory: Path, problems: Sequence[Problem]) -> None:
    """Makes what a search of `problems` has left in `directory` count from the next dispatch on."""
    _searched[:] = [directory, *(other for other in _searched if other != directory)]
    for listener in list(_listeners):
        listener(problems)


def forget_searches() -> None:
    _searched.clear()


def on_search(listener: Callable[[Sequence[Problem]], None]) -> None:
    _listeners.add(listener)
