"""cuBLASLt's algorithms as a solver."""

from lt_tuner.solvers.cublaslt.solver import CublasLtSolver

__all__ = ["CublasLtSolver"]
