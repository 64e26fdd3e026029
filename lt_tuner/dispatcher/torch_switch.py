"""`lt_tuner.route_torch`.

It replaces the kernels that `F.linear`, `@`, `einsum` and the rest end in. Unlike a patch of the Python
functions, that holds on every thread and for names imported earlier, and leaves autograd and autocast alone.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch

from lt_tuner import dispatcher
from lt_tuner.cuda.torch_state import needs_grad
from lt_tuner.dispatcher.aten_requests import EQUIVALENT, Translate
from lt_tuner.dispatcher.call import Call, Describe, Tensors
from lt_tuner.dispatcher.tallies import Miss
from lt_tuner.errors import InputError, UnsupportedError

BACKEND = "CUDA"

_lock = threading.Lock()
_switches: set["Switch"] = set()
_libraries: list[torch.library.Library] = []


class Switch:
    """Routing lasts until every switch has been undone. Leaving a `with` block undoes its own."""

    def undo(self) -> None:
        with _lock:
            _switches.discard(self)
            if _libraries and not _switches:
                _libraries.pop()._destroy()

    def __enter__(self) -> "Switch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def route_torch() -> Switch:
    """Sends torch's own products on a GPU through the dispatcher, in the whole process, until `undo()`."""
    with _lock:
        if not _libraries:
            _libraries.append(_override())
        _switches.add(switch := Switch())
    return switch


class _ThisThread(threading.local):
    is_routing = False  # so that a product which the dispatcher itself asks of torch reaches torch


_this_thread = _ThisThread()


class _DeclinedError(Exception):
    """The call is torch's, with the very arguments that it came with."""


def _override() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, translate in EQUIVALENT.items():
            for operator in (name, f"{name}.out"):
                kernel = _kernel(translate, torch.library.get_kernel(f"aten::{operator}", BACKEND).call_boxed)
                library.impl(operator, torch.compiler.disable(kernel), BACKEND, with_keyset=True)
    return library


def _kernel(translate: Translate, original: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(keys: object, *arguments: Any, out: torch.Tensor | None = None, **keywords: Any) -> Any:
        request = None if _this_thread.is_routing else translate(*arguments, **keywords)
        # torch's own kernels may pass `out` with tensors that need gradients, which the dispatcher refuses.
        if request and (out is None or not needs_grad((*request[2], out))):
            describe, options, tensors = request
            _this_thread.is_routing = True
            try:
                return dispatcher._router.dispatch(_declining(describe), options, tensors, out)
            except (_DeclinedError, InputError):  # torch has its own rules for an `out` that does not fit
                pass
            finally:
                _this_thread.is_routing = False
        return original(keys, *arguments, **keywords, **({} if out is None else {"out": out}))

    return kernel


@cache
def _declining(describe: Describe) -> Describe:
    def described(tensors: Tensors, *options: object) -> Call:
        try:
            return replace(describe(tensors, *options), through_torch=_decline, through_torch_into=_decline)
        except (InputError, UnsupportedError):
            return Call(through_torch=_decline, untunable=Miss.UNSUPPORTED)

    return described


def _decline(*_: object) -> NoReturn:
    raise _DeclinedError
