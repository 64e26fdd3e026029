"""Describes fused calls, each of which is made of ordinary calls that share x."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import inf, prod
from numbers import Real
from typing import Any, NamedTuple

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.cuda.device import card
from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.ops.call import Call, Function, Request, Tensors
from lt_tuner.ops.fused.operands import joined, normalised, results_in
from lt_tuner.ops.matmul import LINEAR
from lt_tuner.ops.product import combined
from lt_tuner.ops.quantized import LINEARS
from lt_tuner.problems import Problem
from lt_tuner.problems.formats import FORMAT_SPECS, MIXED
from lt_tuner.problems.fusion import (
    FUSED_DENSE,
    FUSED_MIXED,
    GLUS,
    MIXING_MODES,
    MOST_MATRICES,
    MOST_TOKENS,
    Fusion,
    most_fused_tokens,
    objection,
    suits_our_kernels,
)
from lt_tuner.problems.rules import FUSED
from lt_tuner.solvers.base import Bindings, Operands

SINGLES = {LINEAR.name: LINEAR, **LINEARS}
_FUSED_BY = FUSED | {each.op: each.fused_op for each in FORMAT_SPECS.values()}

# An operator's schema has no nested values, so each single call gets four places, used or not.
_SINGLE = "str? function{0}, int tensors{0}, str? scale_layout{0}, float? alpha{0}"
_SHARED = "bool has_norm, float eps, float offset, str? gate, bool has_residual, int addends"
_OPTIONS = ", ".join([_SHARED, *map(_SINGLE.format, range(MOST_MATRICES))])


class RMSNorm(NamedTuple):
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` along the last dimension. Gemma's offset is 1."""

    weight: torch.Tensor
    eps: float = 1e-6
    offset: float = 0.0


def request(
    singles: Sequence[Request],
    norm: RMSNorm | None = None,
    glu: str | None = None,
    residual: Any = None,
    addends: Sequence[Any] = (),
) -> Request:
    """Joins `singles`, whose first tensors are the same, into one call. Each may have a matrix to add."""
    if not 1 <= len(singles) <= MOST_MATRICES:
        raise InputError(f"a fused product takes from 1 to {MOST_MATRICES} weights, not {len(singles)}")
    if norm is not None and not isinstance(norm, RMSNorm):
        raise InputError(f"norm must be a dispatcher.RMSNorm, not {type(norm).__name__}")
    options: tuple[Any, ...] = (False, 0.0, 0.0) if norm is None else (True, norm.eps, norm.offset)
    options += (
        glu,
        residual is not None,
        sum(1 << at for at, each in enumerate(addends) if each is not None),
    )
    tensors = [singles[0][2][0]]
    for function, own_options, own_tensors in singles:
        options += (function.name, len(own_tensors) - 1, *(own_options or (None, None)))
        tensors += own_tensors[1:]
    options += (None, 0, None, None) * (MOST_MATRICES - len(singles))
    tensors += [each for each in addends if each is not None]
    tensors += [] if norm is None else [norm.weight]
    return FUSED_LINEAR, options, tensors if residual is None else [*tensors, residual]


