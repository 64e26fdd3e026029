"""What a launch passes, seen by a function with the header's prototype. The descriptors are real."""

import copy
import ctypes
import gc
from ctypes import addressof, c_float, c_int, c_int32, c_void_p

import pytest

from lt_tuner.cuda.cublaslt_abi import PROTOTYPES, Algo, MatmulAttribute, PointerMode, Status
from lt_tuner.errors import CudaError
from lt_tuner.solvers.cublaslt.descriptors import Descriptors
from lt_tuner.solvers.cublaslt.launch import make_launch
from tests.helpers import problem
from tests.toolchain.read_back import read_operation

# Beyond 32 bits, where ctypes cuts an integer that nobody has converted.
HANDLE, STREAM, WORKSPACE, OUT, A, B, SIZE, *OTHERS = (0x7F00_0000_0000 + 256 * step for step in range(10))


def watched(library, observe):
    callback = ctypes.CFUNCTYPE(c_int, *PROTOTYPES["cublasLtMatmul"])(observe)
    library = copy.copy(library)
    library.unconverted_matmul = ctypes.cast(callback, type(library.unconverted_matmul))
    return library


@pytest.mark.parametrize(("dtype", "scalar"), [("fp16", c_float), ("int8", c_int32)])
@pytest.mark.parametrize(("stream", "workspace", "size"), [(STREAM, WORKSPACE, SIZE), (0, 0, 0)])
def test_every_argument_arrives_whole_and_in_the_headers_order(
    library, dtype, scalar, stream, workspace, size
):
    calls = []
    library = watched(library, lambda *arguments: calls.append([each or 0 for each in arguments]) or 0)
    described, algo = Descriptors(library, problem("8x24x64", dtype=dtype)), Algo()
    launch = make_launch(HANDLE, described, algo, size)
    gc.collect()
    launch(stream, workspace, OUT, A, B)
    ((handle, operation, alpha, *factors, beta, c, c_layout, d, d_layout, its_algo, work, its_size, on),) = (
        calls
    )
    assert (handle, operation, its_algo) == (HANDLE, described.operation.address, addressof(algo))
    assert factors == [B, described.b.address, A, described.a.address]
    assert (c, c_layout) == (d, d_layout) == (OUT, described.out.address)
    assert (scalar.from_address(alpha).value, scalar.from_address(beta).value) == (1, 0)
    assert (work, its_size, on) == (workspace, size, stream)


def test_each_launch_finds_its_own_scales_and_bias_in_the_descriptor(library):
    seen = []
    names = (MatmulAttribute.B_SCALE_POINTER, MatmulAttribute.A_SCALE_POINTER, MatmulAttribute.BIAS_POINTER)
    library = watched(
        library, lambda *_: seen.append([read_operation(described, each) for each in names]) or 0
    )
    described = Descriptors(library, problem("16x32x64", dtype="fp8", epilogue="bias"))
    launch = make_launch(HANDLE, described, Algo(), 0)
    given = [OTHERS, OTHERS, OTHERS[::-1], OTHERS]
    for others in given:
        launch(STREAM, 0, OUT, A, B, *others)
    assert seen == given


def test_each_launch_reads_where_alpha_and_beta_lie_on_the_device(library):
    seen, scalars = [], (c_void_p(), c_void_p())
    library = watched(library, lambda *arguments: seen.append([arguments[2], arguments[7]]) or 0)
    described = Descriptors(library, problem("8x24x64"))
    described.operation.set(MatmulAttribute.POINTER_MODE, PointerMode.DEVICE)
    assert read_operation(described, MatmulAttribute.POINTER_MODE) == PointerMode.DEVICE
    launch, given = make_launch(HANDLE, described, Algo(), 0, scalars), [OTHERS[:2], OTHERS[1:]]
    for scalars[0].value, scalars[1].value in given:
        launch(STREAM, 0, OUT, A, B)
    assert seen == given


def test_a_failed_launch_names_its_status(library):
    library = watched(library, lambda *_: Status.EXECUTION_FAILED)
    launch = make_launch(HANDLE, Descriptors(library, problem("8x24x64")), Algo(), 0)
    with pytest.raises(CudaError, match="cublasLtMatmul: CUBLAS_STATUS_EXECUTION_FAILED"):
        launch(STREAM, 0, OUT, A, B)
