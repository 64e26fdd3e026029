"""The bits that a batch-invariant plan must give."""

import torch

from lt_tuner.ops.base import Operation
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands, Plan


def among_other_rows(
    operation: Operation, problem: Problem, operands: Operands, plan: Plan, plans_m: int
) -> torch.Tensor:
    """`problem`'s output, from a plan for at least as many rows, in which each row is at another place."""
    m, device = problem.m, operands[0].device
    order = (torch.arange(plans_m, device=device) + (m // 2 | 1)) % m
    one, two, specs = (operation.operand_specs(problem.at(rows)) for rows in (1, 2, plans_m))
    moved = list(operands)
    for place, spec in enumerate(specs):
        if one[place].shape != two[place].shape:
            rows = operands[place].reshape(-1).view(torch.uint8).view(m, -1)[order]
            moved[place] = rows.view(spec.dtype).as_strided(spec.shape, spec.strides)
    out = operation.output_spec(problem.at(plans_m)).zeros(device)
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
    plan.run(out, moved, workspace.data_ptr())
    return out[:, -m:][:, order[-m:].argsort()]
