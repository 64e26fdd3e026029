"""`lt_tuner.record`, which writes the products that a block of code runs to a shape file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lt_tuner.dispatcher.core import Observer
from lt_tuner.errors import LtTunerError
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.call import Request
from lt_tuner.problems import Problem
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.store.locations import PathLike
from lt_tuner.store.output_file import check_writable, write_workload

_PRODUCTS = {
    name: translate
    for each in OPERATIONS.values()
    for name, translate in {**each.aten, **each.aten_containing}.items()
}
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
        write_workload(file, (WorkloadEntry(problem, count) for problem, count in recorder.counts.items()))


class Recorder(Observer):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Problem] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__ if func.namespace == "aten" else ""
        if name in _MADE_OF_PRODUCTS:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if name in _PRODUCTS:
            self.note(_PRODUCTS[name](*args, **{key: kwargs[key] for key in kwargs.keys() - {"out"}}))
        return result

    def note(self, request: Request | None) -> None:
        if request:
            function, options, tensors = request
            with suppress(LtTunerError):
                call = function.describe(tensors, *options)
                if call.problem and not call.untunable:
                    self.counts[call.problem] += 1
                else:
                    self.counts.update(call.parts)
