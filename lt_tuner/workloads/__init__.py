"""Reads the problems in users' files and options."""

from collections.abc import Iterable
from pathlib import Path

from lt_tuner.problems import Problem, ProblemOptions, make_problem
from lt_tuner.problems.spelling import Shape
from lt_tuner.store.locations import PathLike
from lt_tuner.workloads.table import read_table
from lt_tuner.workloads.text import read_lines


def collect_problems(
    shapes: Iterable[Shape], files: Iterable[PathLike], options: ProblemOptions
) -> list[Problem]:
    """Each problem once, in the order given. `options` fill in what a file leaves unsaid."""
    problems = [make_problem(shape, options) for shape in shapes]
    for file in files:
        path = Path(file).expanduser()
        problems += read_table(str(path), read_lines(path), options)
    return list(dict.fromkeys(problems))
