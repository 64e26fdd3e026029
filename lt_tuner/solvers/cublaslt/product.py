"""One product on one device: the library's answers about it, and its launch."""

from ctypes import byref, c_int
from functools import cache

import torch

from lt_tuner.cuda.cublaslt import Resource, status_error
from lt_tuner.cuda.cublaslt_abi import (
    Algo,
    HeuristicResult,
    MatmulAttribute,
    PointerMode,
    PreferenceAttribute,
    Status,
)
from lt_tuner.cuda.device import card
from lt_tuner.cuda.library import cublaslt
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Launch
from lt_tuner.solvers.cublaslt.algorithm import ATTRIBUTES, Fields
from lt_tuner.solvers.cublaslt.descriptors import Descriptors, Strides
from lt_tuner.solvers.cublaslt.launch import Scalars, make_launch
from lt_tuner.solvers.cublaslt.support import check_supported

WORKSPACE_LIMIT = 32 * 2**20
_REFUSALS = (Status.NOT_SUPPORTED, Status.INVALID_VALUE, Status.ARCH_MISMATCH)
_MOST_PICKS = 16
_MOST_IDS = 256


@cache
def _handle(index: int) -> Resource:
    with torch.cuda.device(index):
        return Resource(cublaslt())


class Product:
    def __init__(
        self,
        problem: Problem,
        device: torch.device,
        device_scalars: bool = False,
        strides: Strides | None = None,
    ) -> None:
        self.problem, self.device = problem, device
        self.card, self.library = card(device.index), cublaslt()
        check_supported(problem, self.card.capability, self.library.version)
        self._handle = _handle(device.index)
        self._descriptors = Descriptors(self.library, problem, strides)
        if device_scalars:
            self._descriptors.operation.set(MatmulAttribute.POINTER_MODE, PointerMode.DEVICE)
        self._subject = (self._handle.address, *self._descriptors.addresses)
        self._latest: dict[int, tuple[Algo, Fields]] = {}

    def heuristic(self) -> list[tuple[Algo, Fields]]:
        preference = Resource(self.library, "MatmulPreference")
        preference.set(PreferenceAttribute.MAX_WORKSPACE_BYTES, WORKSPACE_LIMIT)
        for operand in "ABCD":
            preference.set(getattr(PreferenceAttribute, f"MIN_ALIGNMENT_{operand}_BYTES"), ALIGNMENT)
        results, found = (HeuristicResult * _MOST_PICKS)(), c_int()
        arguments = (*self._subject, preference.address, _MOST_PICKS, results, byref(found))
        if not self._accepts("cublasLtMatmulAlgoGetHeuristic", *arguments):
            return []
        algos = (Algo.from_buffer_copy(pick.algo) for pick in results[: found.value] if not pick.state)
        return [(algo, Fields.of_algo(self.library, algo)) for algo in algos]

    def algorithm_ids(self) -> list[int]:
        ids, found = (c_int * _MOST_IDS)(), c_int()
        arguments = (self._handle.address, *self._descriptors.types, _MOST_IDS, ids, byref(found))
        return list(ids[: found.value]) if self._accepts("cublasLtMatmulAlgoGetIds", *arguments) else []

    def algorithm(self, fields: Fields) -> Algo | None:
        """The algorithm with these fields, whether or not it suits the problem."""
        if fields.id not in self._latest:
            blank = Algo()
            arguments = (self._handle.address, *self._descriptors.types, fields.id, byref(blank))
            if not self._accepts("cublasLtMatmulAlgoInit", *arguments):
                return None
            self._latest[fields.id] = blank, Fields.of_algo(self.library, blank)
        # A search asks for tens of thousands, each much like the last.
        latest, its_fields = self._latest[fields.id]
        algo = Algo.from_buffer_copy(latest)
        for attribute, value, before in zip(ATTRIBUTES, fields, its_fields, strict=True):
            if value != before:
                self.library.set_algo_field(algo, attribute, value)
        self._latest[fields.id] = algo, fields
        return algo

    def workspace_bytes(self, algo: Algo) -> int | None:
        """The algorithm's workspace, or None if the library or the limit on workspace rules it out."""
        result = HeuristicResult()
        if not self._accepts("cublasLtMatmulAlgoCheck", *self._subject, byref(algo), byref(result)):
            return None
        size: int = result.workspaceSize
        return size if size <= WORKSPACE_LIMIT else None

    def checked(self, fields: Fields) -> Algo | None:
        """The algorithm with these fields, if it suits the problem."""
        algo = self.algorithm(fields)
        return algo if algo is not None and self.workspace_bytes(algo) is not None else None

    def accepts(self, fields: Fields) -> bool:
        return self.checked(fields) is not None

    def launcher(self, algo: Algo, workspace_bytes: int, scalars: Scalars | None = None) -> Launch:
        """Makes the product's only launch, which takes over its descriptors."""
        return make_launch(self._handle.address, self._descriptors, algo, workspace_bytes, scalars)

    def _accepts(self, name: str, *arguments: object) -> bool:
        status = self.library.functions[name](*arguments)
        if status and status not in _REFUSALS:
            raise status_error(name, status)
        return not status
