from itertools import groupby
from typing import Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.errors import printable


@options.takes_problems
def show(
    context: typer.Context,
    cache: options.Cache = None,
    shipped: options.Shipped = True,
    card: options.Card = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add each whole plan, its rate, and what the search tried.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List stored records, with their times and gains.

    Problem options narrow the list, and one that is left out matches anything.
    """
    from lt_tuner.commands.selection import Selection, cache_directories, natural_order, stored_records
    from lt_tuner.commands.tables import print_json, print_legend, print_records
    from lt_tuner.store.locations import shipped_cache

    directories, selection = cache_directories(cache, shipped), Selection(context)
    listed = [each for each in stored_records(directories, card) if selection.wants(each.record.problem)]
    if as_json:
        print_json(
            [
                {
                    "key": each.record.problem.key,
                    "file": str(each.path),
                    "target": each.target.model_dump(),
                    "record": each.record.model_dump(mode="json"),
                }
                for each in listed
            ]
        )
        return
    for (path, target), group in groupby(listed, lambda each: (each.path, each.target)):
        records = sorted((each.record for each in group), key=lambda record: natural_order(record.problem))
        print(printable(f"{path}{' (shipped)' if path.parent == shipped_cache() else ''}"))
        print(target)
        print_records(records, details)
    if not listed:
        print(f"No matching records in {' or '.join(map(str, directories))}. `lt-tuner search` makes them.")
        return
    print_legend([each.record for each in listed])
    if not details:
        print("--details adds each whole plan, its rate, and what the search tried.", flush=True)
    from lt_tuner.checks.installation import Installation  # last, since it waits for torch

    print(Installation().summary(listed))
