"""Constants, structures and prototypes of `cublasLt.h`. tests/toolchain checks them against the header."""

from ctypes import (
    POINTER,
    Structure,
    c_float,
    c_int,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any, NamedTuple


class Status(IntEnum):
    SUCCESS = 0
    NOT_INITIALIZED = 1
    ALLOC_FAILED = 3
    INVALID_VALUE = 7
    ARCH_MISMATCH = 8
    MAPPING_ERROR = 11
    EXECUTION_FAILED = 13
    INTERNAL_ERROR = 14
    NOT_SUPPORTED = 15
    LICENSE_ERROR = 16


class DataType(IntEnum):
    R_32F = 0
    R_16F = 2
    R_8I = 3
    R_32I = 10
    R_16BF = 14
    R_8F_E4M3 = 28
    R_8F_E5M2 = 29
    R_4F_E2M1 = 33


class Compute(IntEnum):
    COMPUTE_32F = 68
    COMPUTE_32I = 72
    COMPUTE_32F_FAST_TF32 = 77


class PointerMode(IntEnum):
    DEVICE = 1


class Transpose(IntEnum):
    N = 0
    T = 1


class Epilogue(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36


class ScaleMode(IntEnum):
    VEC16_UE4M3 = 1
    VEC32_UE8M0 = 2
    OUTER_VEC_32F = 3
    VEC128_32F = 4
    BLK128x128_32F = 5


class Reduction(IntEnum):
    INPLACE = 1
    COMPUTE_TYPE = 2
    OUTPUT_TYPE = 4


class Attribute(NamedTuple):
    """An attribute's number, and its C type: the library refuses any other width."""

    number: int
    ctype: Any


class LayoutAttribute:
    BATCH_COUNT = Attribute(5, c_int32)
    STRIDED_BATCH_OFFSET = Attribute(6, c_int64)


class MatmulAttribute:
    POINTER_MODE = Attribute(2, c_int32)
    TRANSA = Attribute(3, c_int32)
    TRANSB = Attribute(4, c_int32)
    EPILOGUE = Attribute(7, c_uint32)
    BIAS_POINTER = Attribute(8, c_void_p)
    A_SCALE_POINTER = Attribute(17, c_void_p)
    B_SCALE_POINTER = Attribute(18, c_void_p)
    FAST_ACCUM = Attribute(25, c_int8)
    BIAS_DATA_TYPE = Attribute(26, c_int32)
    A_SCALE_MODE = Attribute(31, c_int32)
    B_SCALE_MODE = Attribute(32, c_int32)


class PreferenceAttribute:
    MAX_WORKSPACE_BYTES = Attribute(1, c_uint64)
    MIN_ALIGNMENT_A_BYTES = Attribute(5, c_uint32)
    MIN_ALIGNMENT_B_BYTES = Attribute(6, c_uint32)
    MIN_ALIGNMENT_C_BYTES = Attribute(7, c_uint32)
    MIN_ALIGNMENT_D_BYTES = Attribute(8, c_uint32)


class Capability:
    SPLITK_SUPPORT = Attribute(0, c_int32)
    REDUCTION_SCHEME_MASK = Attribute(1, c_uint32)
    CTA_SWIZZLING_SUPPORT = Attribute(2, c_uint32)
    TILE_IDS = Attribute(6, c_uint32)
    CUSTOM_OPTION_MAX = Attribute(7, c_int32)
    STAGES_IDS = Attribute(13, c_uint32)
    MIN_ALIGNMENT_A_BYTES = Attribute(16, c_uint32)
    MIN_ALIGNMENT_B_BYTES = Attribute(17, c_uint32)
    MIN_ALIGNMENT_C_BYTES = Attribute(18, c_uint32)
    MIN_ALIGNMENT_D_BYTES = Attribute(19, c_uint32)


class AlgoAttribute:
    ID = Attribute(0, c_int32)
    TILE_ID = Attribute(1, c_uint32)
    SPLITK_NUM = Attribute(2, c_int32)
    REDUCTION_SCHEME = Attribute(3, c_uint32)
    CTA_SWIZZLING = Attribute(4, c_uint32)
    CUSTOM_OPTION = Attribute(5, c_uint32)
    STAGES_ID = Attribute(6, c_uint32)
    INNER_SHAPE_ID = Attribute(7, c_uint16)
    CLUSTER_SHAPE_ID = Attribute(8, c_uint16)


class Algo(Structure):
    _fields_ = (("data", c_uint64 * 8),)


class HeuristicResult(Structure):
    _fields_ = (
        ("algo", Algo),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_CREATED = POINTER(c_void_p)
_SET = (c_void_p, c_int, c_void_p, c_size_t)
_GET = (*_SET, POINTER(c_size_t))
_PRODUCT = (c_void_p,) * 6  # the handle, the operation and the layouts of A, B, C and D
_TYPES = (c_int,) * 6  # of the sums, of alpha, and of A, B, C and D

# Each of these returns a Status.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (_CREATED,),
    "cublasLtDestroy": (c_void_p,),
    "cublasLtMatmul": (*(c_void_p,) * 14, c_size_t, c_void_p),
    "cublasLtMatmulAlgoCapGetAttribute": _GET,
    "cublasLtMatmulAlgoCheck": (*_PRODUCT, POINTER(Algo), POINTER(HeuristicResult)),
    "cublasLtMatmulAlgoConfigGetAttribute": _GET,
    "cublasLtMatmulAlgoConfigSetAttribute": _SET,
    "cublasLtMatmulAlgoGetHeuristic": (*_PRODUCT, c_void_p, c_int, POINTER(HeuristicResult), POINTER(c_int)),
    "cublasLtMatmulAlgoGetIds": (c_void_p, *_TYPES, c_int, POINTER(c_int), POINTER(c_int)),
    "cublasLtMatmulAlgoInit": (c_void_p, *_TYPES, c_int, POINTER(Algo)),
    "cublasLtMatmulDescCreate": (_CREATED, c_int, c_int),
    "cublasLtMatmulDescDestroy": (c_void_p,),
    "cublasLtMatmulDescSetAttribute": _SET,
    "cublasLtMatmulPreferenceCreate": (_CREATED,),
    "cublasLtMatmulPreferenceDestroy": (c_void_p,),
    "cublasLtMatmulPreferenceSetAttribute": _SET,
    "cublasLtMatrixLayoutCreate": (_CREATED, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutDestroy": (c_void_p,),
    "cublasLtMatrixLayoutSetAttribute": _SET,
}
