"""What to compute, as plain values. Nothing here needs torch."""

from lt_tuner.problems.problem import Problem
from lt_tuner.problems.rules import ProblemOptions, make_problem

__all__ = ["Problem", "ProblemOptions", "make_problem"]
