"""One product on one device: the library's answers about it, and its launch."""

import threading
from collections.abc import Callable
from ctypes import addressof, byref, c_float, c_int, c_int32, c_void_p, sizeof
from functools import cache

import torch

from lt_tuner.cuda import torch_state
from lt_tuner.cuda.cublaslt import CublasLtError, Resource, create_handle, create_preference
from lt_tuner.cuda.cublaslt_abi import Algo, HeuristicResult, PreferenceAttribute, Status
from lt_tuner.cuda.library import cublaslt
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands
from lt_tuner.solvers.cublaslt.algorithm import ATTRIBUTES, Fields
from lt_tuner.solvers.cublaslt.descriptors import Descriptors

WORKSPACE_LIMIT = 32 * 2**20
_REFUSALS = (Status.NOT_SUPPORTED, Status.INVALID_VALUE, Status.ARCH_MISMATCH)
_MOST_PICKS = 16
_MOST_IDS = 256


@cache
def _handle(index: int) -> Resource:
    with torch.cuda.device(index):
        return create_handle(cublaslt())


class Product:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.library = cublaslt()
        self._index = device.index
        self._handle = _handle(device.index)
        self._descriptors = Descriptors(self.library, problem)
        self._subject = (self._handle.address, *self._descriptors.addresses)
        scalar = c_int32 if problem.dtype == "int8" else c_float
        self._one, self._zero = scalar(1), scalar(0)
        self._blank: dict[int, Algo] = {}
        self._lock = threading.Lock()

    def heuristic(self) -> list[Algo]:
        preference = create_preference(self.library)
        preference.set(PreferenceAttribute.MAX_WORKSPACE_BYTES, WORKSPACE_LIMIT)
        for operand in "ABCD":
            preference.set(getattr(PreferenceAttribute, f"MIN_ALIGNMENT_{operand}_BYTES"), ALIGNMENT)
        results, found = (HeuristicResult * _MOST_PICKS)(), c_int()
        arguments = (*self._subject, preference.address, _MOST_PICKS, results, byref(found))
        if not self._accepts("cublasLtMatmulAlgoGetHeuristic", *arguments):
            return []
        return [Algo.from_buffer_copy(pick.algo) for pick in results[: found.value] if not pick.state]

    def algorithm_ids(self) -> list[int]:
        ids, found = (c_int * _MOST_IDS)(), c_int()
        arguments = (self._handle.address, *self._descriptors.types, _MOST_IDS, ids, byref(found))
        return list(ids[: found.value]) if self._accepts("cublasLtMatmulAlgoGetIds", *arguments) else []

    def algorithm(self, fields: Fields) -> Algo | None:
        """The algorithm with these fields, whether or not it suits the problem."""
        if fields.id not in self._blank:
            blank = Algo()
            arguments = (self._handle.address, *self._descriptors.types, fields.id, byref(blank))
            if not self._accepts("cublasLtMatmulAlgoInit", *arguments):
                return None
            self._blank[fields.id] = blank
        algo = Algo.from_buffer_copy(self._blank[fields.id])
        for attribute, value, default in zip(ATTRIBUTES, fields, Fields(fields.id), strict=True):
            if value != default:
                self.library.set_algo_field(algo, attribute, value)
        return algo

    def workspace_bytes(self, algo: Algo) -> int | None:
        """None if the library, or the limit on workspace, rules `algo` out for this problem."""
        result = HeuristicResult()
        if not self._accepts("cublasLtMatmulAlgoCheck", *self._subject, byref(algo), byref(result)):
            return None
        size: int = result.workspaceSize
        return size if size <= WORKSPACE_LIMIT else None

    def launcher(self, algo: Algo, workspace_bytes: int) -> Callable[[torch.Tensor, Operands, int], None]:
        """A plan's `run`. All that can be looked up beforehand is, since this is the hot path."""
        matmul = self.library.functions["cublasLtMatmul"]
        set_attribute = self.library.functions["cublasLtMatmulDescSetAttribute"]
        handle, operation, b_layout, a_layout, out_layout, _ = self._subject
        one, zero, index = addressof(self._one), addressof(self._zero), self._index
        current_stream, algo_pointer = torch_state.current_stream, byref(algo)
        pointers = [(position, attribute.number) for position, attribute in self._descriptors.pointers]
        pointer = c_void_p()
        pointer_address, pointer_size = addressof(pointer), sizeof(pointer)

        def launch(out: torch.Tensor, operands: Operands, workspace: int, keep_alive: object = self) -> None:
            a, b, result = operands[0].data_ptr(), operands[1].data_ptr(), out.data_ptr()
            status = matmul(
                handle, operation, one, b, b_layout, a, a_layout, zero, result, out_layout,
                result, out_layout, algo_pointer, workspace, workspace_bytes, current_stream(index),
            )  # fmt: skip
            if status:
                raise CublasLtError("cublasLtMatmul", status)

        def set_pointers_and_launch(out: torch.Tensor, operands: Operands, workspace: int) -> None:
            # The pointers live in the shared descriptor, and ctypes drops the GIL.
            with self._lock:
                for position, number in pointers:
                    pointer.value = operands[position].data_ptr()
                    if status := set_attribute(operation, number, pointer_address, pointer_size):
                        raise CublasLtError("cublasLtMatmulDescSetAttribute", status)
                launch(out, operands, workspace)

        return set_pointers_and_launch if pointers else launch

    def _accepts(self, name: str, *arguments: object) -> bool:
        status = self.library.functions[name](*arguments)
        if status and status not in _REFUSALS:
            raise CublasLtError(name, status)
        return not status
