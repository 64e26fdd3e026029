"""The JSON that lt-tuner writes: a list of problems, a cache file, or the output of `show` or `search`."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lt_tuner.errors import InputError, first_line
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.rules import RULES, parse_op
from lt_tuner.workloads import rows
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.text import count_lines

START = re.compile(r'^[ \t]*(?:(?:\[\s*)?\{\s*["}]|\[\s*\]\s*\Z)', re.MULTILINE)
IF_EMPTY = "give it a list of objects with m, n and k"


def read_json(content: str, options: ProblemOptions, findings: Findings) -> None:
    entries = (entry for value in _values(content, findings) for entry in _entries(value, findings.name))
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, dict) and "record" in entry:
            if entry["record"] is None:
                findings.skip("result", "with no record")
                continue
            entry = entry["record"]
        try:
            _read_entry(entry, options, findings)
        except InputError as error:
            raise InputError(f"{findings.name}, entry {number}: {first_line(error)}") from None


def _values(content: str, findings: Findings) -> Iterator[object]:
    """Yields each JSON value. Joined files have several, and a command's messages may lie around them."""
    end = 0
    while start := START.search(content, end):
        findings.skip_other_output(count_lines(content[end : start.start()].encode()))
        try:
            value, end = json.JSONDecoder().raw_decode(content, start.end() - len(start[0].lstrip()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{findings.name} is not valid JSON: {first_line(error)}") from None
        yield value
    findings.skip_other_output(count_lines(content[end:].encode()))


def _entries(value: Any, name: str) -> list[Any]:
    if isinstance(value, list):
        return value
    if "model_type" in value or "architectures" in value:
        raise InputError(f"{name} is a model's config: pass it as --model, with --tokens")
    records = value.get("records")
    return list(records.values()) if isinstance(records, dict) else [value]


def _read_entry(entry: object, options: ProblemOptions, findings: Findings) -> None:
    if not isinstance(entry, dict):
        raise InputError("it is not an object with m, n and k")
    if isinstance(problem := entry.get("problem"), dict):  # one of our results, whose other keys are figures
        entry = {**{key: entry.get(key) for key in ("count", "gpu_us")}, **problem}
    row = rows.row_of(rows.columns_of(list(entry), findings), entry.values())
    # Our JSON has these empty where a problem has none, which no default may fill in.
    row = {**{key: "" for key in ("layout", "fusion") if entry.get(key) == ""}, **row}
    # It gives a scan three sizes, and that runs along the middle one.
    is_scan = RULES[parse_op(row.get("op", options.op))].is_scan
    dim = options.dim if "shape" in row else 1
    rows.add_row(row, replace(options, dim=dim if is_scan else None), findings)
