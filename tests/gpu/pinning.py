"""Stores a chosen plan whether or not it is the fastest, so that a test knows what it replays."""

from itertools import chain, islice

import pytest
import torch

from lt_tuner.ops import OPERATIONS
from lt_tuner.solvers.base import target_of
from lt_tuner.store import cache_file, locations

GPU = torch.device("cuda", 0)


needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper card"
)


def configs(problem, solver="cublaslt", most=20_000):
    space = OPERATIONS[problem.op].solvers[solver].space(problem, GPU)
    return filter(None, islice(chain(space.first_picks(), *space.families()), most))


def pin(cache, record, solver="cublaslt", config=None, host_us=1.0):
    """By default, the solver's first pick."""
    version = OPERATIONS[record.problem.op].solvers[solver].version
    config = config or next(configs(record.problem, solver))
    changes = {"solver": solver, "solver_version": version, "config": config, "host_us": host_us}
    cache_file.save(cache, target_of(GPU), record.model_copy(update=changes))
    locations.note_search(cache, [record.problem])
