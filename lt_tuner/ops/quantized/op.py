"""The operation's operands, test data, reference and solvers."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch

from lt_tuner.formats import e2m1
from lt_tuner.formats.operands import alphas_of, combine, decode, matrices_of, operand_specs, weights_of
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.q6k import format as q6k
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.kernels.decoding_solver import FourBitSolver
from lt_tuner.ops.blocks import BLOCK_ELEMENTS, Ranges, blocks
from lt_tuner.ops.call import Request
from lt_tuner.ops.product import ProductOperation, fill_bias, fill_scales
from lt_tuner.ops.product_data import Block, Data, gate_data
from lt_tuner.ops.quantized.call import NVFP4_DUAL_GEMM, NVFP4_LINEAR, NVFP4_MATMUL, Q4K_LINEAR, Q6K_LINEAR
from lt_tuner.ops.quantized.cublaslt import CublasLtNvfp4Solver
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands, Solver

_KERNELS = FourBitSolver()


class QuantisedProduct(ProductOperation):
    def __init__(self, solvers: Sequence[Solver] = (_KERNELS,)) -> None:
        super().__init__(solvers)

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return operand_specs(problem)

    def rotated(self, problem: Problem) -> Sequence[str]:
        return matrices_of(problem)

    def arithmetic(self, problem: Problem) -> str | None:
        return "bf16" if problem.dtype == "bf16" else "fp16"  # which our kernels decode to

    def factor(self, problem: Problem, operands: Operands, side: str, at: Ranges) -> torch.Tensor:
        return decode(problem, operands, side, at, torch.float64)

    def result(self, problem: Problem, operands: Operands, at: Ranges, depth: int) -> torch.Tensor:
        return combine(
            [self.sums(problem, operands, name, at, depth) for name in weights_of(problem)],
            [operands[name] for name in alphas_of(problem)],
            operands["bias"][at[2]] if problem.has_bias else None,
        )

    def example(self, problem: Problem, operands: Operands) -> Request:
        tensors, alphas = dict(operands), [None for _ in alphas_of(problem)]
        for name in ("a", *weights_of(problem)) if alphas and problem.scale_layout == "plain" else ():
            if (scale := f"scale_{name}") in operands:
                tensors[scale] = operands[scale].view(*operands[name].shape[:-1], -1)
        return self.functions[0], (problem.scale_layout, *alphas) if alphas else (), list(tensors.values())

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        for name in ("a", *weights_of(problem)):
            for at in blocks(problem.batch, problem.m if name == "a" else problem.n, problem.k):
                values = (data.draw_a if name == "a" else data.draw_b)(block := Block(*at, generator))
                if (scales := operands.get(f"scale_{name}")) is not None:
                    self.write(data, operands[name], scales, block, values)
                else:
                    operands[name][at] = values if alphas_of(problem) else values * data.unit
        fill_bias(data, operands, generator)
        self.fill_factors(problem, data, operands, generator)

    def write(
        self, data: Data, codes: torch.Tensor, scales: torch.Tensor, block: Block, values: torch.Tensor
    ) -> None:
        """Stores a block of values, less the scales that they are multiplied by."""
        codes[block.batches, block.rows, block.ks.start // 2 : block.ks.stop // 2] = e2m1.pack(values)

    def fill_factors(
        self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator
    ) -> None:
        if "scale_a" in operands:
            fill_scales(operands["scale_a"], 2.0, data, generator)
        for name in weights_of(problem):
            fill_scales(operands[f"scale_{name}"], 0.25 if "scale_a" in operands else 0.5, data, generator)
            operands[f"alpha_{name}"].fill_(data.unit)


class KQuantLinear(QuantisedProduct):
    def gate_data(self, problem: Problem) -> list[Data]:
        """Real scales are not exact: the weights, and fp32 activations, are rounded to 16 bits."""
        half = "bf16" if problem.dtype == "bf16" else "fp16"
        *exact, random = gate_data(replace(problem, dtype=half))
        return [*exact, replace(random, atol=random.atol + 4 * torch.finfo(TORCH_DTYPES[half]).eps)]

    def write(
        self, data: Data, codes: torch.Tensor, scales: torch.Tensor, block: Block, values: torch.Tensor
    ) -> None:
        steps = slice(block.ks.start // q4k.STEP, block.ks.stop // q4k.STEP)
        codes[steps, block.rows], scales[steps, block.rows] = self.packed(data, values[0], block.generator)

    @abstractmethod
    def packed(
        self, data: Data, values: torch.Tensor, generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Values (rows, K) as codes, with scales that vary."""

    def fill_factors(
        self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator
    ) -> None:
        """They are written with the codes."""


