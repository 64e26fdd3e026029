"""The operations, a folder for each: its mathematics, its calls, its solvers and its kernels."""

from typing import Any

from lt_tuner.ops.attention.op import DecodeAttention
from lt_tuner.ops.base import Operation
from lt_tuner.ops.call import Request
from lt_tuner.ops.cumsum.op import Cumsum
from lt_tuner.ops.experts.op import Experts, RoundingExperts
from lt_tuner.ops.fused.op import FusedProduct
from lt_tuner.ops.grouped.op import GroupedMatmul
from lt_tuner.ops.matmul.aten import WITH_AN_ADDEND, unrouted
from lt_tuner.ops.matmul.op import Matmul
from lt_tuner.ops.nvfp4_gemv.op import Nvfp4Gemv
from lt_tuner.ops.quantized.op import quantized_operations
from lt_tuner.ops.scaled_matmul.op import ScaledMatmul
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.fusion import FUSED_MIXED
from lt_tuner.problems.rules import FUSED

_PRODUCTS = (Matmul(), ScaledMatmul(), Nvfp4Gemv(), *quantized_operations(), GroupedMatmul())
_MIXING = [each.op for each in FORMAT_SPECS.values() if each.mixes]
_FUSED = (
    *(FusedProduct(FUSED[each.name], [each]) for each in _PRODUCTS if each.name in FUSED),
    FusedProduct(FUSED_MIXED, [each for each in _PRODUCTS if each.name in _MIXING]),
)
OPERATIONS: dict[str, Operation] = {
    each.name: each
    for each in (*_PRODUCTS, *_FUSED, Experts(), RoundingExperts(), DecodeAttention(), Cumsum())
}

# torch's operators that a function of ours computes, and then all of those that multiply with cuBLASLt.
ATEN_EQUIVALENTS = {name: translate for each in OPERATIONS.values() for name, translate in each.aten.items()}
ATEN_PRODUCTS = tuple(dict.fromkeys((*ATEN_EQUIVALENTS, *WITH_AN_ADDEND)))


def from_aten(name: str, *arguments: Any, **keywords: Any) -> Request | None:
    """Translates a call to one of `ATEN_PRODUCTS` for the dispatcher, which guards it even with no plan."""
    request = ATEN_EQUIVALENTS[name](*arguments, **keywords) if name in ATEN_EQUIVALENTS else None
    return request or (unrouted(name, *arguments, **keywords) if name in WITH_AN_ADDEND else None)
