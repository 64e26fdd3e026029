"""The memory that one problem is tuned in."""

from collections.abc import Callable
from itertools import cycle

from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import zeros_in_order
from lt_tuner.ops.base import Operation
from lt_tuner.ops.verify import GUARD_BYTES, Guarded, Verifier
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.base import Operands, Plan

_GUARDS = 8  # around the output and the workspace, and the verifier's intact copies of them
_CACHES_ROTATED = 3
_MOST_COPIES = 128


def copies_to_rotate(operation: Operation, problem: Problem, cache_bytes: int) -> int:
    """How many copies of the rotated operands it takes for each to have left the cache by its next turn."""
    nbytes = operation.rotated_bytes_read(problem)
    if operation.bytes_moved(problem) - nbytes >= _CACHES_ROTATED * cache_bytes:
        return 1
    return min(_MOST_COPIES, ceil_div(_CACHES_ROTATED * cache_bytes, nbytes))


def planned_bytes(operation: Operation, problem: Problem, cache_bytes: int) -> int:
    """The bytes of the timed operands and their copies, the gates' operands, the output and its reference."""
    sizes = [spec.nbytes for spec in operation.operand_specs(problem).values()]
    extra_copies = copies_to_rotate(operation, problem, cache_bytes) - 1
    output = operation.output_spec(problem)
    operands = 2 * sum(sizes) + extra_copies * operation.rotated_bytes(problem)
    return operands + output.nbytes + 4 * output.span + _GUARDS * GUARD_BYTES


def check_fits(needed: int, available: int) -> None:
    if needed > available:
        raise UnsupportedError(
            f"too large for the card: it needs {needed / 2**30:,.1f} GiB, "
            f"and {available / 2**30:,.1f} GiB are free"
        )


class Buffers:
    """The operands that plans are timed on. The output and the workspace are the verifier's."""

    def __init__(self, verifier: Verifier, cache_bytes: int) -> None:
        self._verifier, problem, operation = verifier, verifier.problem, verifier.operation
        self.operands, specs = operation.zeros(problem, verifier.device), operation.operand_specs(problem)
        verifier.gates[-1].fill(self.operands, verifier.generator)
        self.copies = copies_to_rotate(operation, problem, cache_bytes)
        # In one allocation, since torch's allocator wastes up to a megabyte on each of many.
        rotated = {name: specs[name] for name in operation.rotated(problem)}
        self._extra_copies = zeros_in_order(rotated, self.copies - 1, verifier.device)
        for each in self._extra_copies:
            for name, tensor in each.items():
                tensor.copy_(self.operands[name])
        self._turns = cycle(range(self.copies))

    def first_rows(self, m: int, operands: Operands) -> Operands:
        """The operands of the same problem at a smaller M. One that is column-major is copied."""
        specs = self._verifier.operation.operand_specs(self._verifier.problem.at(m))
        return {
            name: spec.conform(operands[name][tuple(map(slice, spec.shape))]) for name, spec in specs.items()
        }

    def launcher(self, plan: Plan, operands: Operands) -> Callable[[], object]:
        """A launch that takes the next copy of the rotated operands, whichever plan took the last."""
        workspace = self._verifier.workspace(plan.workspace_bytes)
        sets = [operands, *({**operands, **each} for each in self._extra_copies)]
        run, out, turns, address = plan.run, self._verifier.out, self._turns, workspace.inside.data_ptr()

        def launch(keep_alive: Guarded = workspace) -> object:
            return run(out, sets[next(turns)], address)

        return launch
