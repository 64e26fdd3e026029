"""Prints tables that fit a terminal."""

import json
import shutil
import sys
from collections.abc import Collection, Sequence
from textwrap import TextWrapper

from lt_tuner.errors import printable
from lt_tuner.reports.units import three_digits
from lt_tuner.store.record import Record, Rival

# Below this many operations for each byte, memory is the limit on every card that we know.
_MEMORY_BOUND = 100
_NARROWEST = 24  # of the first column, which wraps


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def terminal_columns() -> int:
    """The width to wrap at. A pipe has none, so that grep finds whole lines."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else sys.maxsize


def wrapped(text: str, width: int, indent: int = 0, hanging: int = 2) -> list[str]:
    """Breaks text into lines at spaces only, so that a shape or a path can be copied whole."""
    indents = " " * indent, " " * (indent + hanging)
    return TextWrapper(width, *indents, break_long_words=False, break_on_hyphens=False).wrap(text)


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], figures: Collection[str] = ()
) -> None:
    """Prints rows under headings, with the columns named in `figures` set to the right.

    Cells beyond the last heading are notes, which go below their row. The first column and notes wrap.
    """
    cells = [list(map(printable, row)) for row in (headings, *rows)]
    first, *widths = (max(len(row[at]) for row in cells) for at in range(len(headings)))
    columns = terminal_columns()
    first = min(first, max(columns - sum(widths) - 2 * len(widths), _NARROWEST))
    pads = [str.rjust if heading in figures else str.ljust for heading in headings[1:]]
    lines = []
    for name, *others in cells:
        start, *rest = wrapped(name, first) or [""]
        padded = (pad(cell, width) for pad, cell, width in zip(pads, others, widths, strict=False))
        lines += ["  ".join([start.ljust(first), *padded]).rstrip(), *rest]
        lines += (line for note in others[len(widths) :] for line in wrapped(note, columns, 4, 0))
    lines.insert(1, "-" * (first + sum(widths) + 2 * len(widths)))
    print(*lines, sep="\n", flush=True)


def print_records(records: Sequence[Record], details: bool) -> None:
    """Prints a table for each operation, so that one's long names do not widen the others' rows."""
    for op in dict.fromkeys(record.problem.op for record in records):
        group = [record for record in records if record.problem.op == op]
        rows = [_row(record) for record in group]
        filled = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
        notes = [_details(record) if details else [] for record in group]
        cells = [[*map(row.__getitem__, filled), *note] for row, note in zip(rows, notes, strict=True)]
        print()
        print_table(filled, cells, figures=("torch", "winner", "gain", "invariance"))
    print()


def print_legend(records: Sequence[Record]) -> None:
    print("Times are GPU microseconds a call, and gain is torch's time over the winner's.")
    if any(record.interval for record in records):
        print("A range's figures are for its last M.")
    if any(record.interval and record.interval.invariance_cost for record in records):
        print("invariance: the time that it costs, over the fastest plan seen without it")
    if any(rival and rival.verdict == "less_precise" for r in records for rival in (r.torch, r.heuristic)):
        print("* less precise than fp32 sums allow; it wins only if precise plans are slower")


def _row(record: Record) -> dict[str, str]:
    cost = record.interval and record.interval.invariance_cost
    return {
        "problem": record.problem.key,
        "torch": _time(record.torch),
        "winner": f"{record.time_us:.1f}",
        "gain": f"{three_digits(record.gain)}x" if record.gain else "-",
        "invariance": f"{cost - 1:+.0%}" if cost else "-",
        "plan": record.summary.split(",")[0].split(":")[0],
    }


def _details(record: Record) -> list[str]:
    heuristic = f"; cuBLASLt's heuristic {_time(record.heuristic)}" if record.heuristic else ""
    effort = f"{record.effort.tried:,} tried, {sum(record.effort.rejected.values()):,} rejected"
    return [f"plan: {record.summary}", f"{_rate(record)}; {effort}{heuristic}"]


def _time(rival: Rival) -> str:
    if rival.verdict == "wrong":
        return "WRONG"
    if rival.time_us is None:
        return "-"
    return f"{rival.time_us:.1f}{'*' if rival.verdict == 'less_precise' else ''}"


def _rate(record: Record) -> str:
    if record.flop < _MEMORY_BOUND * record.bytes_moved:
        return f"{record.bytes_moved / record.time_us / 1e3:,.0f} GB/s"
    return f"{record.flop / record.time_us / 1e6:,.0f} TFLOP/s"
