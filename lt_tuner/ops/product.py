"""What all matrix products share: specs, gates and the float64 reference."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import isqrt

import torch
import torch.nn.functional as F

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats import e2m1
from lt_tuner.formats.blocks import BLOCK_ELEMENTS, Ranges, blocks, slices
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.ops.product_data import Block, Data, gate_data
from lt_tuner.problems.problem import FP4, GELUS, Problem, bias_dtype
from lt_tuner.solvers.base import Operands


def activate(values: torch.Tensor, activation: str | None) -> torch.Tensor:
    """Applies the activation, in place unless `values` needs gradients."""
    if activation is None:
        return values
    if activation == "relu":
        return F.relu(values, inplace=not values.requires_grad)
    if activation not in GELUS:
        raise UnsupportedError(f"there is no activation {activation!r}")
    gelu = F.gelu if values.requires_grad else torch.ops.aten.gelu_
    return gelu(values, approximate="none" if activation == "gelu" else "tanh")


def combined(
    products: Sequence[torch.Tensor], glu: str | None, residual: torch.Tensor | None
) -> torch.Tensor:
    """Returns one product, or `glu(gate projection) * up projection` of two, plus any residual."""
    first = products[0]
    if glu is None:
        return first if residual is None else first + residual
    opened = (
        F.silu(first) if glu == "silu" else F.gelu(first, approximate="none" if glu == "gelu" else "tanh")
    )
    return opened * products[1] if residual is None else torch.addcmul(residual, opened, products[1])


def fill_bias(data: Data, operands: Operands, generator: torch.Generator) -> None:
    if (bias := operands.get("bias")) is not None:
        bias.copy_(data.draw_bias(Block(slice(0, 1), slice(0, 1), slice(0, len(bias)), generator))[0, 0])


def matrices(problem: Problem, operands: Operands) -> list[torch.Tensor]:
    """Returns a and b, with a batch dimension only if there are several of each."""
    return [operands[name][0] if problem.batch == 1 else operands[name] for name in "ab"]


class ProductOperation(Operation):
    """Operands are `a` (batch, M, K), `b` (batch, K, N), any `scale_a` and `scale_b`, and any `bias` (N,)."""

    reference_elements = BLOCK_ELEMENTS  # in each float64 block

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        k = problem.k // 2 if problem.dtype == FP4 else problem.k
        bias = {"bias": Spec.dense((problem.n,), TORCH_DTYPES[bias_dtype(problem)])}
        return {
            "a": Spec.matrices(problem.batch, problem.m, k, problem.layout[0], TORCH_DTYPES[problem.dtype]),
            "b": Spec.matrices(problem.batch, k, problem.n, problem.layout[1], TORCH_DTYPES[problem.dtype_b]),
            **self.scale_specs(problem),
            **(bias if problem.has_bias else {}),
        }

    def scale_specs(self, problem: Problem) -> dict[str, Spec]:
        return {}

    def output_spec(self, problem: Problem) -> Spec:
        return Spec.dense((problem.batch, problem.m, problem.n), TORCH_DTYPES[problem.out_dtype])

    def rotated(self, problem: Problem) -> Sequence[str]:
        return ["b"]

    def flop(self, problem: Problem) -> int:
        return 2 * problem.batch * problem.m * problem.n * problem.k

    def arithmetic(self, problem: Problem) -> str | None:
        return problem.dtype

    def gates(self, problem: Problem) -> list[Gate]:
        return [
            Gate(data.name, partial(self.fill, problem, data), data.rtol, data.atol)
            for data in self.gate_data(problem)
        ]

    def gate_data(self, problem: Problem) -> list[Data]:
        return gate_data(problem)

    def fill(self, problem: Problem, data: Data, operands: Operands, generator: torch.Generator) -> None:
        """Draws a, times the data's unit, then b and the bias."""
        for side, draw, factor in (("a", data.draw_a, data.unit), ("b", data.draw_b, 1.0)):
            matrix = _along_k(operands, side)
            for batches, rows, ks in blocks(len(matrix), matrix.shape[1], problem.k):
                values = draw(Block(batches, rows, ks, generator))
                if problem.dtype == FP4:
                    matrix[batches, rows, _packed(ks)] = e2m1.pack(values)
                else:
                    matrix[batches, rows, ks] = values if factor == 1 else values.mul_(factor)
        fill_bias(data, operands, generator)

    def factors_of_b(self, operands: Operands) -> torch.Tensor:
        """Views the floating-point values to which all of b is proportional."""
        return operands["b"]

    def factor(self, problem: Problem, operands: Operands, side: str, at: Ranges) -> torch.Tensor:
        """Returns a (batch, rows, K) block of a or of b.T, in float64."""
        batches, rows, ks = at
        matrix = _along_k(operands, side)
        if problem.dtype == FP4:
            return e2m1.unpack(matrix[batches, rows, _packed(ks)]).double()
        return matrix[at].double()

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        room = self.reference_elements
        down, across = min(problem.m, isqrt(room)), min(problem.n, isqrt(room))
        depth = min(problem.k, room // max(down, across) // 2 * 2)  # even, for packed operands
        count = room // max(down * across, max(down, across) * depth)
        for at in product(slices(problem.batch, count), slices(problem.m, down), slices(problem.n, across)):
            total = self.result(problem, operands, at, depth)
            # By way of int64, a sum beyond int32 wraps as the hardware's does.
            out[at] = total if out.is_floating_point() else total.long()
            del total  # before the next is made

    def result(self, problem: Problem, operands: Operands, at: Ranges, depth: int) -> torch.Tensor:
        """Returns a (batch, M, N) block of the output, in float64."""
        total = self.sums(problem, operands, "b", at, depth)
        if (bias := operands.get("bias")) is not None:
            total += bias[at[2]]
        return activate(total, problem.activation)

    def sums(self, problem: Problem, operands: Operands, side: str, at: Ranges, depth: int) -> torch.Tensor:
        """Returns that block of a's product with the operand `side`, from `depth` of K at a time."""
        batches, rows, columns = at
        total = operands["a"].new_zeros([part.stop - part.start for part in at], dtype=torch.float64)
        for ks in slices(problem.k, depth):
            a = self.factor(problem, operands, "a", (batches, rows, ks))
            total.baddbmm_(a, self.factor(problem, operands, side, (batches, columns, ks)).mT)
        return total


def _along_k(operands: Operands, side: str) -> torch.Tensor:
    return operands["a"] if side == "a" else operands["b"].mT


def _packed(ks: slice) -> slice:
    return slice(ks.start // 2, ks.stop // 2)
