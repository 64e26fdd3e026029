"""A problem in cuBLASLt's terms.

The library is column-major, and its epilogues need a column-major output. So it is given the transposed
problem, out.T = b.T @ a.T: its A is our b, its rows are our N, and the scales swap with their operands.
"""

from ctypes import c_float, c_int32
from typing import NamedTuple

from lt_tuner.cuda.cublaslt import CublasLt, Resource
from lt_tuner.cuda.cublaslt_abi import (
    Attribute,
    Compute,
    DataType,
    Epilogue,
    LayoutAttribute,
    MatmulAttribute,
    ScaleMode,
    Transpose,
)
from lt_tuner.problems.problem import EPILOGUES, Problem, bias_dtype

_DATA_TYPES = {
    "fp16": DataType.R_16F,
    "bf16": DataType.R_16BF,
    "fp32": DataType.R_32F,
    "tf32": DataType.R_32F,
    "fp16x3": DataType.R_32F,
    "fp8_e4m3": DataType.R_8F_E4M3,
    "fp8_e5m2": DataType.R_8F_E5M2,
    "fp4_e2m1": DataType.R_4F_E2M1,
    "int8": DataType.R_8I,
    "int32": DataType.R_32I,
}
_COMPUTE = {"tf32": Compute.COMPUTE_32F_FAST_TF32, "int8": Compute.COMPUTE_32I}
_TRANSPOSE = {"n": Transpose.N, "t": Transpose.T}
# Our scale mode -> the library's for our a and our b. Per-tensor scales are its default.
_SCALE_MODES = {
    "row": (ScaleMode.OUTER_VEC_32F, ScaleMode.OUTER_VEC_32F),
    "1x128": (ScaleMode.VEC128_32F, ScaleMode.VEC128_32F),
    "128x128": (ScaleMode.VEC128_32F, ScaleMode.BLK128x128_32F),
    "mxfp8": (ScaleMode.VEC32_UE8M0, ScaleMode.VEC32_UE8M0),
    "nvfp4": (ScaleMode.VEC16_UE4M3, ScaleMode.VEC16_UE4M3),
}
# Queries look at whether a pointer is set and how it is aligned, and never follow it.
_PLACEHOLDER_ADDRESS = 256 + 16


class Strides(NamedTuple):
    """Leading dimensions of a, b and the output, in elements; and batch strides, where not dense."""

    a: int
    b: int
    out: int
    a_batch: int | None = None
    b_batch: int | None = None

    @classmethod
    def dense(cls, problem: Problem) -> "Strides":
        a, b = problem.layout[0], problem.layout[1]
        return cls(problem.k if a == "n" else problem.m, problem.n if b == "n" else problem.k, problem.n)


class Descriptors:
    def __init__(self, library: CublasLt, problem: Problem, strides: Strides | None = None) -> None:
        self.library = library
        compute = _COMPUTE.get(problem.dtype, Compute.COMPUTE_32F)
        # The type of alpha and beta, to the library and to ctypes.
        scale = DataType.R_32I if problem.dtype == "int8" else DataType.R_32F
        self.scalar: type[c_int32] | type[c_float] = c_int32 if problem.dtype == "int8" else c_float
        a, b, out = (_DATA_TYPES[name] for name in (problem.dtype, problem.dtype_b, problem.out_dtype))
        self.types = (compute, scale, b, a, out, out)

        m, n, k = problem.m, problem.n, problem.k
        strides = strides or Strides.dense(problem)
        a_shape = (k, m) if problem.layout[0] == "n" else (m, k)
        b_shape = (n, k) if problem.layout[1] == "n" else (k, n)
        self.a = self._layout(a, a_shape, strides.a, problem.batch, strides.a_batch)
        self.b = self._layout(b, b_shape, strides.b, problem.batch, strides.b_batch)
        self.out = self._layout(out, (n, m), strides.out, problem.batch)

        self.operation = Resource(library, "MatmulDesc", compute, scale)
        # The operands after a and b, whose addresses live in the descriptor.
        self.pointers: list[Attribute] = []
        self._describe(problem)

    @property
    def addresses(self) -> tuple[int | None, ...]:
        """The addresses of the operation's descriptor, and of the layouts of A, B, C and D."""
        return tuple(part.address for part in (self.operation, self.b, self.a, self.out, self.out))

    def _layout(
        self, dtype: DataType, shape: tuple[int, int], ld: int, batch: int, stride: int | None = None
    ) -> Resource:
        layout = Resource(self.library, "MatrixLayout", dtype, *shape, ld)
        if batch > 1:
            layout.set(LayoutAttribute.BATCH_COUNT, batch)
            layout.set(LayoutAttribute.STRIDED_BATCH_OFFSET, ld * shape[1] if stride is None else stride)
        return layout

    def _describe(self, problem: Problem) -> None:
        operation = self.operation
        operation.set(MatmulAttribute.TRANSA, _TRANSPOSE[problem.layout[1]])
        operation.set(MatmulAttribute.TRANSB, _TRANSPOSE[problem.layout[0]])
        operation.set(MatmulAttribute.EPILOGUE, Epilogue[EPILOGUES[problem.epilogue].cublaslt])
        if problem.scale_mode != "none":
            operation.set(MatmulAttribute.FAST_ACCUM, problem.fast_accum)
            self.pointers += [MatmulAttribute.B_SCALE_POINTER, MatmulAttribute.A_SCALE_POINTER]
        if problem.has_bias:
            operation.set(MatmulAttribute.BIAS_DATA_TYPE, _DATA_TYPES[bias_dtype(problem)])
            self.pointers.append(MatmulAttribute.BIAS_POINTER)
        if problem.scale_mode in _SCALE_MODES:
            mode_a, mode_b = _SCALE_MODES[problem.scale_mode]
            operation.set(MatmulAttribute.B_SCALE_MODE, mode_a)
            operation.set(MatmulAttribute.A_SCALE_MODE, mode_b)
        for attribute in self.pointers:
            operation.set(attribute, _PLACEHOLDER_ADDRESS)
