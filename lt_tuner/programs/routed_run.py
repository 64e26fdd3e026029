"""Runs a command with the products of all its Python processes routed and counted."""

import ctypes
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lt_tuner.programs.child import run_child
from lt_tuner.programs.journal import Totals, read_journals
from lt_tuner.store.locations import CACHE_VARIABLE

_STARTUP = Path(__file__).absolute().with_name("startup")


def run_routed(command: Sequence[str], misses: Path, cache: Path | None) -> tuple[int, Totals]:
    """Returns `run_child`'s status. Each new miss is appended to `misses`."""
    with tempfile.TemporaryDirectory(prefix="lt-tuner-run-", ignore_cleanup_errors=True) as directory:
        settings = {"directory": directory, "misses": str(misses), "on_cpu": not has_driver()}
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
            "LT_TUNER_RUN": json.dumps(settings),
            **({CACHE_VARIABLE: str(cache)} if cache else {}),
        }
        return run_child(command, environment), read_journals(Path(directory))


def has_driver() -> bool:
    """Without NVIDIA's, a run can only be meant to collect shapes for another machine."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
