"""The test data, reference and solvers of a layer of experts."""

from collections.abc import Sequence
from functools import partial
from math import sqrt

import torch

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.base import Packed
from lt_tuner.formats.blocks import slices
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.formats.table import format_of
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.ops.call import Request
from lt_tuner.ops.experts.call import EXPERTS
from lt_tuner.ops.experts.in_torch import layer
from lt_tuner.ops.experts.operands import MATRICES, operand_specs
from lt_tuner.ops.experts.solver import ExpertsSolver
from lt_tuner.ops.groups import stays_on_device
from lt_tuner.ops.product import combined
from lt_tuner.ops.routings import ROUTINGS, Routing, empty, even
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import expert_size, slots
from lt_tuner.solvers.base import Operands

_AT_ONCE = 2**23  # weights that are drawn or widened
_TERMS = 24  # in a sum of the exact data, which stays small so that one lost term shows
# On multiples of 128 every activation is ReLU to the last bit. The others keep the results within fp16.
_GATE_UNIT, _UP_UNIT, _DOWN_UNIT = 128.0, 2.0**-9, 0.25
_ERROR = 6  # in epsilons: where an expert's result is rounded the other way, it may be far above the sum


class Experts(Operation):
    name = "experts"
    functions = (EXPERTS,)
    torch_may_win = False  # it takes twenty launches
    usual_solvers = (ExpertsSolver(),)

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return operand_specs(problem)

    def output_spec(self, problem: Problem) -> Spec:
        return operand_specs(problem)["a"]

    def rotated(self, problem: Problem) -> Sequence[str]:
        return MATRICES

    def flop(self, problem: Problem) -> int:
        return 2 * slots(problem) * expert_size(problem)

    def arithmetic(self, problem: Problem) -> str | None:
        return problem.dtype

    def gates(self, problem: Problem) -> list[Gate]:
        eps = torch.finfo(TORCH_DTYPES[problem.dtype]).eps
        return [
            *(Gate(name, partial(_fill_exact, problem, each)) for name, each in ROUTINGS.items()),
            Gate("random", partial(_fill_random, problem), rtol=eps, atol=_ERROR * eps),
        ]

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        """Computes in float64, but rounds where every plan does: the GLU's result, and each expert's."""
        x, ids, inner = operands["a"][0], operands["ids"], problem.n // 2
        totals = torch.zeros_like(x, dtype=torch.float64)

        def product(rows: torch.Tensor, name: str, expert: int) -> torch.Tensor:
            matrix, grids, wide = operands[name][expert], operands.get(f"scale_{name}"), rows.double()
            parts = slices(len(matrix), max(1, _AT_ONCE // matrix.shape[1]))
            blocks = (matrix[part] for part in parts)
            if grids is not None:
                packed, ks = Packed(matrix, grids[expert]), slice(0, matrix.shape[1])
                blocks = (format_of(problem).decode(packed, part, ks, torch.float32) for part in parts)
            return torch.cat([wide @ block.double().T for block in blocks], 1)

        for expert in set(ids.unique().tolist()).intersection(range(problem.experts)):
            for found in (ids == expert).nonzero().split(max(1, _AT_ONCE // max(problem.n, problem.k))):
                tokens, places = found.T
                hidden = combined(product(x[tokens], "gate_up", expert).split(inner, 1), problem.fusion, None)
                results = product(hidden.to(x.dtype), "down", expert).to(x.dtype)
                totals.index_add_(0, tokens, results.double() * operands["weights"][tokens, places, None])
        out.copy_(totals)

    def example(self, problem: Problem, operands: Operands) -> Request:
        x, *others = operands.values()
        return EXPERTS, (problem.fusion,), (x[0], *others)

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        _, _, tensors = self.example(problem, operands)
        if out.is_cuda and (problem.n % 16 or not stays_on_device(tensors[0], tensors[1].mT)):
            raise UnsupportedError("torch reads the routing on the host for this type or size")
        return out[0].copy_(layer(problem.fusion, problem.scale_mode, torch.matmul, *tensors))


def _fill_exact(problem: Problem, routing: Routing, operands: Operands, generator: torch.Generator) -> None:
    """Draws whole numbers, times powers of two that every type of weights holds."""

    def whole(like: torch.Tensor, low: int, high: int) -> torch.Tensor:
        return torch.empty_like(like, dtype=torch.float32).random_(low, high + 1, generator=generator)

    def signs(like: torch.Tensor) -> torch.Tensor:
        return whole(like, 0, 1).mul_(2).sub_(1)

    x, ids, weights = (operands[name] for name in ("a", "ids", "weights"))
    x.copy_(signs(x) * whole(x, 1, 2))
    ids.copy_(routing(problem.m, problem.top_k, problem.experts, generator))
    weights.copy_(signs(weights) * whole(weights, -2, 0).exp2_())
    for name, units in zip(MATRICES, ([_GATE_UNIT, _UP_UNIT], [_DOWN_UNIT]), strict=True):
        experts, n, k = operands[name].shape
        rows, period, height = operands[name].view(-1, k), max(1, k // _TERMS), n // len(units)
        for part in slices(experts * n, max(1, _AT_ONCE // k)):
            indices = torch.arange(part.start, part.stop, device=x.device)[:, None] % n
            # Any `period` neighbouring rows have every place along K between them.
            is_term = torch.arange(k, device=x.device) % period == indices % period
            rows[part] = signs(rows[part]).mul_(is_term).mul_(weights.new_tensor(units)[indices // height])
        if (scales := operands.get(f"scale_{name}")) is not None:
            scales.copy_(whole(scales, 1, 2))
    if routing is empty:
        _poison_the_unused(problem, operands)


def _poison_the_unused(problem: Problem, operands: Operands) -> None:
    ids = operands["ids"]
    is_empty = (ids < 0) | (ids >= problem.experts)
    operands["weights"].masked_fill_(is_empty, torch.nan)
    operands["a"].masked_fill_(is_empty.all(1, keepdim=True), torch.nan)
    for expert in set(range(problem.experts)).difference(ids.unique().tolist()):
        for name in MATRICES:
            operands[name][expert].view(torch.uint8).fill_(0xFF)  # NaN in every type


def _fill_random(problem: Problem, operands: Operands, generator: torch.Generator) -> None:
    """Draws Gaussian operands, scaled so that every product's outputs are about 1."""
    operands["a"].normal_(generator=generator)
    operands["ids"].copy_(even(problem.m, problem.top_k, problem.experts, generator))
    operands["weights"].copy_(operands["weights"].normal_(generator=generator).softmax(1))
    for name in MATRICES:
        size = 1 / sqrt(operands[name].shape[2])
        if (scales := operands.get(f"scale_{name}")) is not None:
            scales.uniform_(size / 2, size, generator=generator)
            size = 1
        for block in operands[name].view(-1).split(_AT_ONCE):
            block.copy_(torch.empty_like(block, dtype=torch.float32).normal_(0, size, generator=generator))
