"""`lt_tuner.route_torch`, which sends torch's own products through the dispatcher.

It replaces the kernels that `F.linear`, `@`, `einsum` and the rest end in. Unlike a patch of the Python
functions, that holds on every thread and for names imported earlier, and leaves autograd and autocast alone.
`nn.Linear` also gets a shortcut past those kernels.
"""

import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

import torch

from lt_tuner.adapters.pytorch import has_kernel, never_compiled, python_native_operators, unregister
from lt_tuner.cuda.driver import this_thread
from lt_tuner.dispatcher import bypass, end_of_k
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.integrations.torch.linear_forward import replace_forward
from lt_tuner.ops import ATEN_EQUIVALENTS, ATEN_PRODUCTS, from_aten
from lt_tuner.ops.call import Call, Function, Miss, Tensors, Translate
from lt_tuner.ops.matmul.aten import WITH_AN_ADDEND, unrouted

BACKEND = "CUDA"

_lock = threading.Lock()
_switches: set["Switch"] = set()
_in_place = ExitStack()


class Switch(AbstractContextManager["Switch"]):
    """`route_torch` lasts until every switch has been undone. Leaving a `with` block undoes its own."""

    def turn_on(self) -> "Switch":
        with _lock:
            if not _switches and (BACKEND != "CUDA" or torch.version.cuda):  # else torch has no such products
                _override()
            _switches.add(self)
        return self

    def undo(self) -> None:
        with _lock:
            _switches.discard(self)
            if not _switches:
                _in_place.close()

    def __exit__(self, *_: object) -> None:
        self.undo()


SWITCH_OF_RUN = Switch()  # that `lt-tuner run` turns on, and an engine's plugin off


def route_torch() -> Switch:
    """Sends torch's own products on a GPU through the dispatcher, in the whole process, until `undo()`."""
    return Switch().turn_on()


class _DeclinedError(Exception):
    """The dispatcher leaves the call to torch, with the very arguments that it came with."""


def _override() -> None:
    library, originals = torch.library.Library("aten", "IMPL"), dict[str, bypass.Kernel]()
    _in_place.callback(unregister, library)
    guards, shared = end_of_k.torch_has_the_fault(), python_native_operators()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ATEN_PRODUCTS if guards else ATEN_EQUIVALENTS:
            translate = partial(from_aten, name) if guards else ATEN_EQUIVALENTS[name]
            for operator in _overloads(name, guards and name in WITH_AN_ADDEND):
                in_place = operator == f"{name}_"
                own = partial(unrouted, name) if in_place else translate
                if operator in shared:
                    key, original = "BackendSelect", _redispatching(operator)
                    kernel = _on_backend(_kernel(own, original, in_place), original)
                else:
                    key, original = BACKEND, torch.library.get_kernel(f"aten::{operator}", BACKEND).call_boxed
                    kernel = _kernel(own, original, in_place)
                originals[operator] = original
                library.impl(operator, never_compiled(kernel), key, with_keyset=True, allow_override=True)
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, BACKEND))
    bypass.replaced[BACKEND.lower()] = bypass.Kernels(keys, originals["mm"], originals["addmm"])
    _in_place.callback(bypass.replaced.clear)
    DISPATCHER.close_fast_paths()  # those of misses would lead back into the new kernels
    _in_place.callback(replace_forward())


def _overloads(name: str, in_place_too: bool) -> list[str]:
    operators = (name, f"{name}.out", f"{name}.dtype", f"{name}.dtype_out", *[f"{name}_"] * in_place_too)
    return [each for each in operators if has_kernel(f"aten::{each}", BACKEND)]


def _redispatching(operator: str) -> bypass.Kernel:
    """Runs whichever kernel the backend has at the time.

    torch swaps its `python_native` kernels whenever their settings change. A kernel of ours in the same place
    would then call one that is gone, or be called after it had gone, so ours goes one dispatch key higher.
    """
    name, _, overload = operator.partition(".")
    redispatch = getattr(getattr(torch.ops.aten, name), overload or "default").redispatch
    select = torch.DispatchKey.BackendSelect
    return lambda keys, *arguments, **keywords: redispatch(keys.remove(select), *arguments, **keywords)


def _on_backend(kernel: bypass.Kernel, original: bypass.Kernel) -> bypass.Kernel:
    backend = getattr(torch.DispatchKey, BACKEND)

    def select(keys: Any, *arguments: Any, **keywords: Any) -> torch.Tensor:
        is_ours = keys.remove(torch.DispatchKey.BackendSelect).highestPriorityTypeId() == backend
        return (kernel if is_ours else original)(keys, *arguments, **keywords)

    return select


def _kernel(translate: Translate, original: Callable[..., Any], in_place: bool) -> Callable[..., Any]:
    def kernel(keys: object, *arguments: Any, out: torch.Tensor | None = None, **keywords: Any) -> Any:
        if request := None if this_thread.is_dispatching else translate(*arguments, **keywords):
            function, options, tensors = request
            call = _declining(function), options, tensors, arguments[0] if in_place else out
            this_thread.is_dispatching = True
            try:
                if call[-1] is None:
                    return DISPATCHER.dispatch(*call)
                with torch.no_grad():  # autograd, which is above this kernel, has seen to the gradient
                    return DISPATCHER.dispatch(*call)
            except (_DeclinedError, InputError):  # torch has its own rules for an `out` that does not fit
                pass
            finally:
                this_thread.is_dispatching = False
        return original(keys, *arguments, **keywords, **({} if out is None else {"out": out}))

    return kernel


@cache
def _declining(function: Function) -> Function:
    def described(tensors: Tensors, *options: object) -> Call:
        try:
            return replace(function.describe(tensors, *options), decline=_decline, is_routed=True)
        except (InputError, UnsupportedError):
            return Call(through_torch=_decline, untunable=Miss.UNSUPPORTED)

    return replace(function, describe=described)


def _decline(*_: object) -> NoReturn:
    raise _DeclinedError
