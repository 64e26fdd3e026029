"""A loaded libcublasLt, and the objects that it allocates."""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_size_t, c_void_p, sizeof
from typing import Any

from lt_tuner.cuda.cublaslt_abi import PROTOTYPES, Algo, Attribute, Status
from lt_tuner.errors import CudaError, NoGpuError


def status_error(function: str, status: int) -> CudaError:
    name = Status(status).name if status in list(Status) else status
    return CudaError(f"{function}: CUBLAS_STATUS_{name}")


class CublasLt:
    def __init__(self, library: ctypes.CDLL) -> None:
        get_version = library["cublasLtGetVersion"]
        get_version.restype = c_size_t
        self.version: int = get_version()
        self.path = _file_of(get_version)
        if self.version // 10000 not in (12, 13):
            raise NoGpuError(f"{self.path} is cuBLASLt {self.version}; lt-tuner needs version 12 or 13")
        # These return their status unchecked, for callers that cannot afford `call`.
        self.functions: dict[str, Any] = {name: library[name] for name in PROTOTYPES}
        for name, argtypes in PROTOTYPES.items():
            self.functions[name].argtypes = argtypes
        # Converting the arguments is half of ctypes' time. These take only what `from_param` or `byref` made.
        self.unconverted_matmul: Any = library["cublasLtMatmul"]
        self.unconverted_set_attribute: Any = library["cublasLtMatmulDescSetAttribute"]

    def call(self, name: str, *arguments: object) -> None:
        if status := self.functions[name](*arguments):
            raise status_error(name, status)

    def set(self, name: str, owner: object, attribute: Attribute, value: int) -> None:
        self.call(name, owner, attribute.number, byref(attribute.ctype(value)), sizeof(attribute.ctype))

    def get(self, name: str, owner: object, attribute: Attribute) -> int:
        value = attribute.ctype()
        self.call(name, owner, attribute.number, byref(value), sizeof(value), byref(c_size_t()))
        return value.value or 0

    def algo_field(self, algo: Algo, attribute: Attribute) -> int:
        return self.get("cublasLtMatmulAlgoConfigGetAttribute", byref(algo), attribute)

    def set_algo_field(self, algo: Algo, attribute: Attribute, value: int) -> None:
        self.set("cublasLtMatmulAlgoConfigSetAttribute", byref(algo), attribute, value)

    def capability(self, algo: Algo, attribute: Attribute) -> int:
        return self.get("cublasLtMatmulAlgoCapGetAttribute", byref(algo), attribute)

    def capability_list(self, algo: Algo, attribute: Attribute) -> list[int]:
        name, size = "cublasLtMatmulAlgoCapGetAttribute", c_size_t()
        self.call(name, byref(algo), attribute.number, None, 0, byref(size))
        values = (attribute.ctype * (size.value // sizeof(attribute.ctype)))()
        if size.value:
            self.call(name, byref(algo), attribute.number, values, size, byref(size))
        return list(values)


class Resource:
    """What `cublasLt<kind>Create` makes, by default the current device's handle. Freed when unreferenced."""

    def __init__(self, library: CublasLt, kind: str = "", *arguments: int) -> None:
        self.library = library
        self._prefix = f"cublasLt{kind}"
        created = c_void_p()
        library.call(f"{self._prefix}Create", byref(created), *arguments)
        self.address = created.value
        # Not at exit, when another thread may still be launching with it.
        weakref.finalize(self, library.call, f"{self._prefix}Destroy", self.address).atexit = False

    def set(self, attribute: Attribute, value: int) -> None:
        self.library.set(f"{self._prefix}SetAttribute", self.address, attribute, value)


def _file_of(function: Any) -> str:
    """The shared object that `function` came from, which a bare soname does not tell."""
    dl_info = (c_char_p * 4)()
    ctypes.CDLL("libdl.so.2").dladdr(ctypes.cast(function, c_void_p), dl_info)
    return (dl_info[0] or b"").decode(errors="replace")
