"""Describes calls to `decode_attention`."""

from collections.abc import Mapping
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import torch

from lt_tuner.adapters.pytorch import autocast_off
from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.spec import ALIGNMENT, DTYPE_NAMES, HALVES, Spec
from lt_tuner.ops.attention.in_torch import attend
from lt_tuner.ops.attention.operands import CACHE, Numbers, operand_specs
from lt_tuner.ops.call import Call, Function, Miss, Request, Tensors
from lt_tuner.problems.attention import Attention, attention_problem, objection
from lt_tuner.solvers.base import Bindings, Operands

_NAMES = (*CACHE, "q", "k", "v", "position", "mask", "cos", "sin", "q_norm", "k_norm", "sinks")
_OPTIONS = (
    "str names, bool interleaved, bool paired, float? scale, int window, float? soft_cap, "
    "float q_eps, float q_offset, float k_eps, float k_offset"
)


class RoPE(NamedTuple):
    """Rotary tables of (tokens, R) or (batch, tokens, R), which turn a head's first R values.

    Each value of the first half turns with its like in the second or, if `interleaved`, with its neighbour.
    `paired` tables have one entry for both, and so turn 2R values.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    interleaved: bool = False
    paired: bool = False


def request(
    tensors: Mapping[str, Any],
    rope: RoPE | None = None,
    norms: Any = None,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float | None = None,
) -> Request:
    """`tensors` are by their operands' names. `norms` are q's and k's, each with a weight, eps and offset."""
    given = dict(tensors)
    numbers: tuple[float, ...] = (0.0,) * 4
    if rope is not None:
        given.update(cos=rope.cos, sin=rope.sin)
    if norms is not None:
        given.update(q_norm=norms[0].weight, k_norm=norms[1].weight)
        numbers = norms[0].eps, norms[0].offset, norms[1].eps, norms[1].offset
    names = [name for name in _NAMES if name in given]
    kind = (False, False) if rope is None else (rope.interleaved, rope.paired)
    options = (" ".join(names), *kind, scale, window, soft_cap, *numbers)
    return DECODE_ATTENTION if "k" in given else READ_ATTENTION, options, [given[name] for name in names]


def _describe(
    tensors: Tensors,
    names: str,
    interleaved: bool,
    paired: bool,
    scale: float | None,
    window: int,
    soft_cap: float | None,
    *of_norms: float,
) -> Call:
    check_tensors(names, tensors)
    check_together("decode_attention", tensors)
    given = dict(zip(names.split(), tensors, strict=True))
    own = _attention(given, interleaved, paired, soft_cap is not None)
    (batch, tokens, _, size), slots, dtype = given["q"].shape, given["keys"].shape[2], given["q"].dtype
    numbers = Numbers(
        max(size, 1) ** -0.5 if scale is None else scale, min(window, slots), soft_cap or 0.0, *of_norms
    )
    if not all(type(each) in (int, float) and isfinite(each) for each in numbers) or soft_cap == 0:
        raise InputError(
            "scale, soft_cap and a norm's eps and offset must be finite numbers, and the cap not 0"
        )
    if window and ("mask" in given or own.read_only):
        raise InputError("a window needs a position and no mask, since a mask alone says what is visible")
    problem = attention_problem(
        (tokens, slots, size), batch, DTYPE_NAMES[dtype] if dtype in HALVES else "fp32", own
    )
    specs = operand_specs(problem)
    _check_shapes(given, specs)
    arrange = partial(_arranged, specs)
    through_torch = partial(_through_torch, own, numbers, arrange)
    has_other_types = any(
        each.dtype != specs[name].dtype for name, each in given.items() if name != "position"
    )
    if dtype not in HALVES or has_other_types or objection(problem):
        return Call(through_torch=through_torch, untunable=Miss.UNSUPPORTED)
    strides = {name: _strides(each, specs[name]) for name, each in given.items()}
    return Call(
        through_torch=through_torch,
        problem=problem,
        untunable=None if batch * tokens * slots * size else Miss.EMPTY,
        shape=specs["q"].shape,
        dtype=dtype,
        arrange=arrange,
        ready=all(
            _is_readable(name, specs[name], strides[name]) and given[name].dtype == specs[name].dtype
            for name in given
        ),
        worth_copying=True,
        written=0 if own.read_only else len(CACHE),
        bindings=Bindings(
            numbers._asdict(), specs={name: specs[name]._replace(strides=strides[name]) for name in given}
        ),
    )


