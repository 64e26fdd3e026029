"""The quantised products' test data, reference and solvers. What differs by format comes from the format."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.formats.base import STEP, Packed, WeightFormat
from lt_tuner.formats.blocks import BLOCK_ELEMENTS, Ranges, blocks
from lt_tuner.formats.operands import alphas_of, matrices_of, operand_specs, weights_of
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.formats.table import FORMATS
from lt_tuner.kernels.decoding_solver import DecodingSolver
from lt_tuner.kernels.fp8_cublaslt.fp8_operands import ROW_MULTIPLE
from lt_tuner.kernels.fp8_cublaslt.solver import QuantisingSolver
from lt_tuner.ops.call import Function, Request
from lt_tuner.ops.product import ProductOperation, fill_bias
from lt_tuner.ops.product_data import Block, Data, Draw, gate_data
from lt_tuner.ops.quantized.call import LINEARS, NVFP4_DUAL_GEMM, NVFP4_MATMUL
from lt_tuner.ops.quantized.cublaslt import CublasLtNvfp4Solver
from lt_tuner.ops.quantized.in_torch import combine, decode
from lt_tuner.problems import Problem
from lt_tuner.problems.scale_modes import BLOCKWISE
from lt_tuner.solvers.base import Operands, Solver

_AMAX, _GAIN = 7, 64  # their product is e4m3's largest value
_ROUNDING_ATOL = 0.5  # a sixteenth of a sum of a few large terms, where outputs are about 1


class QuantizedProduct(ProductOperation):
    """A product whose weights are in one format. x is multiplied as it is."""

    reference_elements = BLOCK_ELEMENTS // 2  # it holds codes, scales and their product at once

    def __init__(self, format: WeightFormat, function: Function, solvers: Sequence[Solver] = ()) -> None:
        self.format, self.name, self.functions = format, function.name, (function,)
        super().__init__(solvers or [DecodingSolver(format.solver)])

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return operand_specs(problem)

    def rotated(self, problem: Problem) -> Sequence[str]:
        return matrices_of(problem)

    def arithmetic(self, problem: Problem) -> str | None:
        return _decoded_dtype(problem)

    def factor(self, problem: Problem, operands: Operands, side: str, at: Ranges) -> torch.Tensor:
        return decode(problem, operands, side, at, torch.float64)

    def factors_of_b(self, operands: Operands) -> torch.Tensor:
        return operands["alpha_b"] if self.format.has_alpha else self.format.factors(operands["scale_b"])

    def result(self, problem: Problem, operands: Operands, at: Ranges, depth: int) -> torch.Tensor:
        return combine(
            [self.sums(problem, operands, name, at, depth) for name in weights_of(problem)],
            [operands[name] for name in alphas_of(problem)],
            operands["bias"][at[2]] if problem.has_bias else None,
        )

    def example(self, problem: Problem, operands: Operands) -> Request:
        tensors, alphas = dict(operands), [None for _ in alphas_of(problem)]
        for name in _quantized_operands(problem, operands):
            scale = f"scale_{name}"
            own = self.format.as_given(operands[name], operands[scale], problem.scale_layout, slice(None))
            tensors[name], tensors[scale] = own.codes, own.scales
        return self.functions[0], (problem.scale_layout, *alphas) if alphas else (), list(tensors.values())

    def gate_data(self, problem: Problem) -> list[Data]:
        if not self.format.is_rounded:
            return gate_data(problem)
        # Real scales are not exact: the weights, and fp32 activations, are rounded to 16 bits.
        *exact, random = gate_data(replace(problem, dtype=(half := _decoded_dtype(problem))))
        return [*exact, replace(random, atol=random.atol + 4 * torch.finfo(TORCH_DTYPES[half]).eps)]

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        quantized = _quantized_operands(problem, operands)
        for name in ("a", *weights_of(problem)):
            for at in blocks(problem.batch, problem.m if name == "a" else problem.n, problem.k):
                values = (data.draw_a if name == "a" else data.draw_b)(Block(*at, generator))
                if name in quantized:
                    packed = Packed(operands[name], operands[f"scale_{name}"])
                    self.format.write_test_data(packed, at, values, data.whole, generator)
                else:
                    operands[name][at] = values if self._scales_weights(operands) else values * data.unit
        for name in quantized:
            self.format.draw_test_scales(operands[f"scale_{name}"], data.whole, generator)
        for name in alphas_of(problem):
            operands[name].fill_(2 if "a" in quantized else 1)  # makes up for a's own scales
        if self._scales_weights(operands):
            self.factors_of_b(operands).mul_(data.unit)
        fill_bias(data, operands, generator)

    def _scales_weights(self, operands: Operands) -> bool:
        """Whether the weights' factors can hold the data's unit. Otherwise x does, for any siblings too."""
        return self.factors_of_b(operands).dtype == torch.float32 and not self.format.spec.mixes


class RoundingLinear(QuantizedProduct):
    """A product with FP8 weights, whose plans may also round x to FP8."""

    spare_rows = ROW_MULTIPLE - 1

    def __init__(self, format: WeightFormat, function: Function, solvers: Sequence[Solver] = ()) -> None:
        rounding = QuantisingSolver()
        super().__init__(format, function, solvers or [rounding, DecodingSolver(format.solver, rounding)])

    def arithmetic(self, problem: Problem) -> str | None:
        return problem.dtype_b

    def gate_data(self, problem: Problem) -> list[Data]:
        """All gates but the last use an x that rounding does not change, so that they stay as strict."""
        *whole, random = gate_data(replace(problem, dtype=problem.dtype_b))
        span = STEP if problem.scale_mode in BLOCKWISE else problem.k
        return [
            *(
                replace(data, draw_a=partial(_representable, data.draw_a, span))
                for data in (*whole, replace(random, name="representable"))
            ),
            replace(random, atol=_ROUNDING_ATOL),
        ]


class DualGemm(QuantizedProduct):
    """SwiGLU of two products of one NVFP4 matrix."""

    def flop(self, problem: Problem) -> int:
        return 2 * super().flop(problem)

    def gate_data(self, problem: Problem) -> list[Data]:
        """The product of two large sums is not exact in fp32, so there are no gates for those."""
        exact, *_, random = gate_data(problem)
        return [exact, replace(random, atol=4 * random.atol)]

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        super().fill(problem, data, operands, generator)
        # On multiples of 32, SiLU is ReLU to fp16's last bit. The second alpha keeps the result in range.
        operands["alpha_b"].mul_(64 if data.whole else 1)
        operands["alpha_b2"].mul_(2**-11 if data.whole else data.unit / 2)


def quantized_operations() -> list[QuantizedProduct]:
    linears = (
        (RoundingLinear if op != each.spec.ops[-1] else QuantizedProduct)(each, LINEARS[op])
        for each in FORMATS.values()
        for op in each.spec.ops
    )
    nvfp4 = FORMATS["nvfp4"]
    matmul = QuantizedProduct(nvfp4, NVFP4_MATMUL, [DecodingSolver(nvfp4.solver), CublasLtNvfp4Solver()])
    return [*linears, matmul, DualGemm(nvfp4, NVFP4_DUAL_GEMM)]


def _decoded_dtype(problem: Problem) -> str:
    return "bf16" if problem.dtype == "bf16" else "fp16"


def _quantized_operands(problem: Problem, operands: Operands) -> list[str]:
    return [name for name in ("a", *weights_of(problem)) if f"scale_{name}" in operands]


def _representable(draw: Draw, span: int, block: Block) -> torch.Tensor:
    """Draws rows in which each `span` is e4m3 values up to 448, times a power of two that varies."""
    values = draw(block).clamp_(-_AMAX, _AMAX).mul_(_GAIN).to(torch.float8_e4m3fn).float().div_(_GAIN)
    rows, ks = block.indices(block.rows)[:, None], block.indices(block.ks)
    values.masked_fill_(ks % span == 0, _AMAX)
    doubled = (rows * (rows + 1) // 2 % 7 % 2 == 1) ^ (ks // span % 5 % 2 == 1)
    return values.mul_(doubled + 1.0)
