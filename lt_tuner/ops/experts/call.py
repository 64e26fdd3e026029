"""Describes calls to `experts`."""

from dataclasses import replace
from functools import partial
from math import inf, prod
from numbers import Real

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.base import WeightFormat
from lt_tuner.formats.fp8.scale_grid import SCALE_DTYPES
from lt_tuner.formats.spec import DTYPE_NAMES, HALVES, Spec
from lt_tuner.formats.table import FORMATS
from lt_tuner.ops.call import Call, Function, Matmul, Miss, Tensors, fallback, in_shapes_of
from lt_tuner.ops.experts.in_torch import layer
from lt_tuner.ops.experts.operands import BIASES, operand_names, operand_specs
from lt_tuner.ops.groups import INDEX_DTYPES
from lt_tuner.problems.experts import (
    EXPERTS,
    FP8_EXPERTS,
    Stack,
    experts_problem,
    may_round,
    objection,
    stacks_with,
)
from lt_tuner.problems.fusion import EXPERT_GLUS
from lt_tuner.problems.rules import FP8_LINEAR_MODES
from lt_tuner.problems.scale_modes import grid_shapes
from lt_tuner.solvers.base import Bindings

# `formats` names that of each stack, between spaces, and is empty for two plain tensors.
_OPTIONS = "str activation, str formats, float limit, float alpha"