def _attention(given: Operands, interleaved: bool, paired: bool, has_soft_cap: bool) -> Attention:
    q, keys, mask, cos = given["q"], given["keys"], given.get("mask"), given.get("cos")
    if q.dim() != 4 or keys.dim() != 4 or not q.shape[2] or not keys.shape[1] or q.shape[2] % keys.shape[1]:
        raise InputError(
            f"q {tuple(q.shape)} and keys {tuple(keys.shape)} are not (batch, tokens, heads, size) and "
            "(batch, key heads, slots, size), with heads a multiple of key heads"
        )
    for name, each in given.items():
        if name in ("k", "v", *CACHE) and each.dtype != q.dtype:
            raise InputError(f"{name} is {each.dtype}, but q is {q.dtype}")
        kinds = {"position": (torch.int64, torch.int32), "mask": (torch.bool,)}.get(name, ())
        if each.dtype not in kinds and (name == "position" or not each.is_floating_point()):
            raise InputError(f"{name} cannot be {each.dtype}")
    rope = 0 if cos is None else (cos.shape[-1] if cos.dim() else 1) * (1 + paired)
    if cos is not None and not (0 < rope <= q.shape[3] and rope % 2 == 0):
        raise InputError(
            f"RoPE's tables turn {rope} values, but must turn some pairs of a head's {q.shape[3]}"
        )
    return Attention(
        q.shape[2],
        keys.shape[1],
        read_only="k" not in given,
        norm="q_norm" in given,
        rope=rope,
        interleaved=interleaved,
        paired=paired,
        fp32_tables=cos is not None and cos.dtype == torch.float32,
        mask=mask is not None and mask.dtype == torch.bool,
        bias=mask is not None and mask.dtype != torch.bool,
        per_head=mask is not None and mask.dim() > 2 and mask.shape[-3] > 1 and mask.stride(-3) != 0,
        soft_cap=has_soft_cap,
        sinks="sinks" in given,
    )


def _check_shapes(given: Operands, specs: Mapping[str, Spec]) -> None:
    for name, each in given.items():
        wanted = list(specs[name].shape)
        if name == "mask":
            wanted[1] = specs["q"].shape[2]
        fits = list(each.shape) == wanted
        if name in ("position", "mask", "cos", "sin") and each.dim() <= len(wanted):
            fits = all(
                size in (1, other) for size, other in zip(each.shape[::-1], wanted[::-1], strict=False)
            )
        if not fits:
            raise InputError(f"{name} has the shape {tuple(each.shape)}, where {tuple(wanted)} is needed")
    if "k" in given and given["q"].shape[1] > given["keys"].shape[2]:
        raise InputError(f"{given['q'].shape[1]} new tokens do not fit in {given['keys'].shape[2]} slots")


def _strides(tensor: torch.Tensor, spec: Spec) -> tuple[int, ...]:
    """Returns the strides with which the tensor broadcasts to the spec."""
    own = tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (0,) * (len(spec.shape) - tensor.dim()) + own


def _is_readable(name: str, spec: Spec, strides: tuple[int, ...]) -> bool:
    """Whether the kernel can read the tensor in place: as rows of vectors, or a mask's as any dense rows."""
    *outer, last = strides
    is_aligned = name == "mask" or not any(each * spec.dtype.itemsize % ALIGNMENT for each in outer)
    return name == "position" or (is_aligned and (last == 1 or spec.shape[-1] == 1))


def _arranged(specs: Mapping[str, Spec], *tensors: torch.Tensor) -> Operands:
    given = dict(zip(specs, tensors, strict=True))
    if "mask" in given and given["mask"].dim() > 2:
        given["mask"] = given["mask"][..., : specs["mask"].shape[1], :, :]
    return {name: each if name in CACHE else each.expand(specs[name].shape) for name, each in given.items()}


def _through_torch(own: Attention, numbers: Numbers, arrange: Any, *tensors: torch.Tensor) -> torch.Tensor:
    dtype = tensors[0].dtype
    with autocast_off(tensors[0].device.type):
        result = attend(own, numbers, arrange(*tensors), torch.promote_types(dtype, torch.float32))
    return result.to(dtype).contiguous()


def _fake(tensors: Tensors, *_: object) -> torch.Tensor:
    return tensors[2].new_empty(tensors[2].shape)


DECODE_ATTENTION = Function("decode_attention", _describe, _OPTIONS, _fake, written=len(CACHE))
READ_ATTENTION = Function("read_attention", _describe, _OPTIONS, _fake)
