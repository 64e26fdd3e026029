"""A row of a table, or an object in JSON: what its columns mean, and the problem that it holds."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from lt_tuner.errors import InputError, quoted
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.problem import EPILOGUE_NAMES, EPILOGUES
from lt_tuner.problems.ranges import split_range
from lt_tuner.problems.rules import RULES, over_range, parse_op
from lt_tuner.problems.spelling import Shape, parse_epilogue, parse_size, parse_switch, squeeze
from lt_tuner.workloads.findings import Findings

SIZES = ("m", "n", "k", "shape")

Row = Mapping[str, Any]

_OPTIONS = [field.name for field in fields(ProblemOptions)]
_COLUMNS = {
    squeeze(name): name
    for name in (*SIZES, "first_m", "count", "gpu_us", "batch_invariant", "bias", *_OPTIONS)
} | {
    "counts": "count",
    "calls": "count",
    "mxnxk": "shape",
    "type": "dtype",
    "datatype": "dtype",
    "precision": "dtype",
    "operation": "op",
    "batchsize": "batch",
    "batchcount": "batch",
    "outputdtype": "out_dtype",
}
_BLANK_CELLS = ("", "-", "n/a", "na", "nan", "null", "#n/a")
_EXPORTED_RESULTS = re.compile(
    r"exact_count|card|sm_count|cublaslt|solver|plan|gain|matches_torch|flop|bytes_moved|tried|rejected"
    r"|(time|saved|floor)_us|(torch|heuristic)_(us|verdict|detail)"
)
_LONGEST_US = 1e18


def column_of(heading: str) -> str:
    """The column that a heading names, or "" if it names none."""
    return _COLUMNS.get(squeeze(heading), "")


def has_sizes(columns: Sequence[str]) -> bool:
    return "shape" in columns or {"m", "n", "k"} <= set(columns)


def columns_of(headings: Sequence[str], findings: Findings) -> list[str]:
    columns = list(map(column_of, headings))
    if repeated := sorted(column for column, count in Counter(columns).items() if column and count > 1):
        raise InputError(f"there is more than one column for {', '.join(repeated)}")
    is_our_export = "torch_verdict" in headings
    for heading, column in zip(headings, columns, strict=True):
        if heading and not column and not (is_our_export and _EXPORTED_RESULTS.fullmatch(heading)):
            findings.ignore(heading)
    return columns


def row_of(columns: Sequence[str], values: Iterable[object]) -> Row:
    """The values by column, less those that are blank or ignored."""
    return {
        column: value
        for column, value in zip(columns, values, strict=False)
        if column and value is not None and str(value).lower() not in _BLANK_CELLS
    }


def add_row(row: Row, defaults: ProblemOptions, findings: Findings) -> None:
    if re.fullmatch(r"0(\.0*)?", str(count := row.get("count", 1))):
        findings.skip("row", "with a count of 0")
    else:
        findings.add(_problem(row, defaults), parse_size("count", count), _microseconds(row.get("gpu_us")))


def _problem(row: Row, defaults: ProblemOptions) -> Problem:
    implied = RULES[parse_op(row.get("op", defaults.op))].implied
    said = {name: None if row[name] == implied.get(name) else row[name] for name in _OPTIONS if name in row}
    options = replace(defaults, **said)
    if "bias" in row:
        options = replace(options, epilogue=_with_bias(row, options))
    problem = make_problem(_shape(row), options)
    if row.keys() >= set(SIZES):
        other = make_problem(_shape({size: row[size] for size in "mnk"}), options)
        if (other.m, other.n, other.k) != (problem.m, problem.n, problem.k):
            raise InputError(f"the shape is {problem.shape}, but m, n and k give {other.shape}")
    first = parse_size("first_m", row.get("first_m", problem.rows.start))
    invariant = parse_switch("batch_invariant", row.get("batch_invariant", False))
    problem = over_range(problem, first, invariant)
    # A stretch of one M keeps its key.
    return problem.between(first, problem.m) if "first_m" in row else problem


def _with_bias(row: Row, options: ProblemOptions) -> str:
    has_bias = parse_switch("bias", row["bias"])
    epilogue = EPILOGUES[parse_epilogue(options.epilogue or "none")]
    if "epilogue" in row and epilogue.has_bias and not has_bias:
        raise InputError(f"the epilogue {quoted(row['epilogue'])} has a bias, but the column bias says no")
    return EPILOGUE_NAMES[has_bias, epilogue.activation]


def _shape(row: Row) -> Shape:
    if "shape" in row:
        return row["shape"]  # type: ignore[no-any-return]
    if missing := [size.upper() for size in "mnk" if size not in row]:
        raise InputError(f"no value for {' or '.join(missing)}")
    first, last = split_range(str(row["m"]))
    m, n, k = parse_size("M", last), parse_size("N", row["n"]), parse_size("K", row["k"])
    return (m, n, k) if first is None else f"{first}-{m}x{n}x{k}"


def _microseconds(value: object) -> float | None:
    if value is None:
        return None
    with suppress(ValueError):
        if 0 <= (number := float(str(value))) < _LONGEST_US:
            return number
    raise InputError(f"gpu_us must be a number of microseconds, not {quoted(value)}")
