"""The scales of FP8 matrices, each a grid of (rows, steps of K): the host's side of scale_grid.cuh."""

import torch

from lt_tuner.formats.spec import Spec
from lt_tuner.problems.problem import FP8, Problem, round_up
from lt_tuner.problems.scale_modes import BLOCKWISE, grid_shapes

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def grid_specs(problem: Problem) -> dict[str, Spec]:
    """Returns the scales' layouts: as in checkpoints where x has 16 bits, and else as cuBLASLt's."""
    mode = problem.scale_mode
    a, b = grid_shapes(mode, (problem.m, problem.n, problem.k))
    pitch = round_up(b[1], 4) if problem.dtype in FP8 else b[1]
    grids = {
        "scale_a": Spec(a, (1, a[0] if mode in BLOCKWISE else 1), torch.float32),
        "scale_b": Spec(b, (pitch, 1) if mode == "128x128" else (1, b[0]), torch.float32),
    }
    return grids if problem.dtype in FP8 else {"scale_b": grids["scale_b"]}


def other_grids(problem: Problem, **grids: torch.Tensor) -> dict[str, Spec]:
    """Returns the layouts of the grids that differ from their specs. Our kernels read those in place."""
    specs = grid_specs(problem)
    return {
        name: Spec(tuple(grid.shape), grid.stride(), grid.dtype)
        for name, grid in grids.items()
        if not specs[name].describes(grid)
    }
