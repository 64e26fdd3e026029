"""Shared by every folder of tests."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.problems import ProblemOptions, make_problem

ROOT = Path(__file__).resolve().parents[1]


def problem(shape, **options):
    return make_problem(shape, ProblemOptions(**options))


def use_dispatcher(monkeypatch, router):
    """Gives the dispatcher's own router this one's state, for one test."""
    for name, value in vars(router).items():
        monkeypatch.setattr(DISPATCHER, name, value)


def python(*arguments, timeout=180, cwd=ROOT, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": path, **environment},
    )


def cli(*arguments, **keywords):
    return python("-m", "lt_tuner", *arguments, **keywords)


def torchrun(module, *arguments, restarts=0, **environment):
    """Two ranks."""
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"--max-restarts={restarts}"]
    return python("-m", "torch.distributed.run", *options, "-m", module, *arguments, **environment)


def integers(*shape, dtype=torch.float16, device="cpu", top=2):
    """Operands on which every order of summation gives the same fp32 sum."""
    return torch.randint(-top, top + 1, shape, device=device).to(dtype)


def exact_linear(x, weight, bias=None, dtype=None):
    result = x.double() @ weight.double().mT
    return (result if bias is None else result + bias.double()).to(dtype or x.dtype)


def offset(tensor, elements=1):
    """The same values and strides, that many elements past an aligned address."""
    storage = tensor.new_empty(tensor.numel() + elements)
    return storage.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def padded(matrix, extra=8):
    wide = matrix.new_empty((*matrix.shape[:-1], matrix.shape[-1] + extra))
    return wide[..., : matrix.shape[-1]].copy_(matrix)
