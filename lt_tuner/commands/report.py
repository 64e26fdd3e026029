from pathlib import Path
from typing import Annotated

import typer

import lt_tuner
from lt_tuner.commands import options
from lt_tuner.commands.exits import say

Out = Annotated[Path, options.option("FILE", "The page to write.", *options.OUT_NAMES)]


@options.takes_problems
def report(
    context: typer.Context,
    out: Out = Path("lt-tuner-report.html"),
    cache: options.Cache = None,
    shipped: options.Shipped = False,
    card: options.Card = None,
) -> None:
    """Write an HTML page of stored records' gains, with advice.

    With --from or --model, the page gives the gain on that workload as a whole.
    """
    from lt_tuner.commands.selection import chosen_cards
    from lt_tuner.reports.page import page
    from lt_tuner.reports.units import plural
    from lt_tuner.store.output_file import write_text

    options.check_destinations(context, out)
    cards, workload = chosen_cards(context, cache, shipped, card), options.workload(context)
    # Not their directories, since the page is for sharing.
    sources = [Path(each).name or str(each) for each in (*workload.files, workload.model) if each]
    write_text(out, page(cards, " and ".join(sources) or None, lt_tuner.__version__))
    say(f"Wrote {plural(sum(len(each.entries) for each in cards), 'record')} to {out}.")
