"""A table with columns m, n and k, or a list with one shape on each line."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lt_tuner.errors import InputError, first_line, quoted
from lt_tuner.problems import ProblemOptions, make_problem
from lt_tuner.workloads import rows
from lt_tuner.workloads.findings import Findings

MAX_ROWS = 100_000
MAX_LINE = 2**17  # in characters
IF_EMPTY = "give it columns m, n and k, or one MxNxK on each line"

_DELIMITERS = ",;\t| "
_MOST_TITLE_LINES = 20
_LONGEST_SHAPE = 200
_WORD, _DIGIT = re.compile(r"\w"), re.compile(r"\d")
_TOTAL = re.compile(r"\W*(grand |sub-?)?totals?\W*", re.IGNORECASE)
# A spreadsheet's error in the first column must not hide its row.
_COMMENT = re.compile(r"\s*#(?!N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL)!|NAME\?|#+[,;\t])")
# What is left of a shape whose last or first size is damaged.
_SHAPES_START = re.compile(r"\W*\d[\d.eE+]*\s*[xX×*,;\s]\s*\d")
_SHAPES_END = re.compile(r"([xX×*,;\t] *\d+ *){2}$")


class _Line(NamedTuple):
    number: int
    text: str


class _Header(NamedTuple):
    line: _Line
    delimiter: str


def read_table(content: str, defaults: ProblemOptions, findings: Findings) -> None:
    lines = [_Line(number, text) for number, text in enumerate(content.split("\n"), 1) if text]
    if long := next((line for line in lines if len(line.text) > MAX_LINE), None):
        raise _error_at(long, findings, f"it is over the limit of {MAX_LINE:,} characters")
    worded = [line for line in lines if _WORD.search(line.text)]
    if len(worded) > MAX_ROWS:
        raise InputError(f"{findings.name} has more than the limit of {MAX_ROWS:,} rows")
    if header := _find_header(worded):
        above = [line for line in worded[:_MOST_TITLE_LINES] if line < header.line and not _is_comment(line)]
        findings.skip("row", "above the header", sum(_is_like_a_shape(line.text) for line in above))
        _Table(header, defaults, findings).read(lines)
    else:
        _read_list(worded, defaults, findings)


def _find_header(lines: Sequence[_Line]) -> _Header | None:
    """The header, if there is one. numpy writes it as a comment, which counts if the rows need it."""
    for line in sorted(lines[:_MOST_TITLE_LINES], key=_is_comment):
        for delimiter in _DELIMITERS:
            if not rows.has_sizes(columns := list(map(rows.column_of, _split(line.text, delimiter)))):
                continue
            if not _is_comment(line):
                return _Header(line, delimiter)
            first = next((row.text for row in lines if row > line and not _is_comment(row)), "")
            if columns != ["m", "n", "k"] and 1 < len(columns) == len(_split(first, delimiter)):
                return _Header(line, delimiter)
    return None


class _Table:
    def __init__(self, header: _Header, defaults: ProblemOptions, findings: Findings) -> None:
        self._header, self._defaults, self._findings = header, defaults, findings
        self._columns: list[str] = []
        self._is_exhausted = False
        self._record: list[_Line] = []  # the lines of the row that is being read

    def read(self, lines: Sequence[_Line]) -> None:
        # The csv module sees every line, since only it knows which lie inside a quoted cell.
        try:
            for cells in self._reader(self._feed(lines[lines.index(self._header.line) :])):
                if self._record[1:] or self._is_exhausted:
                    self._check_quotes()
                self._read_row([_bare(cell) for cell in cells], self._record[0])
                self._record = []
        except (InputError, csv.Error) as error:
            raise _error_at(self._record[0], self._findings, first_line(error)) from None

    def _feed(self, lines: Sequence[_Line]) -> Iterator[str]:
        for line in lines:
            text = line.text.lstrip(" #") if line == self._header.line else line.text
            if self._record or line == self._header.line or not _is_comment(line):
                self._record.append(line)
                yield f"{_spaced(text, self._header.delimiter)}\n"
            elif self._columns[0] not in rows.SIZES and self._is_like_a_row(text):
                self._findings.skip("row", "that starts with #", example=f"line {line.number}")
        self._is_exhausted = True

    def _reader(self, lines: Iterator[str], strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._header.delimiter, skipinitialspace=True, strict=strict)

    def _check_quotes(self) -> None:
        """Refuses a quote that is not closed, which would swallow the rows after it."""
        lines = (_spaced(each.text, self._header.delimiter).rstrip() for each in self._record)
        try:
            next(self._reader(lines, strict=True))
        except csv.Error:
            raise InputError("a quote in this row is not closed") from None
        for line in self._record[1:]:
            if self._is_like_a_row(line.text):
                self._findings.skip("line", "like a row, inside a quoted cell", example=f"line {line.number}")

    def _is_like_a_row(self, text: str) -> bool:
        row = rows.row_of(self._columns, _split(text, self._header.delimiter))
        return rows.has_sizes([column for column, cell in row.items() if _DIGIT.search(cell)])

    def _read_row(self, cells: list[str], line: _Line) -> None:
        row, findings = rows.row_of(self._columns, cells), self._findings
        if not any(_DIGIT.search(row.get(size, "")) for size in rows.SIZES):
            if rows.has_sizes(list(map(rows.column_of, cells))):  # the header, or that of a joined file
                self._columns = rows.columns_of(cells, findings)
            elif not self._columns:
                raise InputError("the header's names lie inside one quoted cell")
            elif _WORD.search(line.text):
                _skip(line, findings)
        elif any(cells[len(self._columns) :]):
            raise InputError(f"{len(cells)} cells under a header of {len(self._columns)}")
        elif _TOTAL.fullmatch(next(filter(None, cells))):
            findings.skip("row", "of totals")
        else:
            rows.add_row(row, self._defaults, findings)


def _read_list(lines: Sequence[_Line], defaults: ProblemOptions, findings: Findings) -> None:
    in_title = True
    for line in lines:
        order = re.sub(r"[\Wx]", "", line.text.lower())
        if sorted(order) == ["k", "m", "n"] and order != "mnk":
            advice = "for another order, use a CSV with columns m, n and k"
            raise _error_at(
                line, findings, f"shapes are read as MxNxK, not {'x'.join(order.upper())}; {advice}"
            )
        if _is_comment(line) or not (text := _shape_text(line.text)):
            continue
        try:
            findings.add(make_problem(text, defaults))
            in_title = False
        except InputError as error:
            if not in_title or _is_like_a_shape(text):
                raise _error_at(line, findings, first_line(error)) from None
            _skip(line, findings)


def _shape_text(line: str) -> str:
    """A line of a list without its bullet, its quotes and its comment."""
    text = re.sub(r"^([-*•]|\d+[.)])\s+|(?<=[^,;])#.*", "", line.strip()).strip(" \t,;")
    if '"' in text and len(cells := re.findall(r'"[^"]*"|[^",;\s=]+', text)) > 1:
        text = "x".join(cells)  # the commas inside quotes separate thousands
    return re.sub(r"^=|[\"']", "", text)


def _is_like_a_shape(text: str) -> bool:
    text = text.strip()
    return bool(_SHAPES_START.match(text[:_LONGEST_SHAPE]) or _SHAPES_END.search(text[-_LONGEST_SHAPE:]))


def _is_comment(line: _Line) -> bool:
    return bool(_COMMENT.match(line.text))


def _split(text: str, delimiter: str) -> list[str]:
    """Splits a line into cells, even inside quotes."""
    return [_bare(cell).strip('"') for cell in _spaced(text.lstrip(" #"), delimiter).split(delimiter)]


def _spaced(text: str, delimiter: str) -> str:
    return " ".join(text.split()) if delimiter == " " else text


def _bare(cell: str) -> str:
    """The cell without the marks by which spreadsheets keep a value as text."""
    cell = cell.strip()
    return (cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell).strip("'").strip()


def _error_at(line: _Line, findings: Findings, message: str) -> InputError:
    return InputError(f"{findings.name}, line {line.number}: {message}")


def _skip(line: _Line, findings: Findings) -> None:
    findings.skip("line", "of text", example=f"line {line.number} holds no shape: {quoted(line.text)}")
