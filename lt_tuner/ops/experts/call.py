"""Describes calls to `experts`."""

from functools import partial
from math import prod

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.fp8.scale_grid import SCALE_DTYPES
from lt_tuner.formats.spec import DTYPE_NAMES, HALVES, Spec
from lt_tuner.ops.call import Call, Function, Miss, Tensors, fallback, in_shapes_of
from lt_tuner.ops.experts.in_torch import layer
from lt_tuner.ops.experts.operands import grid_shape, operand_specs
from lt_tuner.ops.groups import INDEX_DTYPES
from lt_tuner.problems.experts import experts_problem, objection
from lt_tuner.problems.fusion import GLUS
from lt_tuner.problems.rules import FP8_LINEAR_MODES
from lt_tuner.solvers.base import Bindings


def _check(tensors: Tensors, activation: object) -> None:
    check_tensors("x gate_up down ids weights scale scale", tensors)
    x, gate_up, down, ids, weights, *scales = tensors
    if activation not in GLUS[1:]:
        raise InputError(f"activation must be one of {', '.join(map(repr, GLUS[1:]))}, not {activation!r}")
    check_matrices(gate_up, down)
    if not x.dim() or x.shape[-1] != down.shape[1]:
        raise InputError(f"x must be (..., {down.shape[1]}) for these experts, not {tuple(x.shape)}")
    if ids.shape != weights.shape or ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise InputError(
            f"ids and weights must each have a row for each of x's {tuple(x.shape[:-1])}, "
            f"and be of one shape, not {tuple(ids.shape)} and {tuple(weights.shape)}"
        )
    if ids.dtype not in INDEX_DTYPES:
        raise InputError(f"ids must be int32 or int64, not {ids.dtype}")
    for name, each in (("x", x), ("weights", weights)):
        if not each.is_floating_point() or each.element_size() < 2:
            raise InputError(f"{name} must have a floating-point type of 16 bits or more, not {each.dtype}")
    if not gate_up.dtype == down.dtype == (torch.float8_e4m3fn if scales else x.dtype):
        raise InputError(
            f"gate_up and down must have x's type, {x.dtype}, or each be an FP8Weight of float8_e4m3fn; "
            f"they are {gate_up.dtype} and {down.dtype}"
        )


def check_matrices(gate_up: torch.Tensor, down: torch.Tensor) -> None:
    if down.dim() != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
        raise InputError(
            "gate_up must be (E, 2I, H) and down (E, H, I), "
            f"not {tuple(gate_up.shape)} and {tuple(down.shape)}"
        )


def scale_mode_of(gate_up: torch.Tensor, down: torch.Tensor, *scales: torch.Tensor) -> str:
    if other := next((each.dtype for each in scales if each.dtype not in SCALE_DTYPES), None):
        raise InputError(f"scales must be float32, bfloat16, float16 or float8_e8m0fnu, not {other}")

    def fits(mode: str, matrices: torch.Tensor, scale: torch.Tensor) -> bool:
        experts, n, k = matrices.shape
        return (*scale.shape, 1, 1)[:3] == (experts, *grid_shape(mode, (n, k))) and scale.dim() in (1, 2, 3)

    for mode in FP8_LINEAR_MODES:
        if all(map(partial(fits, mode), (gate_up, down), scales)):
            return mode
    raise InputError(
        "both stacks of (E, N, K) weights take scales of one kind: (E,), (E, N) or (E, N, 1) for rows, "
        "or (E, ceil(N / 128), ceil(K / 128)) for blocks; "
        f"not {' and '.join(str(tuple(each.shape)) for each in scales)}"
    )


def _describe(tensors: Tensors, activation: str) -> Call:
    _check(tensors, activation)
    check_together("experts", tensors)
    x, gate_up, down, ids, weights, *scales = tensors
    mode = scale_mode_of(gate_up, down, *scales) if scales else "none"
    in_torch = fallback(partial(layer, activation, mode))
    if x.dtype not in HALVES or weights.dtype == torch.float64:
        return Call(**in_torch, untunable=Miss.UNSUPPORTED)
    (experts, n, k), top = gate_up.shape, ids.shape[-1]
    problem = experts_problem(prod(x.shape[:-1]), n, k, DTYPE_NAMES[x.dtype], experts, top, activation, mode)
    specs = operand_specs(problem)
    untunable = None
    if not (ids.numel() and gate_up.numel()):
        untunable = Miss.EMPTY
    elif objection(problem):
        untunable = Miss.UNSUPPORTED
    elif not (gate_up.is_contiguous() and down.is_contiguous()):  # weights are never copied
        untunable = Miss.VIEW
    retyped = {
        name: Spec.dense(specs[name].shape, each.dtype)
        for name, each in (("ids", ids), ("weights", weights))
        if each.dtype != specs[name].dtype
    }
    return Call(
        **in_torch,
        problem=problem,
        untunable=untunable,
        shape=tuple(x.shape),
        dtype=x.dtype,
        arrange=partial(in_shapes_of, specs, ()),
        ready=all(each.is_contiguous() for each in tensors)
        and all(each.dtype == torch.float32 for each in scales),
        worth_copying=True,
        bindings=Bindings(specs=retyped) if retyped else None,
    )


def _fake(tensors: Tensors, activation: str) -> torch.Tensor:
    _check(tensors, activation)
    return tensors[0].new_empty(tensors[0].shape)


EXPERTS = Function("experts", _describe, "str activation", _fake)
