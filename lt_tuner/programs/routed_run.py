"""Runs a command with `route_torch` on in all of its Python processes, and counts their products."""

import ctypes
import json
import os
from collections.abc import Sequence
from pathlib import Path

from lt_tuner.integrations.vllm import VARIABLE as VLLM_VARIABLE
from lt_tuner.programs.child import run_child
from lt_tuner.programs.collector import Collector, Totals
from lt_tuner.programs.misses_file import MissesFile
from lt_tuner.store.locations import CACHE_VARIABLE, user_cache

_STARTUP = Path(__file__).absolute().with_name("startup")


def run_routed(command: Sequence[str], misses: MissesFile, cache: Path | None) -> tuple[int, Totals]:
    """Returns `run_child`'s status and the counts. Each new miss is added to `misses`."""
    if os.environ.get(CACHE_VARIABLE):
        cache = user_cache(cache)  # which is absolute, since the program may change its directory
    with Collector(misses.add) as collector:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
            VLLM_VARIABLE: os.environ.get(VLLM_VARIABLE) or "1",
            "LT_TUNER_RUN": json.dumps({"address": collector.address, "on_cpu": not has_driver()}),
            **({CACHE_VARIABLE: str(cache)} if cache else {}),
        }
        return run_child(command, environment), collector.totals()


def has_driver() -> bool:
    """Whether NVIDIA's driver is installed. Without it, a run collects shapes for another machine."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
