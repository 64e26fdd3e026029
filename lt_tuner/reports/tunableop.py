"""Plain cuBLASLt winners as a results file of torch's TunableOp.

torch does not notice when a row's algorithm fails its check: it leaves the output unwritten. So a row is
written only where torch describes the product to cuBLASLt as the search did, and has the workspace.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem
from lt_tuner.problems.problem import storage_dtype
from lt_tuner.problems.rules import RULES
from lt_tuner.reports.entries import CardEntries, Entry
from lt_tuner.reports.text import one_line
from lt_tuner.reports.units import plural
from lt_tuner.store.record import TORCH, Record

_TYPES = {"fp16": "Half", "bf16": "BFloat16", "fp32": "float", "tf32": "tf32"}
# A config's field -> its name in a solution's, in torch's order.
_FIELDS = {
    "id": "id",
    "tile": "tile",
    "stages": "stages",
    "split_k": "splitk",
    "reduction": "red",
    "swizzle": "swizzle",
    "custom": "custom",
    "inner_shape": "inner",
    "cluster": "cluster",
}
_OTHER_WINNERS = {TORCH: "where torch's own choice won", "rewrite": "won by a rewrite"}

TORCHS_WORKSPACE_MIB = 1


@dataclass(frozen=True)
class Results:
    rows: dict[Problem, str]
    left_out: Counter[str]  # reason -> records
    wrong_and_left_out: list[Problem]

    def text(self, validators: Mapping[str, str]) -> str:
        lines = [*(f"Validator,{key},{value}" for key, value in validators.items()), *self.rows.values()]
        return "".join(f"{line}\n" for line in lines)

    def omissions(self) -> Iterator[str]:
        if self.left_out:
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in self.left_out.most_common())
            yield f"Left out {plural(self.left_out.total(), 'record')}: {reasons}."
        for problem in self.wrong_and_left_out:
            yield (
                f"warning: torch is WRONG on {one_line(problem.key)}, which is left out and so stays wrong; "
                "use lt-tuner's dispatcher there"
            )


def results(entries: Sequence[Entry], workspace_mib: int) -> Results:
    rows: dict[Problem, str] = {}
    left_out: Counter[str] = Counter()
    for entry in entries:
        if reason := _reason_left_out(entry, workspace_mib):
            left_out[reason] += 1
        else:
            rows |= {entry.problem.at(m): _row(entry.record, m) for m in entry.served}
    wrong = [each.problem for each in entries if each.torch_is_wrong]
    return Results(rows, left_out, [each for each in wrong if any(each.at(m) not in rows for m in each.rows)])


def _reason_left_out(entry: Entry, workspace_mib: int) -> str | None:
    record, problem = entry.record, entry.problem
    if record.solver != "cublaslt":
        return _OTHER_WINNERS.get(record.solver, "won by a kernel of lt-tuner's")
    if not RULES[problem.op].is_dense or problem.dtype not in _TYPES:
        return "in FP8, FP4 or int8"
    if problem.out_dtype != storage_dtype(problem.dtype):
        return "with an output wider than the operands"
    if problem.epilogue not in ("none", "bias"):
        return "with an activation"
    if problem.has_bias and (problem.batch > 1 or problem.k == 1):
        return "with a bias that torch does not fuse"
    if problem.n == 1:
        # To torch a column is a row-major matrix with rows of 1; to us it is one transposed row.
        return "with N = 1, which torch lays out differently"
    if record.workspace_bytes is None:
        return "that do not say what workspace they need"
    if record.workspace_bytes > workspace_mib * 2**20:
        return f"with more than {workspace_mib} MiB of workspace (see --workspace)"
    whole = all(type(record.config.get(name)) is int for name in _FIELDS)
    if not whole or problem.layout not in ("nn", "nt", "tn", "tt"):
        return "malformed"
    return None if entry.served else "overridden by another record"


def _row(record: Record, m: int) -> str:
    """A line of the file. torch computes b.T @ a.T, so b comes before a, and N before M."""
    problem = record.problem
    (a, b), n, k = tuple(problem.layout), problem.n, problem.k
    kind = "GemmStridedBatched" if problem.batch > 1 else "GemmAndBias" if problem.has_bias else "Gemm"
    batch = f"_B_{problem.batch}" if problem.batch > 1 else ""
    operation = f"{kind}TunableOp_{_TYPES[problem.dtype]}_{(b + a).upper()}"
    parameters = f"{b}{a}_{n}_{m}_{k}{batch}_ld_{n if b == 'n' else k}_{k if a == 'n' else m}_{n}"
    solution = "_".join(f"{theirs}_{record.config[ours]}" for ours, theirs in _FIELDS.items())
    return f"{operation},{parameters},Gemm_Cublaslt_{solution},{record.time_us / 1e3:.6g}"


_FIRST_TORCH = (2, 14)  # to replay cuBLASLt's algorithms
_DEFAULT_TORCH = "2.14.1"
# torch compares its three numbers, without a build's suffix.
_VERSION = re.compile(r"v?(\d{1,3})\.(\d{1,3})\.(\d{1,3})(?:[+.a-z].*)?")


def validators(card: CardEntries, torch_version: str | None) -> dict[str, str]:
    target = card.target
    if "," in target.card or not target.card.isprintable():
        raise InputError(f"a TunableOp file has no quoting, so it cannot name the card {target.card!r}")
    return {
        "PT_VERSION": _default_torch() if torch_version is None else _given_torch(torch_version),
        "CUBLASLT_VERSION": str(target.cublaslt),
        "CUDA_DEVICE": f"{_capability(card)}:{target.card}",
    }


def _given_torch(text: str) -> str:
    if not (match := _VERSION.fullmatch(text.strip())):
        raise InputError(f"--torch-version takes three numbers, such as {_DEFAULT_TORCH}, not {text!r}")
    numbers = tuple(map(int, match.groups()))
    if numbers < _FIRST_TORCH:
        raise InputError(f"--torch-version {text}: TunableOp replays cuBLASLt's algorithms from torch 2.14")
    return ".".join(map(str, numbers))


def _default_torch() -> str:
    try:
        return _given_torch(metadata.version("torch"))
    except (metadata.PackageNotFoundError, InputError):
        return _DEFAULT_TORCH


def _capability(card: CardEntries) -> str:
    for entry in card.entries:
        if (calibration := entry.record.calibration) and calibration.compute_capability:
            return calibration.compute_capability
    raise InputError("torch checks the compute capability, which these records lack: run `search --upgrade`")
