"""The operations, a folder for each: its mathematics, its calls, its solvers and its kernels."""

from lt_tuner.ops.base import Operation
from lt_tuner.ops.cumsum.op import Cumsum
from lt_tuner.ops.experts.op import Experts
from lt_tuner.ops.fp8_linear.op import Fp8Linear, W8A16Linear
from lt_tuner.ops.fused.op import FusedProduct
from lt_tuner.ops.grouped.op import GroupedMatmul
from lt_tuner.ops.matmul.op import Matmul
from lt_tuner.ops.nvfp4_gemv.op import Nvfp4Gemv
from lt_tuner.ops.quantised.op import Nvfp4DualGemm, Nvfp4Linear, Nvfp4Matmul, Q4KLinear, Q6KLinear
from lt_tuner.ops.scaled_matmul.op import ScaledMatmul

_ALL = (
    Matmul,
    ScaledMatmul,
    Nvfp4Gemv,
    Cumsum,
    Q4KLinear,
    Q6KLinear,
    Nvfp4Linear,
    Nvfp4Matmul,
    Nvfp4DualGemm,
    Fp8Linear,
    W8A16Linear,
    Experts,
    GroupedMatmul,
)
OPERATIONS: dict[str, Operation] = {kind.name: kind() for kind in _ALL}
OPERATIONS |= {
    each.name: each
    for each in map(FusedProduct, (Matmul(), W8A16Linear(), Q4KLinear(), Q6KLinear(), Nvfp4Linear()))
}
