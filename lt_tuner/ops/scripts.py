"""Writes an operation's exact test as a script that needs only torch."""

from collections.abc import Sequence
from textwrap import indent

from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.ops.product_data import exact_density
from lt_tuner.problems import Problem

_SCRIPT = """\
# {title}
# The data are small whole numbers, so every order of summation has the same, exact result.
import torch

torch.set_default_device("cuda")


def draw(*shape, density=1.0):
    return (torch.randint(-2, 3, shape) * (torch.rand(shape) < density)).double()


for seed in range(8):
    torch.manual_seed(seed)
{body}
    if wrong := int((result != expected.to(result.dtype)).sum()):
        raise SystemExit(f"WRONG: {{wrong}} of {{result.numel()}} outputs are off")
print("right")
"""
_MEAN_SQUARE = 4.0  # of a product of two draws


def script(title: str, lines: Sequence[str]) -> str:
    """Returns a whole script around `lines`, which must set `result` and `expected`."""
    return _SCRIPT.format(title=" ".join(title.split()), body=indent("\n".join(lines), "    "))


def factors(problem: Problem, batch: int) -> list[str]:
    """Returns lines that set `a` and `b` in float64, each stored as the layout says."""

    def matrix(rows: int, columns: int, letter: str, options: str = "") -> str:
        sizes = [*[batch] * (batch > 1), *((rows, columns) if letter == "n" else (columns, rows))]
        return f"draw({', '.join(map(str, sizes))}{options}){'.mT' * (letter == 't')}"

    density = exact_density(problem, _MEAN_SQUARE)
    return [
        f"a = {matrix(problem.m, problem.k, problem.layout[0])}",
        f"b = {matrix(problem.k, problem.n, problem.layout[1], f', density={density:.2g}' * (density < 1))}",
    ]


def cast(name: str, dtype: str) -> str:
    return f"{name}.to({TORCH_DTYPES[dtype]})"