@dataclass(frozen=True)
class _Unfused:
    """A fused call's parsed options, and the same result from ordinary calls."""

    has_norm: bool
    eps: float
    offset: float
    glu: str | None
    has_residual: bool
    with_addends: int  # a bit for each single that has one
    singles: Sequence[tuple[Function, tuple[Any, ...], slice]]  # each with the place of its tensors after x

    @classmethod
    def of(cls, options: Sequence[Any]) -> "_Unfused":
        given = [options[at : at + 4] for at in range(6, len(options), 4) if options[at]]
        starts = accumulate((count for _, count, *_ in given), initial=1)
        singles = [
            (SINGLES[name], tuple(own) if SINGLES[name].options else (), slice(start, start + count))
            for (name, count, *own), start in zip(given, starts, strict=False)
        ]
        return cls(options[0], options[1], options[2], options[3], options[4], options[5], singles)

    def norm(self, tensors: Tensors) -> torch.Tensor:
        return tensors[-1 - self.has_residual]

    def addends(self, tensors: Tensors) -> dict[int, torch.Tensor]:
        indices = (at for at in range(len(self.singles)) if self.with_addends >> at & 1)
        return dict(zip(indices, tensors[self.singles[-1][2].stop :], strict=False))

    def widths(self, tensors: Tensors) -> list[int]:
        return [tensors[place.start].shape[-2] for *_, place in self.singles]

    def shape(self, tensors: Tensors) -> tuple[int, ...]:
        rows, widths = tensors[0].shape[:-1], self.widths(tensors)
        return (*rows, widths[0]) if self.glu or len(widths) == 1 else (prod(rows) * sum(widths),)

    def compute(self, dispatch: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        x = tensors[0]
        with pytorch.autocast_off(x.device.type):
            x = normalised(x, self.norm(tensors), self.eps, self.offset) if self.has_norm else x
            calls = [partial(dispatch, *single, (x, *tensors[place])) for *single, place in self.singles]
            for at, addend in self.addends(tensors).items():
                calls[at] = partial(_plus, calls[at], addend)
            if self.glu or len(calls) == 1:
                residual = tensors[-1] if self.has_residual else None
                return combined([call(None) for call in calls], self.glu, residual)
            if pytorch.is_observed() or pytorch.needs_grad(tensors):
                return torch.cat([call(None).flatten() for call in calls])
            buffer = x.new_empty(self.shape(tensors))
            for call, out in zip(calls, results_in(buffer, x.shape[:-1], self.widths(tensors)), strict=True):
                call(out)
            return buffer

    def core_options(self, options: Sequence[Any]) -> tuple[Any, ...]:
        """Returns the options for the part that is still fused above the skinny kernels' rows."""
        return (False, 0.0, 0.0, None, self.has_residual and not self.glu, *options[5:])

    def around_core(
        self, core: tuple[Any, ...], dispatch: Callable[..., torch.Tensor], *tensors: torch.Tensor
    ) -> torch.Tensor:
        """Computes the norm and the GLU in torch, with one fused call between them."""
        x, weights = tensors[0], tensors[1 : self.singles[-1][2].stop]
        residual = tensors[-1] if self.has_residual else None
        with pytorch.autocast_off(x.device.type):
            x = normalised(x, self.norm(tensors), self.eps, self.offset) if self.has_norm else x
            if not self.glu:
                return dispatch(FUSED_LINEAR, core, (x, *weights, *[residual] * self.has_residual), None)
            both = dispatch(FUSED_LINEAR, core, (x, *weights), None)
            return combined(results_in(both, x.shape[:-1], self.widths(tensors)), self.glu, residual)


def _plus(call: Callable[..., torch.Tensor], addend: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return torch.add(call(out), addend, out=out)


def _in_torch(
    function: Function, options: tuple[Any, ...], tensors: Tensors, out: torch.Tensor | None
) -> torch.Tensor:
    result = function.describe(tensors, *options).through_torch(*tensors)
    return result if out is None else out.copy_(result)


def _describe(tensors: Tensors, *options: Any) -> Call:
    unfused = _Unfused.of(options)
    calls = _checked(unfused, tensors)
    singles = tuple(call.problem for call in calls if call.problem and not call.untunable)
    apart = Call(through_torch=partial(unfused.compute, _in_torch), composed=unfused.compute, parts=singles)
    if len(singles) < len(calls):
        return replace(apart, is_counted=False)
    fused = partial(_fused_problem, singles=singles, device=tensors[0].device)
    if (problem := fused(unfused)) is None:
        if not unfused.with_addends and fused(_Unfused.of(core := unfused.core_options(options))):
            apart = replace(apart, composed=partial(unfused.around_core, core))
        return replace(apart, is_counted=False)
    bindings = [call.bindings or Bindings() for call in calls]
    numbers = joined(
        [
            {**each.numbers, **({"bias": 0.0} if problem.has_bias and not single.has_bias else {})}
            for each, single in zip(bindings, singles, strict=True)
        ]
    )
    if unfused.has_norm:
        numbers |= {"eps": float(unfused.eps), "offset": float(unfused.offset)}
    if unfused.with_addends:
        numbers |= {f"addend{at}": 0.0 for at in range(len(singles)) if at not in unfused.addends(tensors)}
    extras = tensors[unfused.singles[-1][2].stop :]
    extras_are_ready = all(each.is_contiguous() and each.dtype == tensors[0].dtype for each in extras)
    only_x_is_padded = extras_are_ready and all(call.row_strides.keys() == {"a"} for call in calls)
    return replace(
        apart,
        problem=problem,
        shape=unfused.shape(tensors),
        dtype=tensors[0].dtype,
        arrange=partial(_arrange, unfused, calls),
        ready=extras_are_ready and all(call.ready for call in calls),
        # A copy of x is one launch, where the products apart are several.
        worth_copying=only_x_is_padded and suits_our_kernels(problem),
        bindings=Bindings(numbers, specs=joined([each.specs for each in bindings])),
    )


def _checked(unfused: _Unfused, tensors: Tensors) -> list[Call]:
    """Checks that all arguments go together, and describes the single calls."""
    x = tensors[0]
    check_tensors("x", tensors)
    calls = [function.describe((x, *tensors[place]), *own) for function, own, place in unfused.singles]
    extras = tensors[unfused.singles[-1][2].stop + unfused.with_addends.bit_count() :]
    check_tensors("norm.weight " * unfused.has_norm + "residual", extras)
    check_together("a fused product", tensors)
    for function, _, place in unfused.singles:
        if function is LINEAR:
            _check_dense(x, *tensors[place])
    widths = unfused.widths(tensors)
    if unfused.glu not in GLUS:
        raise InputError(f"activation must be one of {', '.join(map(repr, GLUS[1:]))}, not {unfused.glu!r}")
    if unfused.glu and widths[0] != widths[1]:
        raise InputError(f"gate and up must have as many rows, not {widths[0]} and {widths[1]}")
    if unfused.has_norm:
        if (weight := extras[0]).shape != x.shape[-1:] or not weight.is_floating_point():
            raise InputError(f"norm.weight must be floating-point ({x.shape[-1]},), not {_said(weight)}")
        numbers = isinstance(unfused.eps, Real) and isinstance(unfused.offset, Real)
        if not (numbers and 0 <= unfused.eps < inf and abs(unfused.offset) < inf):
            raise InputError("norm.eps and norm.offset must be finite numbers, and eps not negative")
    terms = [("an addend", each, widths[at]) for at, each in unfused.addends(tensors).items()]
    for name, term, width in [
        *terms,
        *(("residual", each, widths[0]) for each in extras[unfused.has_norm :]),
    ]:
        if (term.shape, term.dtype) != (shape := (*x.shape[:-1], width), x.dtype):
            raise InputError(f"{name} must be {x.dtype} {shape}, as the result is, not {_said(term)}")
    return calls


def _check_dense(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    """Refuses what `linear` would leave to torch, which broadcasts and converts more than we do."""
    if not (x.dim() and x.is_floating_point()):
        raise InputError(f"x must be floating-point (..., K), not {_said(x)}")
    if weight.shape[1:] != x.shape[-1:] or weight.dtype != x.dtype:
        raise InputError(
            f"a weight must be {x.dtype} (N, {x.shape[-1]}), or a quantised one, not {_said(weight)}"
        )
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype):
        raise InputError(f"its weight's bias must be {x.dtype} ({len(weight)},), not {_said(bias)}")


def _said(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def most_rows(single: Function, device: torch.device) -> int | None:
    """Returns how many rows our kernels fuse for one of `SINGLES`, or None if any number."""
    return most_fused_tokens(_FUSED_BY.get(single.name, FUSED_DENSE), _has_wgmma(device))


def _has_wgmma(device: torch.device) -> bool:
    """A meta tensor stands in for one on the current card. With no card, problems are listed for Hopper."""
    if device.type == "cpu" or not torch.cuda.is_available():
        return True
    return card(device.index if device.type == "cuda" else torch.cuda.current_device()).has_wgmma


def _fused_problem(unfused: _Unfused, singles: Sequence[Problem], device: torch.device) -> Problem | None:
    """Returns the problem of the products together, or None if no plan could compute it."""
    if (
        singles[0].op == "matmul"
        and singles[0].m > MOST_TOKENS
        and len({each.has_bias for each in singles}) > 1
    ):
        return None  # only our kernels can skip a bias
    fusion = Fusion(
        tuple(each.n for each in singles),
        unfused.has_norm,
        unfused.glu,
        unfused.has_residual,
        bool(unfused.with_addends),
    )
    epilogue = "bias" if any(each.has_bias for each in singles) else "none"
    modes = tuple(each.scale_mode for each in singles)
    shared: dict[str, Any] = {"n": sum(fusion.widths), "epilogue": epilogue}
    if len(set(modes)) > 1 and MIXING_MODES.issuperset(modes):
        fusion = fusion._replace(modes=modes)
        shared |= {"op": FUSED_MIXED, "dtype_b": MIXED, "scale_mode": MIXED}
    problem, *unlike = {
        replace(each, **{"op": _FUSED_BY[each.op], **shared}, fusion=str(fusion)) for each in singles
    }
    return None if unlike or objection(problem, _has_wgmma(device)) else problem


def _arrange(unfused: _Unfused, calls: Sequence[Call], *tensors: torch.Tensor) -> Operands:
    places = (place for *_, place in unfused.singles)
    operands = joined(
        [call.arrange(tensors[0], *tensors[place]) for call, place in zip(calls, places, strict=True)]
    )
    for at, addend in unfused.addends(tensors).items():
        operands[f"addend{at}"] = addend.reshape(1, -1, addend.shape[-1])
    if unfused.has_norm:
        operands["norm"] = unfused.norm(tensors)
    if unfused.has_residual:
        operands["residual"] = tensors[-1].reshape(1, -1, tensors[-1].shape[-1])
    return operands


def _fake(tensors: Tensors, *options: Any) -> torch.Tensor:
    return tensors[0].new_empty(_Unfused.of(options).shape(tensors))


def _row_places(tensors: Tensors, *options: Any) -> tuple[int, ...]:
    has_residual, with_addends = options[4:6]
    return () if with_addends else (0, *[len(tensors) - 1] * has_residual)


FUSED_LINEAR = Function("fused_linear", _describe, _OPTIONS, _fake, row_places=_row_places)
