"""Reads cuBLASLt's descriptors, which lt-tuner itself only writes."""

from ctypes import CDLL, byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, sizeof

from lt_tuner.cuda.cublaslt_abi import Attribute, LayoutAttribute

COMPUTE_TYPE = Attribute(0, c_int32)
SCALAR_32F = 0


class Layout(LayoutAttribute):
    TYPE = Attribute(0, c_uint32)
    ROWS = Attribute(2, c_uint64)
    COLS = Attribute(3, c_uint64)
    LD = Attribute(4, c_int64)


def read(library, kind, address, attribute):
    """The library refuses an attribute of the wrong width."""
    getter = CDLL(library.path)[f"cublasLt{kind}GetAttribute"]
    value = attribute.ctype()
    size = c_size_t(sizeof(value))
    assert getter(c_void_p(address), attribute.number, byref(value), size, byref(c_size_t())) == 0
    return value.value or 0


def read_layout(library, address, *attributes):
    return [read(library, "MatrixLayout", address, each) for each in attributes]


def read_operation(described, attribute):
    return read(described.library, "MatmulDesc", described.operation.address, attribute)
