from pathlib import Path
from typing import Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.errors import InputError
from lt_tuner.problems.workload_entry import costliest_first


@options.takes_problems
def shapes(
    context: typer.Context,
    paths: Annotated[list[Path] | None, typer.Argument(metavar="FILE")] = None,
    as_json: options.Json = False,
) -> None:
    """List the problems in a file or a model, the costliest first.

    Each FILE is read as by --from. A share is of the workload's GPU time.
    """
    from lt_tuner.commands.tables import print_json, print_table

    entries = costliest_first(options.workload(context).entries(options.problem_options(context)))
    if not entries:
        raise InputError("nothing to read: give a FILE or --model NAME")
    if as_json:
        print_json([entry.as_json() for entry in entries])
        return
    total_us = sum(entry.cost_us for entry in entries) or 1
    figures = ["count", "share" if all(each.gpu_us is not None for each in entries) else "estimated share"]
    rows = [[each.problem.key, f"{each.count:,}", f"{each.cost_us / total_us:.1%}"] for each in entries]
    print_table(["problem", *figures], rows, figures)
