"""Made-up records, and the command line in this process."""

import sys
import warnings
from typing import NamedTuple

import pytest

from lt_tuner.commands import main
from lt_tuner.problems.problem import BITS
from lt_tuner.store import cache_file
from lt_tuner.store.record import Calibration, Effort, Record, Rival, Target
from tests.helpers import problem

H200 = Target(card="NVIDIA H200", sm_count=132, cublaslt=130100)
A100 = Target(card="NVIDIA A100-SXM4-80GB", sm_count=108, cublaslt=130100)
WRONG = Rival(verdict="wrong", detail="3,259 of 4,096 outputs are off on exact data")
UNAVAILABLE = Rival(verdict="unavailable", detail="torch has no such operation")
ALGORITHM = {
    "id": 66,
    "tile": 15,
    "stages": 35,
    "split_k": 4,
    "reduction": 2,
    "swizzle": 1,
    "custom": 7,
    "inner_shape": 0,
    "cluster": 3,
}


def rates(read_gb_s=4000, tflop_s=500):
    return Calibration(
        rested=1, clock_mhz=1980, read_gb_s=read_gb_s, tflop_s=tflop_s, compute_capability="9.0"
    )


def effort(**fields):
    usual = {
        "budget_s": 4,
        "seconds": 4,
        "exhausted": False,
        "match_torch": False,
        "solvers": {"cublaslt": "1"},
        "tried": 100,
        "rejected": {},
        "deciles_us": [10, 11, 12, 13, 14, 15, 16, 18, 20, 30, 90],
        "peak_bytes": 0,
        "torch_version": "2.14.1+cu130",
    }
    return Effort(**usual | fields)


def record(subject, time_us=10.0, torch_us=20.0, **fields):
    """For a problem, or a shape in the default options."""
    subject = problem(subject) if isinstance(subject, str) else subject
    m, n, k = subject.m, subject.n, subject.k
    torch = fields.pop("torch", Rival(verdict="right", time_us=torch_us))
    usual = {
        "problem": subject,
        "solver": "cublaslt",
        "solver_version": "1",
        "config": ALGORITHM,
        "summary": "algo 66, tile 64x64",
        "time_us": time_us,
        "host_us": 9,
        "gain": torch.time_us and torch.time_us / time_us,
        "flop": 2 * m * n * k,
        "bytes_moved": (m * k + n * k + m * n) * BITS.get(subject.dtype, 16) // 8,
        "gates": ["exact", "random"],
        "matches_torch": False,
        "torch": torch,
        "heuristic": None,
        "effort": effort(),
        "workspace_bytes": 0,
        "calibration": rates(None, None),
    }
    return Record(**usual | fields)


def store(directory, *records, target=H200):
    """One by one, as separate searches would."""
    return [cache_file.save(directory, target, each) for each in records][-1]


class Done(NamedTuple):
    status: int
    out: str
    err: str


def run(capture, *arguments):
    """`capture` is pytest's capsys or capfd."""
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(sys, "argv", ["lt-tuner", *map(str, arguments)])
        patch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
        with pytest.raises(SystemExit) as ended:
            main()
    return Done(ended.value.code, *capture.readouterr())
