"""`lt_tuner.record`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily

from lt_tuner.dispatcher.aten_requests import PRODUCTS, Request
from lt_tuner.errors import LtTunerError
from lt_tuner.problems import Problem
from lt_tuner.problems.demand import Demand
from lt_tuner.store.demand_file import write_demands
from lt_tuner.store.locations import PathLike
from lt_tuner.store.output_file import check_writable

# Under `inference_mode` these arrive whole, and not as the products that they are made of.
_MADE_OF_PRODUCTS = ("linear", "matmul", "linalg_matmul", "einsum", "tensordot")


@contextmanager
def record(path: PathLike) -> Iterator[None]:
    """Notes the products that this thread runs, on any device, and writes them to `path` for `--from`.

    The file is written on leaving the block, even by an exception.
    """
    file, recorder = check_writable(path), Recorder()
    try:
        with recorder:
            yield
    finally:
        write_demands(file, (Demand(problem, count) for problem, count in recorder.counts.items()))


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Problem] = Counter()

    @staticmethod
    def innermost() -> "Recorder | None":
        mode = _get_current_dispatch_mode()
        return mode if isinstance(mode, Recorder) else None

    def around(self, request: Request, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A call to the dispatcher is noted as itself, whatever torch does on its behalf."""
        with _pop_mode_temporarily():
            result = run()
        self._note(request)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__ if func.namespace == "aten" else ""
        if name in _MADE_OF_PRODUCTS:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if name in PRODUCTS:
            self._note(PRODUCTS[name](*args, **{key: kwargs[key] for key in kwargs.keys() - {"out"}}))
        return result

    def _note(self, request: Request | None) -> None:
        if request:
            describe, options, tensors = request
            with suppress(LtTunerError):
                call = describe(tensors, *options)
                if call.problem and not call.untunable:
                    self.counts[call.problem] += 1
