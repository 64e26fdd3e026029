"""Runs plans through an operation's gates."""

import torch

from lt_tuner.formats.blocks import BLOCK_ELEMENTS
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands, Plan
from lt_tuner.store.record import Reason, Rejection

GUARD_BYTES = 2**16
_POISON = 0xFF  # NaN in every floating-point type
_INTEGER_POISON = 0x7F  # since -1 is a likely sum
_REPEATS = 4


class Guarded:
    """Memory between two guard bands. `raw` is all three, and `inside` the part that may be written."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.raw = torch.zeros(nbytes + 2 * GUARD_BYTES, dtype=torch.uint8, device=device)
        self.inside = self.raw[GUARD_BYTES:-GUARD_BYTES]

    def tensor(self, spec: Spec) -> torch.Tensor:
        return self.inside[: spec.nbytes].view(spec.dtype).view(spec.shape)

    def bands(self, nbytes: int) -> torch.Tensor:
        """Returns the bands on both sides of the first `nbytes` inside."""
        return self.raw.as_strided((2, GUARD_BYTES), (GUARD_BYTES + nbytes, 1))


class Verifier:
    """Checks plans against gates. It holds one gate's data at a time, so loop over plans inside gates."""

    def __init__(self, problem: Problem, operation: Operation, device: torch.device) -> None:
        self.problem, self.operation, self.device = problem, operation, device
        self.generator, self.gates = torch.Generator(device).manual_seed(0), operation.gates(problem)
        self.operands, output = operation.zeros(problem, device), operation.output_spec(problem)
        row_bytes = output.shape[-1] * output.dtype.itemsize
        self._output_memory = Guarded(output.nbytes + operation.spare_rows * row_bytes, device)
        self.out = self._output_memory.tensor(output)
        self._poison = _POISON if self.out.is_floating_point() else _INTEGER_POISON
        self._rows: int | None = None
        self._out = self.out
        self._intact = {
            value: torch.full((2, GUARD_BYTES), value, dtype=torch.uint8, device=device)
            for value in {self._poison, _POISON}
        }
        self._workspace: Guarded | None = None
        self._expected: torch.Tensor | None = None
        self._loaded: Gate | None = None

    def workspace(self, nbytes: int) -> Guarded:
        if self._workspace is None or nbytes > self._workspace.inside.numel():
            self._workspace = None  # before the next is made
            self._workspace = Guarded(nbytes, self.device)
        return self._workspace

    def look_at(self, rows: int | None) -> None:
        """Expects later plans to write only so many of the output's first rows, or with None all."""
        if rows != self._rows:
            self._rows, self._out = rows, self.out[:, :rows]

    def load(self, gate: Gate) -> torch.Tensor:
        """Draws the gate's data unless it is at hand, and returns the result to expect."""
        if self._expected is None or self._loaded is not gate:
            self.draw(gate)
            out = self.out
            expected = torch.empty_like(out, dtype=out.dtype if gate.exact else torch.float32)
            self.operation.reference(self.problem, self.operands, expected)
            self._expected, self._loaded = expected, gate
        return self._expected

    def draw(self, gate: Gate) -> None:
        """Fills the operands with the gate's data, and computes no reference."""
        self.make_room()
        gate.fill(self.operands, self.generator)

    def make_room(self) -> None:
        """Frees the reference and the workspace, for work that has temporaries of its own."""
        self._expected = self._workspace = None

    def check(self, plan: Plan, gate: Gate) -> Rejection | None:
        expected = self.load(gate)
        if self._rows:
            expected = self.operation.first_rows(self.problem, expected, self._rows)
        wrote_rightly = self.operation.watch_writes(self.problem, self.operands)
        out = self.run(plan, self.operands)
        if not self._stayed_in_bounds(plan):
            self._expected = None  # it may have written anywhere
            return Rejection(Reason.OUT_OF_BOUNDS)
        if not wrote_rightly():
            self._expected = None
            return Rejection(
                Reason.WRONG, f"its operands are not updated as they should be on {gate.name} data"
            )
        if gate.exact and torch.equal(out, expected):
            return None
        self._workspace = None  # makes room
        if not (misses := _count_misses(out, expected, gate)):
            return None
        reason = Reason.WRONG if gate is self.gates[0] else Reason.LESS_PRECISE
        return Rejection(reason, f"{misses:,} of {out.numel():,} outputs are off on {gate.name} data")

    def check_repeats(self, plan: Plan, operands: Operands) -> Rejection | None:
        self._expected = None  # makes room
        first = self.run(plan, operands).clone()
        if all(self.gives(plan, operands, first) for _ in range(_REPEATS)):
            return None
        return Rejection(Reason.NOT_REPEATABLE, "the same operands gave different bits")

    def gives(self, plan: Plan, operands: Operands, expected: torch.Tensor) -> bool:
        """Whether the plan's output has exactly these bits."""
        return torch.equal(self.run(plan, operands).view(torch.uint8), expected.view(torch.uint8))

    def among_other_rows(self, operands: Operands, plan: Plan, plans_m: int) -> torch.Tensor:
        """Returns the output of a plan for at least as many rows, with each row moved to another place."""
        operation, problem, device = self.operation, self.problem, self.device
        m = problem.m
        order = (torch.arange(plans_m, device=device) + (m // 2 | 1)) % m
        one, two, specs = (operation.operand_specs(problem.at(rows)) for rows in (1, 2, plans_m))
        moved = dict(operands)
        for name, spec in specs.items():
            if one[name].shape != two[name].shape:
                rows = operands[name].reshape(-1).contiguous().view(torch.uint8).view(m, -1)[order]
                moved[name] = spec.conform(rows.view(spec.dtype).view(spec.shape))
        output = operation.output_spec(problem.at(plans_m))
        out = Guarded(output.nbytes + plan.spare_bytes, device).tensor(output)
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
        plan.run(out, moved, workspace.data_ptr())
        return out[:, -m:][:, order[-m:].argsort()]

    def run(self, plan: Plan, operands: Operands) -> torch.Tensor:
        """Runs into a poisoned output, with a dirty workspace."""
        workspace = self.workspace(plan.workspace_bytes)
        self._output_memory.raw.fill_(self._poison)
        if plan.workspace_bytes:
            workspace.raw[: plan.workspace_bytes + 2 * GUARD_BYTES].fill_(_POISON)
        plan.run(self.out, operands, workspace.inside.data_ptr())
        return self._out

    def _stayed_in_bounds(self, plan: Plan) -> bool:
        bands = self._output_memory.bands(self._out.nbytes + plan.spare_bytes)
        if not torch.equal(bands, self._intact[self._poison]):
            return False
        size = plan.workspace_bytes
        return not size or torch.equal(self.workspace(size).bands(size), self._intact[_POISON])


def exact_gate(operation: Operation, problem: Problem, plan: Plan, device: torch.device) -> Rejection | None:
    """Checks one plan against the exact gate, in memory of its own."""
    verifier = Verifier(problem, operation, device)
    return verifier.check(plan, verifier.gates[0])


def _count_misses(out: torch.Tensor, expected: torch.Tensor, gate: Gate) -> int:
    """Counts the outputs that are outside the gate's tolerance, as NaN always is."""
    near = torch.zeros((), dtype=torch.int64, device=out.device)
    blocks = (each.view(-1).split(BLOCK_ELEMENTS) for each in (out, expected))
    for got, wanted in zip(*blocks, strict=True):
        if gate.exact:
            near += (got == wanted).sum()
        else:
            near += torch.isclose(got.to(wanted.dtype), wanted, gate.rtol, gate.atol).sum()
    return out.numel() - int(near)
