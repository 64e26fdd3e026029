"""Asks a worker whether torch is right on each problem, and writes a script for each fault."""

import re
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.limits import MAX_AUDITED
from lt_tuner.problems.ranges import parse_grid
from lt_tuner.store.output_file import write_text
from lt_tuner.store.record import Rival, Target
from lt_tuner.tuning.messages import Audit, Failed
from lt_tuner.tuning.supervisor import Fault, Supervisor
from lt_tuner.workloads import Workload


@dataclass(frozen=True)
class Audited:
    problem: Problem
    verdict: str  # "right", "wrong", "unavailable" in torch, or "failed" where it could not be tested
    detail: str = ""
    reproducer: Path | None = None


def problems_to_audit(workload: Workload, options: ProblemOptions) -> list[Problem]:
    grids = [parse_grid(str(shape)) for shape in workload.shapes]
    others = [entry.problem for entry in replace(workload, shapes=()).entries(options)]
    count = sum(prod(map(_length, grid)) for grid in grids) + sum(len(each.rows) for each in others)
    if count > MAX_AUDITED:
        raise InputError(
            f"that makes {count:,} problems, and the limit is {MAX_AUDITED:,}: take larger steps"
        )
    problems = [make_problem(sizes, options) for grid in grids for sizes in product(*grid)]
    return list(dict.fromkeys([*problems, *(each.at(m) for each in others for m in each.rows)]))


def audit(supervisor: Supervisor, problem: Problem) -> Audited:
    answer = supervisor.ask(Audit(problem))
    if isinstance(answer, Failed):
        return Audited(problem, "failed", str(answer.error))
    if isinstance(answer, Fault):
        return Audited(problem, "wrong", f"torch {answer.rejection}")
    assert isinstance(answer, Rival)
    return Audited(problem, answer.verdict, answer.detail)


def with_reproducer(fault: Audited, target: Target, directory: Path) -> Audited:
    import torch

    from lt_tuner.ops import OPERATIONS
    from lt_tuner.ops.scripts import script

    problem = fault.problem
    path = directory / f"{re.sub(r'[^a-z0-9]+', '_', problem.key)}.py"
    title = f"torch {torch.__version__} was wrong on {problem} ({target})."
    write_text(path, script(title, OPERATIONS[problem.op].script_lines(problem)))
    return replace(fault, reproducer=path)


def _length(sizes: range) -> int:
    return (sizes[-1] - sizes.start) // sizes.step + 1  # `len` overflows
