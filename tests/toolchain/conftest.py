import ctypes

import pytest

from lt_tuner.cuda.cublaslt import CublasLt
from lt_tuner.cuda.library import wheel_library


@pytest.fixture(scope="session", params=[12, 13], ids="cublaslt{}".format)
def major(request):
    if wheel_library(request.param) is None:
        pytest.skip(f"no wheel of cuBLASLt {request.param} is installed")
    return request.param


@pytest.fixture(scope="session")
def library(major):
    """The real library. With no GPU it has no handle, and a call that takes one may crash."""
    return CublasLt(ctypes.CDLL(str(wheel_library(major))))
