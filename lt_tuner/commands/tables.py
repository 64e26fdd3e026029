"""Prints records."""

import json
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from lt_tuner.errors import printable
from lt_tuner.store.record import Record, Rival

# Below this many operations for each byte, memory is the limit on every card that we know.
_MEMORY_BOUND = 100
_MOST_WRAPPED_ROWS = 1000  # rich takes a third of a millisecond over each


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def print_records(title: str, records: Sequence[Record]) -> None:
    costs = [record.interval.invariance_cost if record.interval else None for record in records]
    figures = [
        "torch",
        "heuristic",
        "winner",
        "gain",
        *["invariance"] * any(costs),
        "rate",
        "tried",
        "rejected",
    ]
    rows = [
        [
            record.problem.key,
            _time(record.torch),
            _time(record.heuristic),
            f"{record.time_us:.1f}",
            f"{record.gain:.2f}x" if record.gain else "-",
            *[f"{cost - 1:+.0%}" if cost else "-"] * any(costs),
            _rate(record),
            f"{record.effort.tried:,}",
            f"{sum(record.effort.rejected.values()):,}",
            record.summary,
        ]
        for record, cost in zip(records, costs, strict=True)
    ]
    print(f"{title}; times in microseconds")
    print_table(["problem", *figures, "plan"], figures, rows)
    if any(record.interval for record in records):
        print("A range's figures are for its last M.")
    if any(costs):
        print("invariance: the time that it costs, over the fastest plan seen without it")
    if any(rival and rival.verdict == "less_precise" for r in records for rival in (r.torch, r.heuristic)):
        print("* less precise than fp32 sums allow: it wins only where all precise plans are slower")


def print_table(headings: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The columns named in `figures` are set to the right."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal or len(rows) > _MOST_WRAPPED_ROWS:
        _print_lines(headings, figures, rows)
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in figures else "left", no_wrap=heading in figures
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.width = max(console.width, 100)
    console.print(table)


def _print_lines(headings: Sequence[str], figures: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """One for each row, for grep."""
    cells = [headings, *(list(map(printable, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if heading in figures else str.ljust for heading in headings]
    first, *others = (
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
        for row in cells
    )
    print(first.rstrip(), "-" * len(first), *map(str.rstrip, others), sep="\n", flush=True)


def _time(rival: Rival | None) -> str:
    if rival is not None and rival.verdict == "wrong":
        return "WRONG"
    if rival is None or rival.time_us is None:
        return "-"
    return f"{rival.time_us:.1f}{'*' if rival.verdict == 'less_precise' else ''}"


def _rate(record: Record) -> str:
    if record.flop < _MEMORY_BOUND * record.bytes_moved:
        return f"{record.bytes_moved / record.time_us / 1e3:,.0f} GB/s"
    return f"{record.flop / record.time_us / 1e6:,.0f} TFLOP/s"
