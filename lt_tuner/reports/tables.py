"""Records as CSV, for programs and spreadsheets, and as Markdown, for people."""

import csv
import io
import re
from collections.abc import Sequence

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem
from lt_tuner.problems.rules import OPTION_PARSERS, RULES
from lt_tuner.reports import units
from lt_tuner.reports.entries import CardEntries, Entry
from lt_tuner.reports.text import markdown_table, markdown_text, one_line
from lt_tuner.store.record import Rival, Target

# Also after a semicolon, at which many locales' spreadsheets start a cell.
_FORMULA_START = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')
_LAST_OPTIONS = ("fusion", "experts", "top_k")
_FIGURES = ["calls", "torch", "heuristic", "winner", "gain", "saved", "of limit"]


def csv_text(cards: Sequence[CardEntries]) -> str:
    """A CSV that `--from` reads back. New columns go last, so that the others keep their places."""
    rows = [_csv_row(card.target, entry) for card in cards for entry in card.entries]
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _safe_cell(value) for name, value in row.items()} for row in rows)
    return stream.getvalue()


def markdown(cards: Sequence[CardEntries]) -> str:
    return "\n".join(map(_markdown_section, cards))


def _csv_row(target: Target, entry: Entry) -> dict[str, object]:
    record, problem, heuristic = entry.record, entry.problem, entry.record.heuristic
    return {
        "op": problem.op,
        "shape": problem.shape,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        **{name: _option(problem, name) for name in OPTION_PARSERS if name not in _LAST_OPTIONS},
        "dim": 1 if RULES[problem.op].is_scan else None,
        "count": max(1, round(entry.calls)),  # a shape file's counts are whole, and 0 drops the row
        "exact_count": _rounded(entry.calls),
        "batch_invariant": problem.batch_invariant,
        "card": target.card,
        "sm_count": target.sm_count,
        "cublaslt": target.cublaslt,
        "solver": record.solver,
        "plan": record.summary,
        "time_us": record.time_us,
        "gain": entry.gain,
        "saved_us": _rounded(entry.saved_us),
        "torch_us": entry.torch_us,
        "torch_verdict": record.torch.verdict,
        "torch_detail": record.torch.detail,
        "heuristic_us": heuristic and heuristic.time_us,
        "heuristic_verdict": heuristic and heuristic.verdict,
        "matches_torch": record.matches_torch,
        "flop": record.flop,
        "bytes_moved": record.bytes_moved,
        "floor_us": _rounded(entry.floor and entry.floor.time_us),
        "tried": record.effort.tried,
        "rejected": sum(record.effort.rejected.values()),
        **{name: getattr(problem, name) or "" for name in _LAST_OPTIONS},
    }


def _option(problem: Problem, name: str) -> object:
    """An option's value, or None if the operation implies one that the option cannot spell."""
    value = getattr(problem, name)
    try:
        OPTION_PARSERS[name](value)
    except InputError:
        return None
    return value


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 6)


def _safe_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return _FORMULA_START.sub(r"\1'", one_line(value)) if isinstance(value, str) else value


def _markdown_section(card: CardEntries) -> str:
    rows = [
        [
            entry.problem.key,
            units.count(entry.calls),
            _rival(entry.record.torch),
            _rival(entry.record.heuristic),
            units.duration(entry.record.time_us),
            units.ratio(entry.gain),
            units.duration(entry.saved_us),
            _share_of_limit(entry),
            entry.record.summary,
        ]
        for entry in card.entries
    ]
    table = markdown_table(["problem", *_FIGURES, "plan"], rows, figures=_FIGURES)
    note = "GPU times of one call; saved is over all calls."
    if any(entry.problem.first_m for entry in card.entries):
        note += " A range's figures are for its last M."
    section = f"## {markdown_text(str(card.target))}\n\n{table}\n{note}\n"
    if card.coverage:
        section += f"\n{card.coverage}\n"
        if gaps := [[gap.problem.key, gap.percent] for gap in card.coverage.gaps]:
            section += "\n" + markdown_table(["no record", "of the time"], gaps, figures=["of the time"])
    return section


def _rival(rival: Rival | None) -> str:
    if rival is None:
        return units.MISSING
    if rival.verdict == "wrong":
        return "WRONG"
    return units.duration(rival.time_us) + " (less precise)" * (rival.verdict == "less_precise")


def _share_of_limit(entry: Entry) -> str:
    if entry.floor is None:
        return "not measured"
    return f"{'≥ ' if entry.floor.unmeasured else ''}{entry.share_of_limit:.0%}"
