import json
import os
import subprocess
import sys
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def needs_vllm():
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")


@pytest.fixture
def engine(tmp_path):
    """Runs one of the two scripts on a checkpoint, and returns its results with the plugin's lines."""
    numbers = count()

    def run(script, folder, plugin="1", ranks=1, before=(), environment=None, **settings):
        out = tmp_path / f"results-{next(numbers)}"
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
        done = subprocess.run(
            [
                sys.executable,
                *before,
                *launcher,
                "-m",
                f"tests.engines.{script}",
                folder,
                out,
                json.dumps(settings),
            ],
            cwd=Path(__file__).parents[2],
            env={
                **os.environ,
                "LT_TUNER_VLLM": plugin,
                "VLLM_CACHE_ROOT": str(tmp_path / "vllm"),
                **(environment or {}),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-6000:]
        lines = [line.partition("] lt-tuner ")[2] for line in done.stdout.splitlines()]
        return {**torch.load(out), "lines": list(filter(None, lines)), "log": done.stdout}

    return run
