"""The scan's operands, test data, reference and solvers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import sqrt

import torch

from lt_tuner.formats.blocks import BLOCK_ELEMENTS, slices
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.ops import scripts
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.ops.call import Request
from lt_tuner.ops.cumsum.call import CUMSUM
from lt_tuner.ops.cumsum.scan import ScanSolver
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands

ERROR = 1e-5  # of a typical sum of Gaussian values, at the full length

_LARGEST_STEP = 100  # bf16 holds every whole number up to twice this
_LARGE_TOTAL = 2**23
_FP16_UNIT = 2.0**-8

Draw = Callable[[torch.Tensor, torch.Generator], torch.Tensor]


class Cumsum(Operation):
    name = "cumsum"
    functions = (CUMSUM,)
    torch_may_win = False  # its bits change from run to run, and not on every try
    usual_solvers = (ScanSolver(),)

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return {"x": Spec.dense((problem.m, problem.n, problem.k), TORCH_DTYPES[problem.dtype])}

    def output_spec(self, problem: Problem) -> Spec:
        return Spec.dense((problem.m, problem.n, problem.k), TORCH_DTYPES[problem.out_dtype])

    def rotated(self, problem: Problem) -> Sequence[str]:
        return ["x"]

    def flop(self, problem: Problem) -> int:
        return problem.m * problem.n * problem.k

    def gates(self, problem: Problem) -> list[Gate]:
        out_dtype, exact = TORCH_DTYPES[problem.out_dtype], Gate("exact", _fill_differences)
        if not out_dtype.is_floating_point:
            return [exact, Gate("random", _fill_bits)]
        chance, unit = min(0.5, _LARGE_TOTAL / problem.n), _FP16_UNIT if problem.dtype == "fp16" else 1.0
        # Scaled so that sums stay about 1, and so within fp16.
        size = 1 / sqrt(problem.n)
        return [
            exact,
            Gate("non_negative", partial(_fill, lambda x, dice: x.bernoulli_(chance, generator=dice) * unit)),
            Gate(
                "random",
                partial(_fill, lambda x, dice: x.normal_(0, size, generator=dice)),
                rtol=torch.finfo(out_dtype).eps,
                atol=ERROR,
            ),
        ]

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        x = operands["x"]
        wide = torch.float64 if x.is_floating_point() else torch.int64
        for outer, runs, inner in _columns(x):
            before: torch.Tensor | int = 0
            for run in runs:
                # torch is a thousand times slower down a few long columns than along rows.
                sums = x[outer, run, inner].mT.to(wide).contiguous().cumsum(-1).add_(before)
                out[outer, run, inner], before = sums.mT, sums[..., -1:]

    def example(self, problem: Problem, operands: Operands) -> Request:
        return CUMSUM, (1, TORCH_DTYPES[problem.out_dtype]), [operands["x"]]

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        return torch.cumsum(operands["x"], 1, dtype=out.dtype, out=out)

    def script_lines(self, problem: Problem) -> list[str]:
        x = scripts.cast("x", problem.dtype)
        return [
            f"expected = draw({problem.m}, {problem.n}, {problem.k})",
            "x = expected.diff(dim=1, prepend=torch.zeros_like(expected[:, :1]))",
            f"result = torch.cumsum({x}, 1, dtype={TORCH_DTYPES[problem.out_dtype]})",
        ]


def _columns(x: torch.Tensor) -> Iterator[tuple[slice, list[slice], slice]]:
    """Cuts x into blocks of whole columns, and each of those into runs along them."""
    outer, length, inner = x.shape
    across = min(inner, BLOCK_ELEMENTS)
    down = min(length, BLOCK_ELEMENTS // across)
    matrices = slices(outer, BLOCK_ELEMENTS // (down * across))
    return product(matrices, [slices(length, down)], slices(inner, across))


def _fill(draw: Draw, operands: Operands, generator: torch.Generator) -> None:
    for block in operands["x"].view(-1).split(BLOCK_ELEMENTS):
        block.copy_(draw(torch.empty_like(block, dtype=torch.float32), generator))


def _fill_differences(operands: Operands, generator: torch.Generator) -> None:
    """Draws the steps between small whole numbers, so that every run of terms has an exact sum."""
    x = operands["x"]
    for outer, runs, inner in _columns(x):
        last = torch.zeros_like(x[outer, :1, inner], dtype=torch.float32)
        for run in runs:
            sums = torch.empty_like(x[outer, run, inner], dtype=torch.float32)
            sums.random_(-_LARGEST_STEP, _LARGEST_STEP + 1, generator=generator)
            x[outer, run, inner], last = sums.diff(dim=1, prepend=last), sums[:, -1:]


def _fill_bits(operands: Operands, generator: torch.Generator) -> None:
    """Draws integers of the full range, whose sums wrap."""
    operands["x"].view(-1).view(torch.uint8).random_(generator=generator)
