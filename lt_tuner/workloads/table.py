"""A table with columns m, n and k, or a list with one shape on each line."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from lt_tuner.errors import InputError, LtTunerWarning
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.spelling import parse_size, squeeze

MAX_ROWS = 100_000

_DELIMITERS = ",;\t| "
_MOST_TITLE_LINES = 20
_OPTIONS = [field.name for field in fields(ProblemOptions)]
_COLUMNS = {squeeze(name): name for name in ("m", "n", "k", "shape", *_OPTIONS)} | {
    "mxnxk": "shape",
    "type": "dtype",
    "datatype": "dtype",
    "batchsize": "batch",
    "batchcount": "batch",
    "outputdtype": "out_dtype",
}
_BLANK_CELLS = ("", "-", "n/a", "na", "nan", "null", "#n/a")


class _Line(NamedTuple):
    number: int
    text: str


def read_table(name: str, lines: Sequence[str], defaults: ProblemOptions) -> list[Problem]:
    kept = [_Line(number, text) for number, text in enumerate(lines, 1) if re.search(r"\w", text)]
    if len(kept) > MAX_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_ROWS:,} rows")
    for position, line in enumerate(kept[:_MOST_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            columns = _columns(line.text.lstrip("#"), delimiter)
            if {"m", "n", "k"} <= set(columns) or "shape" in columns:
                problems = list(_table_rows(name, kept[position + 1 :], delimiter, columns, defaults))
                return _some(name, problems)
    return _some(name, list(_listed_shapes(name, kept, defaults)))


def _table_rows(
    name: str, lines: Sequence[_Line], delimiter: str, columns: Sequence[str], defaults: ProblemOptions
) -> Iterator[Problem]:
    if repeated := sorted({column for column in columns if column and columns.count(column) > 1}):
        raise InputError(f"{name}: the header has more than one column for {', '.join(repeated)}")
    # The reader sees all the lines, since a quoted note may run over several.
    lines = [line for line in lines if not line.text.lstrip().startswith("#")]
    reader = csv.reader(
        (_spaced(line.text, delimiter) for line in lines), delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            line = lines[reader.line_num - 1]
            if _columns(line.text, delimiter) == columns:
                continue  # the header again, where two files were joined
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise InputError(f"{len(cells)} cells under a header of {len(columns)}")
            row = {
                column: value
                for column, cell in zip(columns, cells, strict=False)
                if column and (value := _bare(cell)).lower() not in _BLANK_CELLS
            }
            if not any(re.search(r"\d", row.get(size, "")) for size in ("m", "n", "k", "shape")):
                _warn_skipped(name, line)
                continue
            shape = row.get("shape") or [parse_size(size.upper(), row.get(size, "")) for size in "mnk"]
            yield make_problem(shape, replace(defaults, **{key: row[key] for key in _OPTIONS if key in row}))
    except (InputError, csv.Error) as error:
        raise InputError(f"{name}, line {lines[reader.line_num - 1].number}: {error}") from None


def _listed_shapes(name: str, lines: Sequence[_Line], defaults: ProblemOptions) -> Iterator[Problem]:
    in_title = True
    for line in lines:
        text = re.sub(r"^[-*•]\s+|[\"']", "", line.text.partition("#")[0].strip()).strip(" \t,;")
        if not text:
            continue
        if in_title and not re.match(r"\W*\d+\s*[xX×*,;\s]\s*\d", text):
            _warn_skipped(name, line)
            continue
        in_title = False
        try:
            yield make_problem(text, defaults)
        except InputError as error:
            raise InputError(f"{name}, line {line.number}: {error}") from None


def _columns(text: str, delimiter: str) -> list[str]:
    """The meaning of each cell of a header, or "" for one that has none."""
    return [
        _COLUMNS.get(squeeze(_bare(cell).strip('"')), "")
        for cell in _spaced(text, delimiter).split(delimiter)
    ]


def _spaced(text: str, delimiter: str) -> str:
    return " ".join(text.split()) if delimiter == " " else text


def _bare(cell: str) -> str:
    """Without the marks by which spreadsheets keep a value as text."""
    return re.sub(r'^="(.*)"$', r"\1", cell.strip()).strip("'").strip()


def _warn_skipped(name: str, line: _Line) -> None:
    warnings.warn(
        f"{name}, line {line.number} holds no shape: {line.text.strip()[:60]!r}", LtTunerWarning, stacklevel=2
    )


def _some(name: str, problems: list[Problem]) -> list[Problem]:
    if not problems:
        raise InputError(f"{name} holds no shapes: give it columns m, n and k, or one MxNxK on each line")
    return problems