class Q4KLinear(KQuantLinear):
    name = "q4k_linear"
    functions = (Q4K_LINEAR,)

    def packed(
        self, data: Data, values: torch.Tensor, generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values = values.unflatten(1, (-1, q4k.GROUP))
        sizes, shifts = (values.new_empty((*values.shape[:2], 1)) for _ in range(2))
        fill_scales(sizes, 0.5 if data.whole else 0.25, data, generator)
        shifts.random_(-4, 5, generator=generator)
        if not data.whole:
            values, shifts = (values * 2.5).round_(), shifts / 8
        drawn = (values + q4k.MIDDLE_CODE - shifts).round_().clamp_(0, 15).byte()
        return q4k.pack(q4k.Groups(drawn, sizes, sizes * shifts))


class Q6KLinear(KQuantLinear):
    name = "q6k_linear"
    functions = (Q6K_LINEAR,)

    def factors_of_b(self, operands: Operands) -> torch.Tensor:
        return operands["scale_b"].view(torch.float16)[..., 1::2]  # d

    def packed(
        self, data: Data, values: torch.Tensor, generator: torch.Generator
    ) -> tuple[torch.Tensor, torch.Tensor]:
        values = values.unflatten(1, (-1, q4k.BLOCK // q6k.GROUP, q6k.GROUP))
        sizes, signs = (values.new_empty((*values.shape[:3], 1)) for _ in range(2))
        fill_scales(sizes, 0.5 if data.whole else 2**-4, data, generator)
        signs.random_(2, generator=generator).mul_(2).sub_(1)
        # A size is d times an int8, and d takes another share of it in each block.
        d = 2 ** values.new_empty((*values.shape[:2], 1, 1)).random_(-6, 0, generator=generator)
        if not data.whole:
            values, d = values * 10, (1 + d) * 2**-10
        drawn = (values * signs + q6k.MIDDLE_CODE).round_().clamp_(0, 63)
        fields = drawn, (signs * sizes / d).trunc_(), d.half().expand_as(sizes)
        return q6k.pack(q6k.Groups(*(each.flatten(1, 2) for each in fields)))


class Nvfp4Linear(QuantisedProduct):
    name = "nvfp4_linear"
    functions = (NVFP4_LINEAR,)


class Nvfp4Matmul(QuantisedProduct):
    name = "nvfp4_matmul"
    functions = (NVFP4_MATMUL,)

    def __init__(self, solvers: Sequence[Solver] = (_KERNELS, CublasLtNvfp4Solver())) -> None:
        super().__init__(solvers)


class Nvfp4DualGemm(QuantisedProduct):
    name = "nvfp4_dual_gemm"
    functions = (NVFP4_DUAL_GEMM,)
    reference_elements = BLOCK_ELEMENTS // 2  # it holds two products at once

    def flop(self, problem: Problem) -> int:
        return 2 * super().flop(problem)

    def gate_data(self, problem: Problem) -> list[Data]:
        """The product of two large sums is not exact in fp32, so there are no gates for those."""
        exact, *_, random = gate_data(problem)
        return [exact, replace(random, atol=4 * random.atol)]

    def fill_factors(
        self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator
    ) -> None:
        super().fill_factors(problem, data, operands, generator)
        # On multiples of 32, SiLU is ReLU to fp16's last bit. The second alpha keeps the result in range.
        operands["alpha_b"].fill_(64 if data.whole else data.unit)
        operands["alpha_b2"].fill_(2**-11 if data.whole else data.unit / 2)
