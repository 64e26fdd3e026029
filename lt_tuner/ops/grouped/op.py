"""The grouped GEMM's operands, test data, reference and solvers."""

from functools import partial
from itertools import pairwise

import torch

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.kernels.grouped.solver import GroupedSolver
from lt_tuner.ops.base import Gate
from lt_tuner.ops.call import Request
from lt_tuner.ops.grouped.call import GROUPED_MATMUL, from_aten
from lt_tuner.ops.groups import group_ends, grouped_product, stays_on_device
from lt_tuner.ops.product import ProductOperation
from lt_tuner.ops.product_data import Data
from lt_tuner.ops.routings import ROUTINGS, Routing, empty, even
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands


class GroupedMatmul(ProductOperation):
    name = "grouped_matmul"
    functions = (GROUPED_MATMUL,)
    aten = {"_grouped_mm": from_aten}  # noqa: RUF012
    usual_solvers = (GroupedSolver(),)

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        dtype = TORCH_DTYPES[problem.dtype]
        return {
            "a": Spec.dense((1, problem.m, problem.k), dtype),
            "b": Spec.matrices(problem.experts, problem.k, problem.n, problem.layout[1], dtype),
            "offsets": Spec.dense((problem.experts,), torch.int32),
        }

    def gates(self, problem: Problem) -> list[Gate]:
        first, *others = self.gate_data(problem)
        routed = [(name, first, routing) for name, routing in ROUTINGS.items()]
        return [
            Gate(name, partial(self._fill_routed, problem, data, routing), data.rtol, data.atol)
            for name, data, routing in (*routed, *((each.name, each, even) for each in others))
        ]

    def _fill_routed(
        self, problem: Problem, data: Data, routing: Routing, operands: Operands, generator: torch.Generator
    ) -> None:
        self.fill(problem, data, operands, generator)
        ids = routing(problem.m, 1, problem.experts, generator).flatten()
        counts = (ids[:, None] == torch.arange(problem.experts, device=ids.device)).sum(0)
        operands["offsets"].copy_(counts.cumsum(0))
        if routing is empty:
            operands["a"][0, int(counts.sum()) :] = torch.nan
            operands["b"].masked_fill_(counts[:, None, None] == 0, torch.nan)

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        out.zero_()
        ends = group_ends(operands["offsets"], problem.m).tolist()
        for group, (start, end) in enumerate(pairwise([0, *ends])):
            if start < end:
                own = {"a": operands["a"][:, start:end], "b": operands["b"][group : group + 1]}
                super().reference(problem.at(end - start), own, out[:, start:end])

    def example(self, problem: Problem, operands: Operands) -> Request:
        return GROUPED_MATMUL, (), (operands["a"][0], operands["b"], operands["offsets"])

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        a, b = operands["a"][0], operands["b"]
        if a.is_cuda and not stays_on_device(a, b):
            raise UnsupportedError("torch reads the offsets on the host for this type or size")
        return out[0].copy_(grouped_product(torch.matmul, a, b, group_ends(operands["offsets"], problem.m)))
