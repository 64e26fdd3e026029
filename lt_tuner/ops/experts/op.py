"""The gates, reference and solvers of a layer of experts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.blocks import slices
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.ops.call import Request
from lt_tuner.ops.experts.call import FUNCTIONS
from lt_tuner.ops.experts.gate_data import AT_ONCE, fill_exact, fill_random
from lt_tuner.ops.experts.in_torch import gated, layer, weights_of
from lt_tuner.ops.experts.operands import SWIGLU, format_of_stack, operand_specs
from lt_tuner.ops.experts.solver import ExpertsSolver
from lt_tuner.ops.groups import stays_on_device
from lt_tuner.ops.routings import ROUTINGS
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import EXPERTS, FP8_EXPERTS, Stack, expert_size, slots, stacks_of
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.solvers.base import Operands

# In epsilons: where an expert's result is rounded the other way, it may be far above the sum.
_ERROR, _ROUNDED_WEIGHTS_ERROR = 6, 16
_FP8_ERROR = 0.5  # where outputs are about 1


class Experts(Operation):
    name = EXPERTS
    functions = (FUNCTIONS[name],)
    torch_may_win = False  # it takes twenty launches
    usual_solvers = (ExpertsSolver(),)

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return operand_specs(problem)

    def output_spec(self, problem: Problem) -> Spec:
        return operand_specs(problem)["a"]

    def rotated(self, problem: Problem) -> Sequence[str]:
        names = [prefix + each.name for each in stacks_of(problem) for prefix in ("", "scale_")]
        return [name for name in operand_specs(problem) if name in names]

    def flop(self, problem: Problem) -> int:
        return 2 * slots(problem) * expert_size(problem)

    def arithmetic(self, problem: Problem) -> str | None:
        return problem.dtype

    def gates(self, problem: Problem) -> list[Gate]:
        eps = torch.finfo(TORCH_DTYPES[problem.dtype]).eps
        is_rounded = any(each and each.is_rounded for each in map(format_of_stack, stacks_of(problem)))
        atol = (
            _FP8_ERROR
            if self.name == FP8_EXPERTS
            else eps * (_ROUNDED_WEIGHTS_ERROR if is_rounded else _ERROR)
        )
        return [
            *(Gate(name, partial(fill_exact, problem, each)) for name, each in ROUTINGS.items()),
            Gate("random", partial(fill_random, problem), rtol=eps, atol=atol),
        ]

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        """Computes in float64, but rounds where every plan does: the GLU's result, and each expert's."""
        x, ids, (*first, down) = operands["a"][0], operands["ids"], stacks_of(problem)
        totals, glu = torch.zeros_like(x, dtype=torch.float64), fusion_of(problem).glu

        def product(rows: torch.Tensor, stacks: Sequence[Stack], bias: str, expert: int) -> torch.Tensor:
            wide, parts = (
                rows.double(),
                ((each, part) for each in stacks for part in slices(each.n, max(1, AT_ONCE // each.k))),
            )
            sums = torch.cat(
                [wide @ weights_of(each, operands, expert, part, wide.dtype).T for each, part in parts], 1
            )
            return sums + operands[bias][expert] if problem.has_bias else sums

        for expert in set(ids.unique().tolist()).intersection(range(problem.experts)):
            for found in (ids == expert).nonzero().split(max(1, AT_ONCE // max(problem.n, problem.k))):
                tokens, places = found.T
                gate, up = product(x[tokens], first, "bias_gate_up", expert).split(down.k, 1)
                results = product(gated(gate, up, glu, SWIGLU).to(x.dtype), [down], "bias_down", expert).to(
                    x.dtype
                )
                totals.index_add_(0, tokens, results.double() * operands["weights"][tokens, places, None])
        out.copy_(totals)

    def example(self, problem: Problem, operands: Operands) -> Request:
        (x, *others), formats = operands.values(), filter(None, map(format_of_stack, stacks_of(problem)))
        options = fusion_of(problem).glu, " ".join(each.spec.name for each in formats), *SWIGLU.values()
        return self.functions[0], options, (x[0], *others)

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        x, (first, *_) = operands["a"][0], (stacks := stacks_of(problem))
        is_plain = problem.scale_mode == "none" and not problem.has_bias and problem.n % 16 == 0
        if out.is_cuda and not (is_plain and stays_on_device(x, operands[first.name].mT)):
            raise UnsupportedError("torch reads the routing on the host for this type or size")
        return out[0].copy_(layer(stacks, fusion_of(problem).glu, SWIGLU, torch.matmul, {**operands, "a": x}))


class RoundingExperts(Experts):
    """A layer of FP8 experts, whose plans may also round x and the GLU's result to FP8."""

    name = FP8_EXPERTS
    functions = (FUNCTIONS[name],)

    def arithmetic(self, problem: Problem) -> str | None:
        return problem.dtype_b

    def stricter_form(self, problem: Problem) -> Problem | None:
        return replace(problem, op=EXPERTS)
