"""The call to cublasLtMatmul. This is the hot path, so all that can be done beforehand is."""

import threading
from ctypes import byref, c_int, c_size_t, c_void_p, sizeof

from lt_tuner.cuda.cublaslt import status_error
from lt_tuner.cuda.cublaslt_abi import Algo
from lt_tuner.solvers.base import Launch
from lt_tuner.solvers.cublaslt.descriptors import Descriptors

# Pointers to alpha and beta, as ctypes passes them. They are read at each launch.
Scalars = tuple[object, object]


def make_launch(
    handle: int | None,
    descriptors: Descriptors,
    algo: Algo,
    workspace_bytes: int,
    scalars: Scalars | None = None,
) -> Launch:
    """A launch that owns the descriptors. It also takes `c=`, for a C that is not the output."""
    matmul, pointer = descriptors.library.unconverted_matmul, c_void_p.from_param
    context, operation, b_layout, a_layout, out_layout, _ = map(pointer, (handle, *descriptors.addresses))
    alpha, beta = scalars or (byref(descriptors.scalar(1)), byref(descriptors.scalar(0)))
    algorithm, size = byref(algo), c_size_t.from_param(workspace_bytes)

    def launch(
        stream: int, workspace: int, out: int, a: int, b: int, c: int = 0, keep_alive: object = descriptors
    ) -> None:
        result = pointer(out)
        status = matmul(
            context, operation, alpha, pointer(b), b_layout, pointer(a), a_layout, beta,
            pointer(c) if c else result, out_layout, result, out_layout,
            algorithm, pointer(workspace), size, pointer(stream),
        )  # fmt: skip
        if status:
            raise status_error("cublasLtMatmul", status)

    return _setting_pointers(descriptors, launch) if descriptors.pointers else launch


def _setting_pointers(descriptors: Descriptors, launch: Launch) -> Launch:
    """Wraps a launch to put the scales and bias in the descriptor, under a lock as ctypes drops the GIL."""
    set_attribute, pointer, lock = descriptors.library.unconverted_set_attribute, c_void_p(), threading.Lock()
    operation, size = c_void_p.from_param(descriptors.addresses[0]), c_size_t.from_param(sizeof(pointer))
    settings = list(enumerate(c_int.from_param(each.number) for each in descriptors.pointers))
    reference = byref(pointer)
    current: tuple[int, ...] = ()

    def set_and_launch(
        stream: int, workspace: int, out: int, a: int, b: int, *others: int, c: int = 0
    ) -> None:
        nonlocal current
        with lock:
            if others != current:
                current = ()
                for place, attribute in settings:
                    pointer.value = others[place]
                    if status := set_attribute(operation, attribute, reference, size):
                        raise status_error("cublasLtMatmulDescSetAttribute", status)
                current = others
            launch(stream, workspace, out, a, b, c)

    return set_and_launch
