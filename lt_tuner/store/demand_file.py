"""Writes problems as the JSON that `--from` reads."""

import json
from collections.abc import Iterable

from lt_tuner.problems.demand import Demand, costliest_first
from lt_tuner.store.locations import PathLike
from lt_tuner.store.output_file import write_text


def write_demands(path: PathLike, demands: Iterable[Demand]) -> None:
    lines = ",\n".join(json.dumps(demand.as_json()) for demand in costliest_first(demands))
    write_text(path, f"[\n{lines}\n]\n")
