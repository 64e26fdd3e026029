"""The operations' test data and solvers. The rest they share with the other quantised products."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.kernels.arguments import STEP
from lt_tuner.kernels.decoding_solver import Fp8Solver
from lt_tuner.kernels.fp8_cublaslt.fp8_operands import ROW_MULTIPLE
from lt_tuner.kernels.fp8_cublaslt.solver import QuantisingSolver
from lt_tuner.ops.blocks import BLOCK_ELEMENTS, blocks
from lt_tuner.ops.call import Request
from lt_tuner.ops.fp8_linear.call import FP8_LINEAR, W8A16_LINEAR
from lt_tuner.ops.product import fill_bias, fill_scales
from lt_tuner.ops.product_data import Block, Data, Draw, gate_data
from lt_tuner.ops.quantized.op import QuantisedProduct
from lt_tuner.problems import Problem
from lt_tuner.problems.scale_modes import BLOCKWISE
from lt_tuner.solvers.base import Operands, Solver

_AMAX, _GAIN = 7, 64  # their product is e4m3's largest value
_QUANTISING_ATOL = 0.5  # a sixteenth of a sum of a few large terms, where outputs are about 1
_QUANTISING = QuantisingSolver()


class W8A16Linear(QuantisedProduct):
    """x is multiplied as it is."""

    name = "w8a16_linear"
    functions = (W8A16_LINEAR,)
    reference_elements = BLOCK_ELEMENTS // 2  # it holds codes, scales and their product at once

    def __init__(self, solvers: Sequence[Solver] = (Fp8Solver(),)) -> None:
        super().__init__(solvers)

    def example(self, problem: Problem, operands: Operands) -> Request:
        return self.functions[0], (), list({**operands, "b": operands["b"][0]}.values())

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        for name, rows, draw in (("a", problem.m, data.draw_a), ("b", problem.n, data.draw_b)):
            for at in blocks(1, rows, problem.k):
                operands[name][at] = draw(Block(*at, generator))
        fill_scales(operands["scale_b"], data.unit / 2, data, generator)
        fill_bias(data, operands, generator)


class Fp8Linear(W8A16Linear):
    """A plan may also quantise x."""

    name = "fp8_linear"
    functions = (FP8_LINEAR,)
    spare_rows = ROW_MULTIPLE - 1

    def __init__(self, solvers: Sequence[Solver] = (_QUANTISING, Fp8Solver(_QUANTISING))) -> None:
        super().__init__(solvers)

    def arithmetic(self, problem: Problem) -> str | None:
        return problem.dtype_b

    def gate_data(self, problem: Problem) -> list[Data]:
        """All but the last are on an x that quantising does not change, so that they stay as strict."""
        *whole, random = gate_data(replace(problem, dtype=problem.dtype_b))
        span = STEP if problem.scale_mode in BLOCKWISE else problem.k
        return [
            *(
                replace(data, draw_a=partial(_representable, data.draw_a, span))
                for data in (*whole, replace(random, name="representable"))
            ),
            replace(random, atol=_QUANTISING_ATOL),
        ]


def _representable(draw: Draw, span: int, block: Block) -> torch.Tensor:
    """Each `span` of a row is e4m3 values up to 448, times a power of two that varies among them."""
    values = draw(block).clamp_(-_AMAX, _AMAX).mul_(_GAIN).to(torch.float8_e4m3fn).float().div_(_GAIN)
    rows, ks = block.indices(block.rows)[:, None], block.indices(block.ks)
    values.masked_fill_(ks % span == 0, _AMAX)
    doubled = (rows * (rows + 1) // 2 % 7 % 2 == 1) ^ (ks // span % 5 % 2 == 1)
    return values.mul_(doubled + 1.0)
