"""Prints records."""

import json
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from lt_tuner.store.record import Record, Rival

# Below this many operations for each byte, memory is the limit on every card that we know.
_MEMORY_BOUND = 100
_UNLIMITED_WIDTH = 1000


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_records(title: str, records: Sequence[Record]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("problem")
    for heading in ("torch", "heuristic", "winner", "gain", "rate", "tried", "rejected"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("plan")
    for record in records:
        table.add_row(
            record.problem.key,
            _time(record.torch),
            _time(record.heuristic),
            f"{record.time_us:.1f}",
            f"{record.gain:.2f}x" if record.gain else "-",
            _rate(record),
            f"{record.effort.tried:,}",
            f"{sum(record.effort.rejected.values()):,}",
            record.summary,
        )
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH  # one line for each record, for grep
    console.width = max(console.width, 100)
    console.print(f"{title}; times in microseconds", soft_wrap=True)
    console.print(table)
    if any(rival and rival.verdict == "less_precise" for r in records for rival in (r.torch, r.heuristic)):
        console.print(
            "* less precise than fp32 sums allow: it wins only where all precise plans are slower",
            soft_wrap=True,
        )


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
