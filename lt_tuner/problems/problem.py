"""The value that names one tunable computation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, wraps
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar, cast

from lt_tuner.problems.formats import MIXED, SPEC_OF_SCALE_MODE

BITS = {
    "fp16": 16,
    "bf16": 16,
    "fp32": 32,
    "tf32": 32,
    "fp16x3": 32,
    "fp8_e4m3": 8,
    "fp8_e5m2": 8,
    "fp4_e2m1": 4,
    "int8": 8,
    "int32": 32,
    "int64": 64,
}
FP4, FP16X3 = "fp4_e2m1", "fp16x3"
FP8 = ("fp8_e4m3", "fp8_e5m2")
SCALE_MODES = ("none", "mxfp8", MIXED, *SPEC_OF_SCALE_MODE)


class Epilogue(NamedTuple):
    has_bias: bool
    activation: str | None
    cublaslt: str = ""  # its name in `cublasLtEpilogue_t`, if it has one


EPILOGUES = {
    "none": Epilogue(False, None, "DEFAULT"),
    "bias": Epilogue(True, None, "BIAS"),
    "relu": Epilogue(False, "relu", "RELU"),
    "gelu_tanh": Epilogue(False, "gelu_tanh", "GELU"),
    "bias_relu": Epilogue(True, "relu", "RELU_BIAS"),
    "bias_gelu_tanh": Epilogue(True, "gelu_tanh", "GELU_BIAS"),
    "gelu_erf": Epilogue(False, "gelu"),  # since cuBLASLt's GELU is the one with tanh
    "bias_gelu_erf": Epilogue(True, "gelu"),
}
GELUS = ("gelu", "gelu_tanh")
EPILOGUE_NAMES = {(each.has_bias, each.activation): name for name, each in EPILOGUES.items()}
ACTIVATIONS = tuple(dict.fromkeys(each.activation for each in EPILOGUES.values()))  # as epilogue.cuh has them


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`batch` products of (m, k) @ (k, n), with everything else that decides which plan is right for them.

    A scan runs along the middle dimension of (m, n, k), and has no layout. With `first_m`, it stands for
    every M from that to `m`.
    """

    op: str
    m: int
    n: int
    k: int
    dtype: str
    dtype_b: str
    out_dtype: str
    layout: str
    batch: int = 1
    epilogue: str = "none"
    scale_mode: str = "none"
    fast_accum: bool = False
    scale_layout: str = "plain"
    fusion: str = ""  # as problems/fusion.py spells it
    first_m: int | None = None
    batch_invariant: bool = False
    experts: int = 0  # or groups, each with weights of its own
    top_k: int = 0  # experts for each token

    @property
    def rows(self) -> range:
        """The values of M."""
        return range(self.first_m or self.m, self.m + 1)

    def at(self, m: int) -> "Problem":
        return replace(self, m=m, first_m=None, batch_invariant=False)

    def between(self, first: int, last: int) -> "Problem":
        return replace(self, m=last, first_m=first)

    def shared_rows(self, other: "Problem") -> range:
        """Returns the values of M that both problems have, whatever else they differ in."""
        return range(max(self.rows.start, other.rows.start), min(self.m, other.m) + 1)

    @property
    def shape(self) -> str:
        return f"{f'{self.first_m}-' if self.first_m else ''}{self.m}x{self.n}x{self.k}"

    @property
    def key(self) -> str:
        """The problem's name in a cache file: equal keys mean equal problems."""
        details = (
            (bool(self.layout), self.layout),
            (self.dtype_b != self.dtype, f"b={self.dtype_b}"),
            (self.out_dtype != storage_dtype(self.dtype), f"out={self.out_dtype}"),
            (self.batch != 1, f"batch={self.batch}"),
            (self.scale_mode != "none", f"scale={self.scale_mode}"),
            (self.scale_layout != "plain", self.scale_layout),
            (self.fast_accum, "fast_accum"),
            (self.epilogue != "none", self.epilogue),
            (bool(self.fusion), self.fusion),
            (bool(self.experts), f"experts={self.experts}"),
            (bool(self.top_k), f"top_k={self.top_k}"),
            (self.batch_invariant, "batch_invariant"),
        )
        return " ".join([self.op, self.shape, self.dtype, *(text for on, text in details if on)])

    @property
    def has_bias(self) -> bool:
        return EPILOGUES[self.epilogue].has_bias

    @property
    def activation(self) -> str | None:
        return EPILOGUES[self.epilogue].activation

    def __str__(self) -> str:
        return self.key


# Callers share a remembered result, so it is of a type that none of them can change.
_Function = TypeVar("_Function", bound=Callable[..., tuple[Any, ...] | MappingProxyType[str, Any]])
_ALL_BUT_M = [each.name for each in fields(Problem) if each.name not in ("m", "first_m", "batch_invariant")]


def same_at_every_m(function: _Function) -> _Function:
    """Remembers a function of a problem whose M it ignores, since most prompts bring a new M."""
    key_of = attrgetter(*_ALL_BUT_M)

    @lru_cache(1024)
    def at_one_row(key: tuple[Any, ...], *others: Any) -> Any:
        return function(Problem(m=1, **dict(zip(_ALL_BUT_M, key, strict=True))), *others)

    return cast(_Function, wraps(function)(lambda problem, *others: at_one_row(key_of(problem), *others)))


def problem_of(op: str, sizes: Sequence[int], dtype: str, layout: str, **others: Any) -> Problem:
    """Returns a problem of (M, N, K), whose b and output have a's type unless `others` say otherwise."""
    (m, n, k), others = sizes, {"dtype_b": dtype, "out_dtype": dtype, **others}
    return Problem(op=op, m=m, n=n, k=k, dtype=dtype, layout=layout, **others)


def storage_dtype(dtype: str) -> str:
    """Returns the type that tensors are stored in, since tf32 and fp16x3 are only ways to multiply fp32."""
    return "fp32" if dtype in ("tf32", FP16X3) else dtype


def is_full_fp32(dtype: str) -> bool:
    """Whether torch and cuBLASLt multiply the type with SGEMM, which uses no tensor cores."""
    return dtype in ("fp32", FP16X3)


def bias_dtype(problem: Problem) -> str:
    """Returns the type that plans read a bias in: the output's, but bf16 if FP8 or FP4 gives fp32."""
    return "bf16" if problem.dtype in (*FP8, FP4) and problem.out_dtype == "fp32" else problem.out_dtype


def canonical_layout(layout: str, m: int, n: int, k: int) -> str:
    """Returns one name for the layouts that are the same memory, as a single row's or column's are."""
    a = "n" if m == 1 or k == 1 else layout[0]
    b = "n" if k == 1 else "t" if n == 1 else layout[1]
    return a + b


def itemsize(dtype: str) -> int:
    """Returns the bytes of a value, for a type of at least one."""
    return BITS[dtype] // 8


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