def stacks_in(formats: str, codes: Tensors, scales: Tensors) -> list[Stack]:
    """Checks that a layer's stacks go together, and describes them."""
    kinds = [FORMATS[name] for name in formats.split()]
    *first, down = shapes = [kind.shape(each) for kind, each in zip(kinds, codes, strict=False)] or [
        tuple(each.shape) for each in codes
    ]
    if len(down) != 3 or any(each != (down[0], 2 // len(first) * down[2], down[1]) for each in first):
        wanted = "gate_up must be (E, 2I, H)" if len(first) == 1 else "gate and up must be (E, I, H)"
        raise InputError(f"{wanted} and down (E, H, I), not {' and '.join(map(str, shapes))}")
    fitting = list(map(_scale_modes, kinds, codes, scales)) or [["none"]] * 2
    shared = [mode for mode in fitting[0] if all(mode in each for each in fitting)]
    return stacks_with([(shared or each)[0] for each in fitting], 2 * down[2], down[1])


def _scale_modes(kind: WeightFormat, codes: torch.Tensor, scales: torch.Tensor) -> list[str]:
    """Lists the scale modes that a stack's scales fit."""
    if not kind.scales_sums:
        if scales.shape[:1] != codes.shape[:1]:
            raise InputError(
                f"{len(codes)} experts in {kind} take as many sets of scales, not {tuple(scales.shape)}"
            )
        matrix, own = (
            torch.empty(each.shape[1:], dtype=each.dtype, device="meta") for each in (codes, scales)
        )
        return [kind.check(matrix, own, "plain")]
    if codes.dtype != torch.float8_e4m3fn or scales.dtype not in SCALE_DTYPES:
        raise InputError(
            "an FP8Weight has float8_e4m3fn, and scales of float32, bfloat16, float16 or float8_e8m0fnu, "
            f"not {codes.dtype} and {scales.dtype}"
        )
    grid = (*scales.shape, 1, 1)[:3] if 1 <= scales.dim() <= 3 else None
    if modes := [
        mode
        for mode in FP8_LINEAR_MODES
        if grid == (len(codes), *grid_shapes(mode, (1, codes.shape[1], codes.shape[2]))[1])
    ]:
        return modes
    raise InputError(
        "a stack of (E, N, K) weights takes scales of (E,), (E, N) or (E, N, 1) for rows, "
        f"or (E, ceil(N / 128), ceil(K / 128)) for blocks; not {tuple(scales.shape)}"
    )


def _checked(
    tensors: Tensors, activation: object, formats: str, *numbers: object
) -> tuple[list[Stack], list[str]]:
    """Returns the stacks, and the names of the operands."""
    count = len(formats.split()) or 2
    check_tensors(
        f"x {'gate_up' if count == 2 else 'gate up'} down ids weights"
        + " scale" * count * bool(formats)
        + " bias" * 5,
        tensors,
    )
    x, codes, (ids, weights, *others) = tensors[0], tensors[1 : 1 + count], tensors[1 + count :]
    if activation not in EXPERT_GLUS[1:]:
        raise InputError(
            f"activation must be one of {', '.join(map(repr, EXPERT_GLUS[1:]))}, not {activation!r}"
        )
    if not all(isinstance(each, Real) and 0 < float(each) < inf for each in numbers):
        raise InputError(f"swiglu_limit and swiglu_alpha must be finite and positive, not {numbers}")
    stacks = stacks_in(formats, codes, others)
    if not x.dim() or x.shape[-1] != stacks[0].k:
        raise InputError(f"x must be (..., {stacks[0].k}) for these experts, not {tuple(x.shape)}")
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
    if not formats and not codes[0].dtype == codes[1].dtype == x.dtype:
        raise InputError(
            f"gate_up and down must have x's type, {x.dtype}, or each be an FP8Weight or another "
            f"QuantizedWeight; they are {codes[0].dtype} and {codes[1].dtype}"
        )
    names = operand_names(stacks, len(tensors) > len(operand_names(stacks, False)))
    widths = dict(zip(BIASES, (2 * stacks[-1].k, stacks[-1].n), strict=True))
    for name, each in zip(names, tensors, strict=True):
        shape = (codes[0].shape[0], widths[name]) if name in widths else codes[0].shape[:1]
        if name.startswith(("alpha", "bias")) and (each.shape != shape or not each.is_floating_point()):
            raise InputError(
                "the {} of {} must be floating-point ".format(*name.split("_", 1))
                + f"{tuple(shape)}, not {each.dtype} {tuple(each.shape)}"
            )
    return stacks, names


def _describe(op: str, tensors: Tensors, activation: str, formats: str, limit: float, alpha: float) -> Call:
    (stacks, names), x = _checked(tensors, activation, formats, limit, alpha), tensors[0]
    check_together("experts", tensors)
    given, numbers = dict(zip(names, tensors, strict=True)), {"limit": float(limit), "alpha": float(alpha)}

    def compute(matmul: Matmul, *tensors: torch.Tensor) -> torch.Tensor:
        return layer(stacks, activation, numbers, matmul, dict(zip(names, tensors, strict=True)))

    if x.dtype not in HALVES or given["weights"].dtype == torch.float64:
        return Call(**fallback(compute), untunable=Miss.UNSUPPORTED)
    problem = experts_problem(
        (prod(x.shape[:-1]), 2 * stacks[-1].k, stacks[-1].n),
        DTYPE_NAMES[x.dtype],
        len(given["down"]),
        given["ids"].shape[-1],
        activation,
        [each.scale_mode for each in stacks],
        BIASES[0] in given,
    )
    problem = replace(problem, op=op) if may_round(problem) else problem
    specs, untunable = operand_specs(problem), None
    if not (given["ids"].numel() and given["down"].numel()):
        untunable = Miss.EMPTY
    elif objection(problem):
        untunable = Miss.UNSUPPORTED
    elif not all(given[each.name].is_contiguous() for each in stacks):  # weights are never copied
        untunable = Miss.VIEW
    retyped = {
        name: Spec.dense(specs[name].shape, each.dtype)
        for name, each in given.items()
        if each.dtype != specs[name].dtype
    }
    return Call(
        **fallback(compute),
        problem=problem,
        untunable=untunable,
        shape=tuple(x.shape),
        dtype=x.dtype,
        arrange=partial(in_shapes_of, specs, ()),
        ready=all(each.is_contiguous() for each in tensors)
        and all(name in ("ids", "weights") or specs[name].dtype.itemsize == 1 for name in retyped),
        worth_copying=True,
        bindings=Bindings(numbers, specs=retyped),
    )


def _fake(tensors: Tensors, *options: str) -> torch.Tensor:
    _checked(tensors, *options)
    return tensors[0].new_empty(tensors[0].shape)


# The function that never rounds x, and the one that may.
FUNCTIONS = {op: Function(op, partial(_describe, op), _OPTIONS, _fake) for op in (EXPERTS, FP8_EXPERTS)}
