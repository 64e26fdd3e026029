"""The CSV files of PyTorch's TunableOp: untuned products, or results."""

import re
from collections.abc import Iterable

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.operands import Matrix, known_dtype, problem_of
from lt_tuner.workloads.text import line_blocks

IF_EMPTY = "it has no TunableOp row of a product that can be tuned"

_MOST_KNOWN = 4096
_MARKS = (rb"tunableop_[\w:<>]{1,80}[^\w:<>]{1,80}[nt]{2}_\d", rb"validator\W{1,80}pt_version")
_ROW = re.compile(
    r"(?P<kind>gemm|gemmandbias|gemmstridedbatched|scaledgemm)tunableop_(?P<types>[\w:<>]{1,80})_[nt]{2}\W+"
    r"(?P<transa>[nt])(?P<transb>[nt])_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(?P<fields>\w*)(?P<rest>.*)"
)
# Spreadsheets that separate with semicolons write a decimal comma.
_MILLISECONDS = re.compile(r"\W+[a-z][\w.:<>-]*[\"'\s,;|]+(\d+(?:[.,]\d+)?(?:e[-+]?\d{1,2})?)(?![\w.])")
_TYPE = re.compile(r"float[48]_[^_]+(?:_x2)?|[^_]+")
_TYPES = {
    "half": "fp16",
    "bfloat16": "bf16",
    "float": "fp32",
    "tf32": "tf32",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}
_FIELDS = {
    "b": re.compile(r"_b_(\d+)"),
    "ld": re.compile(r"_ld_(\d+)_(\d+)_\d+"),
    "rw": re.compile(r"_rw_([01])"),
    "bias": re.compile(r"_bias_(none|half|bfloat16|float)"),
}


def is_in(text: bytes) -> bool:
    return any(re.search(mark, text) for mark in _MARKS)


def read(blocks: Iterable[bytes], options: ProblemOptions, findings: Findings) -> None:
    seen, known = set[str](), dict[str, Problem]()  # the names of fields, and the rows that were parsed
    for block in line_blocks(blocks):
        for line in block.decode(errors="replace").splitlines(keepends=True):
            if row := _ROW.search(line):
                _read_row(row, seen, known, options, findings)
            elif "tunableop_" in line:
                findings.skip_damaged("row")
            elif re.search(r"\w", line) and not re.match(r"\W*(validator\b|sep=)", line):
                findings.skip_other_output(1)


def _read_row(
    row: re.Match[str], seen: set[str], known: dict[str, Problem], options: ProblemOptions, findings: Findings
) -> None:
    fields = {name: found for name, pattern in _FIELDS.items() if (found := pattern.search(row["fields"]))}
    needed = set(row["fields"].split("_")) & set(_FIELDS)
    if row["kind"] == "gemmstridedbatched":
        needed.add("b")
    if not row["rest"] and not row.string.endswith(("\n", "\r")):
        # Cut short, the last row can pass for one from an older torch, which wrote fewer fields.
        needed |= seen & ({"ld", "rw", "bias"} if row["kind"] == "scaledgemm" else {"ld"})
    seen.update(fields)
    try:
        if not needed <= set(fields):
            raise ValueError
        problem = known.get(call := row[0].removesuffix(row["rest"])) or _problem(row, fields, options)
    except InputError as error:
        findings.refuse("row", error)
    except ValueError:
        findings.skip_damaged("row")
    else:
        if len(known) < _MOST_KNOWN:
            known[call] = problem
        time = _MILLISECONDS.match(row["rest"])
        microseconds = 1000 * float(time[1].replace(",", ".")) if time else 0
        findings.add(problem, 1, microseconds if 0 < microseconds < float("inf") else None)


def _problem(row: re.Match[str], fields: dict[str, re.Match[str]], options: ProblemOptions) -> Problem:
    types = [known_dtype(name, _TYPES) for name in _TYPE.findall(row["types"])]
    if row["kind"] == "scaledgemm":
        # The types are in torch's order, unlike the sizes.
        dtype, dtype_b, out_dtype = types
        said = ProblemOptions(
            out_dtype=out_dtype,
            scale_mode=("tensor", "row")[int(fields["rw"][1])] if "rw" in fields else options.scale_mode,
            epilogue="bias" if "bias" in fields and fields["bias"][1] != "none" else None,
            fast_accum=options.fast_accum,
        )
    else:
        dtype = dtype_b = types[0] if types else ""
        said = ProblemOptions(epilogue="bias" if row["kind"] == "gemmandbias" else None)
    m, n, k = (int(row[size]) for size in "mnk")
    batch = int(fields["b"][1]) if "b" in fields else 1
    ld_b, ld_a = map(int, fields["ld"].groups()) if "ld" in fields else (None, None)
    # The row describes the column-major product b.T @ a.T, so b comes first.
    letter_b, letter_a = row["transa"], row["transb"]
    a, b = _matrix(dtype, m, k, letter_a, ld_a, batch), _matrix(dtype_b, k, n, letter_b, ld_b, batch)
    return problem_of(a, b, said)


def _matrix(dtype: str, rows: int, columns: int, letter: str, ld: int | None, batch: int) -> Matrix:
    strides = (ld or columns, 1) if letter == "n" else (1, ld or rows)
    return Matrix(dtype, rows, columns, *strides, batch=batch)
