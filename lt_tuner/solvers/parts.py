"""Helpers for solvers whose plans are made of another solver's. A config lists those as its `parts`."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

from lt_tuner.solvers.base import Configs, Space
from lt_tuner.store.record import Config

_INNER_FAMILIES = 2
_INNER_PICKS = 3


def parts_in(config: Config, count: int) -> list[Config] | None:
    """The config's parts, or None unless it lists exactly `count`."""
    parts = config.get("parts")
    configs = [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return configs if configs == parts and len(configs) == count else None


class PartsSpace(Space):
    """Searches the first part's space. The other parts, which are smaller, take the heuristic's picks."""

    def __init__(self, spaces: Sequence[tuple[Config, Sequence[Space]]]) -> None:
        # For each way to divide the problem, the rest of its config and the spaces of its parts.
        self._spaces = spaces

    def first_picks(self) -> list[Config]:
        return [
            {**way, "parts": [*parts]}
            for way, (first, *others) in self._spaces
            for parts in zip(
                first.first_picks()[:_INNER_PICKS],
                *(cycle(each.first_picks()) for each in others),
                strict=False,
            )
        ]

    def families(self) -> list[Configs]:
        return [
            _with_first(way, family, [each.first_picks()[0] for each in others])
            for way, (first, *others) in self._spaces
            for family in first.families()[:_INNER_FAMILIES]
        ]

    def neighbours(self, config: Config) -> Configs:
        parts: Any = config["parts"]
        way, spaces = next(each for each in self._spaces if each[0].items() <= config.items())
        for at, space in enumerate(spaces[1:], 1):
            yield from (
                {**way, "parts": [*parts[:at], pick, *parts[at + 1 :]]} for pick in space.first_picks()
            )
        yield from _with_first(way, spaces[0].neighbours(parts[0]), parts[1:])


def _with_first(way: Config, firsts: Configs, others: Sequence[Config]) -> Configs:
    return (first and {**way, "parts": [first, *others]} for first in firsts)
