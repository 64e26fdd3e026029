"""The operations: each owns its mathematics, its test data and its solvers."""

from lt_tuner.ops.base import Operation
from lt_tuner.ops.cumsum import Cumsum
from lt_tuner.ops.matmul import Matmul
from lt_tuner.ops.nvfp4_gemv import Nvfp4Gemv
from lt_tuner.ops.scaled_matmul import ScaledMatmul

OPERATIONS: dict[str, Operation] = {
    operation.name: operation for operation in (Matmul(), ScaledMatmul(), Nvfp4Gemv(), Cumsum())
}
