"""The layer's operands, and how its kernels are told of their scales and routing."""

from math import prod

import torch

from lt_tuner.formats.spec import DTYPE_NAMES, TORCH_DTYPES, Spec
from lt_tuner.kernels.grouped.launch import GroupScales
from lt_tuner.problems import Problem
from lt_tuner.problems.scale_modes import grid_shapes
from lt_tuner.solvers.base import Bindings
from lt_tuner.solvers.kernel import C_TYPES

MATRICES = ("gate_up", "down")


def matrix_shape(problem: Problem, name: str) -> tuple[int, int]:
    """Returns the shape of one expert's `gate_up` or `down`."""
    return (problem.n, problem.k) if name == "gate_up" else (problem.k, problem.n // 2)


def grid_shape(scale_mode: str, shape: tuple[int, int]) -> tuple[int, int]:
    return grid_shapes(scale_mode, (1, *shape))[1]


def operand_specs(problem: Problem) -> dict[str, Spec]:
    shapes = {name: matrix_shape(problem, name) for name in MATRICES}
    specs = {
        "a": Spec.dense((1, problem.m, problem.k), TORCH_DTYPES[problem.dtype]),
        **{
            name: Spec.dense((problem.experts, *each), TORCH_DTYPES[problem.dtype_b])
            for name, each in shapes.items()
        },
        "ids": Spec.dense((problem.m, problem.top_k), torch.int64),
        "weights": Spec.dense((problem.m, problem.top_k), torch.float32),
    }
    for name, shape in shapes.items() if problem.scale_mode != "none" else ():
        specs[f"scale_{name}"] = Spec.dense(
            (problem.experts, *grid_shape(problem.scale_mode, shape)), torch.float32
        )
    return specs


def expert_scales(problem: Problem, name: str) -> GroupScales | None:
    if problem.scale_mode == "none":
        return None
    rows, steps = grid = grid_shape(problem.scale_mode, matrix_shape(problem, name))
    row_bits = 7 if problem.scale_mode == "128x128" else 0
    strides = {"down": 4 * steps * (rows > 1), "along": 4 * (steps > 1)}
    return GroupScales(4 * prod(grid), {"row_bits": row_bits, **strides, "type": 0})


def routing_defines(problem: Problem, bindings: Bindings) -> dict[str, int | str]:
    """Returns the macros of routing.cuh."""
    specs = {**operand_specs(problem), **bindings.specs}
    ids, weights = (C_TYPES[DTYPE_NAMES[specs[name].dtype]] for name in ("ids", "weights"))
    return {"TOP": problem.top_k, "EXPERTS": problem.experts, "ID": ids, "ROUTING_WEIGHT": weights}
