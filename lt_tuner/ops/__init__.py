"""The operations: each owns its mathematics, its test data and its solvers."""

from lt_tuner.ops.base import Operation
from lt_tuner.ops.cumsum import Cumsum
from lt_tuner.ops.four_bit import Nvfp4DualGemm, Nvfp4Linear, Nvfp4Matmul, Q4KLinear
from lt_tuner.ops.matmul import Matmul
from lt_tuner.ops.nvfp4_gemv import Nvfp4Gemv
from lt_tuner.ops.scaled_matmul import ScaledMatmul

OPERATIONS: dict[str, Operation] = {
    operation.name: operation
    for operation in (
        Matmul(),
        ScaledMatmul(),
        Nvfp4Gemv(),
        Cumsum(),
        Q4KLinear(),
        Nvfp4Linear(),
        Nvfp4Matmul(),
        Nvfp4DualGemm(),
    )
}
