"""How the dispatcher describes a call to a public function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, partial
from typing import Any, NoReturn

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.spec import Spec
from lt_tuner.problems import Problem
from lt_tuner.problems.problem import ACTIVATIONS
from lt_tuner.solvers.base import Bindings, Operands

# A function's tensor arguments, in the order of its operation's operands.
Tensors = Sequence[torch.Tensor]
Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Miss(str, Enum):
    """The reasons that `stats` reports."""

    NO_RECORD = "no record"
    STALE = "stale record"
    REFUSED = "refused record"
    NOT_GPU = "not on a GPU"
    UNSUPPORTED = "unsupported arguments"
    EMPTY = "empty"
    VIEW = "strided view"
    MISALIGNED = "misaligned"
    GRAD = "requires grad"
    AUTOCAST = "autocast"
    OBSERVED = "traced or subclassed"
    NOT_LAUNCHED = "refused by the device"
    NO_MEMORY = "no memory for scratch"
    FLOAT64 = "torch is wrong here: computed in float64"


@dataclass(frozen=True, kw_only=True)
class Call:
    """What holds for all calls with the same shapes, strides, types and options. It keeps no tensor alive."""

    # (*tensors) -> result, right under autograd, autocast and every other mode of torch's.
    through_torch: Callable[..., torch.Tensor]

    # What is computed, if it can be said; and the reason, if no plan may compute it.
    problem: Problem | None = None
    untunable: Miss | None = None

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32

    # (*tensors) -> the operands by name, in the shapes of the operation's specs.
    arrange: Callable[..., Operands] = lambda *tensors: {}

    # Whether the tensors' memory is already as the specs say; and if not, whether copying beats torch.
    ready: bool = False
    worth_copying: bool = False

    # By operand, in elements, where only gaps between their rows keep the tensors from being ready.
    row_strides: Mapping[str, int] = field(default_factory=dict)

    # (out, *tensors): saves a copy where the tensors are ready and `out` is dense and apart from them.
    through_torch_into: Callable[..., object] | None = None

    # (*tensors) -> result, for shapes on which torch's usual way is wrong.
    in_float64: Callable[..., torch.Tensor] | None = None

    # Stands in for both of torch's ways, where the caller would rather ask torch itself.
    decline: Callable[..., NoReturn] | None = None

    # (dispatch, *tensors) -> result, from other calls to the dispatcher, whose problems are its `parts`.
    # The dispatcher runs it in place of `through_torch`.
    composed: Callable[..., torch.Tensor] | None = None
    parts: tuple[Problem, ...] = ()

    # (matmul, *tensors) -> result, where torch's way is made of plain products. The dispatcher runs it in
    # place of `through_torch`, with a `matmul` that is guarded against cuBLASLt's faults.
    from_matmuls: Callable[..., torch.Tensor] | None = None

    # If not, it is neither a hit nor a miss: only its parts count, or it is one of torch's own calls, which
    # is only kept from going wrong.
    is_counted: bool = True

    is_routed: bool = False  # by `route_torch`, from a program that did not ask for us
    asks_cublas: bool = False  # whether torch's way does, on a GPU
    follows_autocast: bool = False

    # Whether a plan's output may be the first tensor itself.
    in_place: bool = False

    written: int = 0  # so many of the first tensors are updated in place

    bindings: Bindings | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """A way to call an operation. It is also an operator of that name in `torch.ops.lt_tuner`."""

    name: str
    describe: Callable[..., Call]  # (tensors, *options); raises an LtTunerError on senseless arguments
    options: str = ""  # in torch's schema language

    # (tensors, *options) -> an empty result. None where torch's way can be traced with symbolic sizes.
    fake: Callable[..., torch.Tensor] | None = None

    # (tensors, *options) -> result, for a function of torch's that autocast and subclasses have a say in.
    traceable: Callable[..., torch.Tensor] | None = None

    written: int = 0  # as in its calls. Its operator takes those tensors as a list of their own

    # (tensors, *options) -> the places of those with a row for each of x's. With them, a function says that
    # its ready calls are alike at every M, so that one description serves them all.
    row_places: Callable[..., Collection[int]] = lambda *_: ()


Request = tuple[Function, tuple[Any, ...], Tensors]

# The arguments of one of torch's operators -> the same call to ours, if there is such a call.
Translate = Callable[..., Request | None]

# (function, options, tensors, out) -> result, as the dispatcher has it.
Dispatch = Callable[..., torch.Tensor]


def fallback(compute: Callable[..., torch.Tensor]) -> dict[str, Any]:
    """Returns the fields of a `Call` whose way through torch is `compute(matmul, *tensors)`."""
    return {"through_torch": partial(compute, torch.matmul), "from_matmuls": compute}


@cache
def torch_only(function: Function) -> Function:
    """Returns the same function, never tuned or counted, but still guarded against cuBLASLt's faults."""

    def composed(compose: Callable[..., torch.Tensor], dispatch: Dispatch, *tensors: torch.Tensor) -> Any:
        return compose(lambda part, *others: dispatch(torch_only(part), *others), *tensors)

    def describe(tensors: Tensors, *options: object) -> Call:
        call = function.describe(tensors, *options)
        return replace(
            call,
            untunable=call.untunable or Miss.UNSUPPORTED,
            is_counted=False,
            composed=call.composed and partial(composed, call.composed),
        )

    return replace(function, describe=describe)


def check_product_options(activation: object, out_dtype: object) -> None:
    if activation not in ACTIVATIONS:
        *others, last = map(repr, ACTIVATIONS)
        raise InputError(f"activation must be {', '.join(others)} or {last}, not {activation!r}")
    check_out_dtype(out_dtype)


def check_out_dtype(out_dtype: object) -> None:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise InputError(f"out_dtype must be a torch.dtype, not {out_dtype!r}")


def named(specs: Mapping[str, Spec], numbers: Collection[str], tensors: Tensors) -> Operands:
    """Pairs a call's tensors with its operands' names, leaving out the operands that are `numbers`."""
    return dict(zip((name for name in specs if name not in numbers), tensors, strict=True))


def in_shapes_of(specs: Mapping[str, Spec], numbers: Collection[str], *tensors: torch.Tensor) -> Operands:
    return {name: specs[name].reshaped(each) for name, each in named(specs, numbers, tensors).items()}
