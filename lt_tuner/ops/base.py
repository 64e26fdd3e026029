"""What search and replay need from an operation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.call import Function, Request, Translate
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import experts_in_use
from lt_tuner.solvers.base import Operands, Solver, TorchSolver
from lt_tuner.store.record import Record

Fill = Callable[[Operands, torch.Generator], None]


@dataclass(frozen=True)
class Gate:
    """Test data, and how far from the float64 result a plan may be on it. No tolerance means equal."""

    name: str
    fill: Fill
    rtol: float = 0.0
    atol: float = 0.0

    @property
    def exact(self) -> bool:
        return self.rtol == self.atol == 0


class Operation(ABC):
    name: str
    functions: Sequence[Function]
    usual_solvers: Sequence[Solver] = ()  # besides torch

    # torch's operators whose translation computes just what they do, and those whose only names the product.
    aten: Mapping[str, Translate] = {}
    aten_containing: Mapping[str, Translate] = {}

    # If not, torch is timed as a rival, and kept only where its bits are asked for or nothing else runs.
    torch_may_win = True

    spare_rows = 0  # the most of the output's that any plan's `spare_bytes` come to

    def __init__(self, solvers: Sequence[Solver] | None = None) -> None:
        solvers = self.usual_solvers if solvers is None else solvers
        self.solvers = {solver.name: solver for solver in (TorchSolver(self.through_torch), *solvers)}

    def solvers_for(self, problem: Problem) -> dict[str, Solver]:
        return {name: solver for name, solver in self.solvers.items() if solver.takes(problem)}

    def solver_of(self, record: Record) -> Solver | None:
        """Returns the solver that made the record, or None if the record is stale."""
        solver = self.solvers.get(record.solver)
        return solver if solver and record.fits_version(solver.version) else None

    @abstractmethod
    def operand_specs(self, problem: Problem) -> dict[str, Spec]: ...

    @abstractmethod
    def output_spec(self, problem: Problem) -> Spec: ...

    @abstractmethod
    def rotated(self, problem: Problem) -> Sequence[str]:
        """Names the operands that real use finds cold in L2, and that timing therefore rotates."""

    @abstractmethod
    def flop(self, problem: Problem) -> int: ...

    @abstractmethod
    def gates(self, problem: Problem) -> list[Gate]:
        """Lists the exact gate, which every candidate takes, first, and the timed random data last."""

    @abstractmethod
    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        """Computes in float64, in little memory, and rounds once into `out`, whatever its type."""

    @abstractmethod
    def example(self, problem: Problem, operands: Operands) -> Request:
        """Returns a user's call on views of `operands`. fp32 follows torch's TF32 switch."""

    def watch_writes(self, problem: Problem, operands: Operands) -> Callable[[], bool]:
        """Spoils what a plan must write besides its output, and returns a check that it wrote just that."""
        return lambda: True

    def first_rows(self, problem: Problem, out: torch.Tensor, m: int) -> torch.Tensor:
        """Cuts the problem's output down to that of the same problem at a smaller M."""
        return out[:, :m]

    def untuned_form(self, problem: Problem) -> Problem:
        """Returns the problem whose default plan serves this one, on copies if the layouts differ."""
        return problem

    def stricter_form(self, problem: Problem) -> Problem | None:
        """Returns a problem on the same operands whose records serve this one too, if there is one."""
        return None

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        """Runs torch's own operation, or raises UnsupportedError if it has none."""
        raise UnsupportedError(f"torch has no {self.name}")

    def zeros(self, problem: Problem, device: torch.device) -> Operands:
        return {name: spec.zeros(device) for name, spec in self.operand_specs(problem).items()}

    def script_lines(self, problem: Problem) -> list[str]:
        """Returns `through_torch` on exact data, as source for `scripts.script`."""
        raise UnsupportedError(f"torch has no {self.name}")

    def arithmetic(self, problem: Problem) -> str | None:
        """Returns the type of the GEMM whose peak rate bounds this problem, if any does."""
        return None

    def bytes_moved(self, problem: Problem) -> int:
        held = sum(spec.nbytes for spec in (*self.operand_specs(problem).values(), self.output_spec(problem)))
        return held - self.rotated_bytes(problem) + self.rotated_bytes_read(problem)

    def rotated_bytes(self, problem: Problem) -> int:
        specs = self.operand_specs(problem)
        return sum(specs[name].nbytes for name in self.rotated(problem))

    def rotated_bytes_read(self, problem: Problem) -> int:
        """Counts the rotated bytes that one call reads on average, given its share of the experts."""
        share = experts_in_use(problem) / problem.experts if problem.experts else 1
        return round(share * self.rotated_bytes(problem))
