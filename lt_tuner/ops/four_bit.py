"""alpha * (x @ weights.T) + bias, for Q4_K or NVFP4 weights; and two such products, one gating the other."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats import e2m1, four_bit, q4k
from lt_tuner.formats.dtypes import TORCH_DTYPES
from lt_tuner.formats.four_bit import Ranges
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.blocks import BLOCK_ELEMENTS, blocks
from lt_tuner.ops.product import ProductOperation, fill_scales
from lt_tuner.ops.product_data import Block, Data, gate_data
from lt_tuner.problems import Problem
from lt_tuner.problems.four_bit import Places
from lt_tuner.solvers.base import Operands, Solver
from lt_tuner.solvers.cublaslt.nvfp4 import CublasLtNvfp4Solver
from lt_tuner.solvers.kernels.four_bit import FourBitSolver

_KERNELS = FourBitSolver()


def combine(
    sums: Sequence[torch.Tensor], alphas: Sequence[torch.Tensor | float], bias: torch.Tensor | None
) -> torch.Tensor:
    """The result, from x's product with each weight matrix."""
    first, *gated = [each * alpha for each, alpha in zip(sums, alphas, strict=True)] if alphas else sums
    if gated:
        return F.silu(first) * gated[0]
    return first if bias is None else first + bias


class FourBitProduct(ProductOperation):
    def __init__(self, solvers: Sequence[Solver] = (_KERNELS,)) -> None:
        super().__init__(solvers)

    def operand_specs(self, problem: Problem) -> list[Spec]:
        return four_bit.operand_specs(problem)

    def rotated(self, problem: Problem) -> Sequence[int]:
        return Places.of(problem).matrices

    def arithmetic(self, problem: Problem) -> str | None:
        return "bf16" if problem.dtype == "bf16" else "fp16"  # which our kernels decode to

    def factor(self, problem: Problem, operands: Operands, side: int, at: Ranges) -> torch.Tensor:
        return four_bit.decode(problem, operands, side, at, torch.float64)

    def result(self, problem: Problem, operands: Operands, at: Ranges, depth: int) -> torch.Tensor:
        places = Places.of(problem)
        return combine(
            [self.sums(problem, operands, side, at, depth) for side in places.weights],
            [operands[place] for place in places.alphas],
            operands[places.bias][at[2]] if places.bias else None,
        )

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        raise UnsupportedError(f"torch has no {self.name}")

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        places = Places.of(problem)
        for at in blocks(problem.batch, problem.m, problem.k):
            values = data.draw_a(Block(*at, generator))
            if 0 in places.scales:
                self.write(data, operands[0], operands[places.scales[0]], Block(*at, generator), values)
            else:
                operands[0][at] = values if places.alphas else values * data.unit
        for place in places.weights:
            for at in blocks(problem.batch, problem.n, problem.k):
                block = Block(*at, generator)
                self.write(data, operands[place], operands[places.scales[place]], block, data.draw_b(block))
        if places.bias:
            row = Block(slice(0, 1), slice(0, 1), slice(0, problem.n), generator)
            operands[places.bias].copy_(data.draw_bias(row)[0, 0])
        self.fill_factors(places, data, operands, generator)

    def write(
        self, data: Data, codes: torch.Tensor, scales: torch.Tensor, block: Block, values: torch.Tensor
    ) -> None:
        """Stores a block of values, less the scales that they are multiplied by."""
        codes[block.batches, block.rows, block.ks.start // 2 : block.ks.stop // 2] = e2m1.pack(values)

    def fill_factors(
        self, places: Places, data: Data, operands: Operands, generator: torch.Generator
    ) -> None:
        for place, scales in places.scales.items():
            size = 2.0 if place == 0 else 0.25 if 0 in places.scales else 0.5
            fill_scales(operands[scales], size, data, generator)
        for place in places.alphas:
            operands[place].fill_(data.unit)


class Q4KLinear(FourBitProduct):
    name = "q4k_linear"

    def gate_data(self, problem: Problem) -> list[Data]:
        """Real scales are not exact: the weights, and fp32 activations, are rounded to 16 bits."""
        half = "bf16" if problem.dtype == "bf16" else "fp16"
        *exact, random = gate_data(replace(problem, dtype=half))
        return [*exact, replace(random, atol=random.atol + 4 * torch.finfo(TORCH_DTYPES[half]).eps)]

    def write(
        self, data: Data, codes: torch.Tensor, scales: torch.Tensor, block: Block, values: torch.Tensor
    ) -> None:
        values = values[0].unflatten(1, (-1, q4k.GROUP))
        sizes, shifts = (values.new_empty((*values.shape[:2], 1)) for _ in range(2))
        fill_scales(sizes, 0.5 if data.whole else 0.25, data, block.generator)
        shifts.random_(-4, 5, generator=block.generator)
        if not data.whole:
            values, shifts = (values * 2.5).round_(), shifts / 8
        drawn = (values + q4k.MIDDLE_CODE - shifts).round_().clamp_(0, 15).byte()
        steps = slice(block.ks.start // q4k.STEP, block.ks.stop // q4k.STEP)
        codes[steps, block.rows], scales[steps, block.rows] = q4k.pack(
            q4k.Groups(drawn, sizes, sizes * shifts)
        )

    def fill_factors(
        self, places: Places, data: Data, operands: Operands, generator: torch.Generator
    ) -> None:
        """They are written with the codes."""


class Nvfp4Linear(FourBitProduct):
    name = "nvfp4_linear"


class Nvfp4Matmul(FourBitProduct):
    name = "nvfp4_matmul"

    def __init__(self, solvers: Sequence[Solver] = (_KERNELS, CublasLtNvfp4Solver())) -> None:
        super().__init__(solvers)


class Nvfp4DualGemm(FourBitProduct):
    name = "nvfp4_dual_gemm"
    reference_elements = BLOCK_ELEMENTS // 2  # it holds two products at once

    def flop(self, problem: Problem) -> int:
        return 2 * super().flop(problem)

    def gate_data(self, problem: Problem) -> list[Data]:
        """The product of two large sums is not exact in fp32, so there are no gates for those."""
        exact, *_, random = gate_data(problem)
        return [exact, replace(random, atol=4 * random.atol)]

    def fill_factors(
        self, places: Places, data: Data, operands: Operands, generator: torch.Generator
    ) -> None:
        super().fill_factors(places, data, operands, generator)
        # On multiples of 32, SiLU is ReLU to fp16's last bit. The second alpha keeps the result in range.
        for place, alpha in zip(
            places.alphas, (64, 2**-11) if data.whole else (data.unit, data.unit / 2), strict=True
        ):
            operands[place].fill_(alpha)
