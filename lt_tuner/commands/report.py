"""`lt-tuner report`, and the choice of records that `export` shares with it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lt_tuner
from lt_tuner.commands import options
from lt_tuner.commands.exits import say
from lt_tuner.commands.options import check_destinations
from lt_tuner.errors import InputError

if TYPE_CHECKING:
    from lt_tuner.reports.entries import CardEntries

_MOST_LISTED = 20

Shipped = Annotated[bool, typer.Option(help="Also use the records that come with lt-tuner.")]


@options.takes_problems
def report(
    context: typer.Context,
    out: Annotated[Path, typer.Option(*options.OUT_NAMES, metavar="FILE", help="The page to write.")] = Path(
        "lt-tuner-report.html"
    ),
    cache: options.Cache = None,
    shipped: Shipped = False,
    card: options.Card = None,
) -> None:
    """Write stored records as one HTML page: gains, time saved, limits, rejections and advice."""
    from lt_tuner.reports.page import page
    from lt_tuner.reports.units import counted
    from lt_tuner.store.output_file import write_text

    check_destinations(context, out)
    cards, workload = chosen_cards(context, cache, shipped, card), options.workload(context)
    # Not their directories, since the page is for sharing.
    sources = [Path(each).name or str(each) for each in (*workload.files, workload.model) if each]
    write_text(out, page(cards, " and ".join(sources) or None, lt_tuner.__version__))
    say(f"Wrote {counted(sum(len(each.entries) for each in cards), 'problem')} to {out}.")


def chosen_cards(
    context: typer.Context, cache: Path | None, shipped: bool, card: str | None
) -> list["CardEntries"]:
    """At least one, each with at least one entry."""
    from lt_tuner.commands.selection import Selection, cache_directories, natural_order, stored_records
    from lt_tuner.reports.coverage import coverage_of
    from lt_tuner.reports.entries import by_card

    directories, selection = cache_directories(cache, shipped), Selection(context)
    # Records that are not selected are still evidence for advice, and may override one that is.
    listed = stored_records(directories, card)
    cards = by_card(listed, selection.wants, selection.calls, lambda message: say(f"warning: {message}"))
    if not cards:
        hint = "" if shipped else ", and --shipped adds those that come with lt-tuner"
        places = " or ".join(map(str, directories))
        raise InputError(f"no matching records in {places}: `lt-tuner search` makes them{hint}")
    for each in cards:
        each.entries.sort(key=lambda entry: natural_order(entry.problem))
    if not selection.workload:
        return cards
    cards = [
        replace(each, coverage=coverage_of(selection.workload, (record.problem for record in each.records)))
        for each in cards
    ]
    for each in cards:
        if each.coverage and (gaps := each.coverage.gaps):
            lines = [f"{gap.percent:>10}  {gap.problem}" for gap in gaps[:_MOST_LISTED]]
            more = [f"and {len(gaps) - _MOST_LISTED:,} more"] * (len(gaps) > _MOST_LISTED)
            say("\n".join([f"warning: {each.target.card}: {each.coverage}", *lines, *more]))
    return cards
