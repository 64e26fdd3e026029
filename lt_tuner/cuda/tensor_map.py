"""TMA's descriptors. A launch carries its own by value, so no two calls, streams or graphs share one."""

import ctypes
import struct
from functools import cache, lru_cache
from typing import Any

from lt_tuner.cuda import driver
from lt_tuner.errors import CudaError

WORDS = 16  # of 8 bytes
ALIGNMENT = 64
LINE_BYTES, BOX_LINES = 128, 64


@lru_cache(maxsize=4096)
def tensor_map(address: int, line_bytes: int, lines: int, matrices: int) -> tuple[int, ...]:
    """Returns the words of a map that reads a dense batch of matrices in swizzled boxes."""
    api, room = driver.api(), ctypes.create_string_buffer(8 * WORDS + ALIGNMENT)
    start = -ctypes.addressof(room) % ALIGNMENT
    status = _encode()(
        ctypes.byref(room, start),
        int(api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
        3,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 3)(line_bytes, lines, matrices),
        (ctypes.c_uint64 * 2)(line_bytes, line_bytes * lines),
        (ctypes.c_uint32 * 3)(LINE_BYTES, BOX_LINES, 1),
        (ctypes.c_uint32 * 3)(1, 1, 1),
        int(api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),  # 256 bytes are 4% slower
        int(api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    if status:
        raise CudaError(f"cuTensorMapEncodeTiled: {api.CUresult(status).name}")
    return struct.unpack_from(f"{WORDS}Q", room, start)


@cache
def _encode() -> Any:
    # cuda-bindings' maps lack the alignment that the driver asks for.
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
