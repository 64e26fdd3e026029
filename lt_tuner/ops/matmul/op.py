"""The dense GEMM's operands, test data, reference and solvers."""

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.kernels.grouped.solver import SplitKSolver, UnalignedSolver
from lt_tuner.kernels.planes.solver import PlanesSolver
from lt_tuner.kernels.skinny.gemv import GemvSolver
from lt_tuner.ops import scripts
from lt_tuner.ops.call import Request
from lt_tuner.ops.matmul.aten import CONTAINING, EQUIVALENT
from lt_tuner.ops.matmul.call import ACTIVATED, AFFINE, LINEAR, LINEAR_FP16X3, MATMUL, MATMUL_FP16X3
from lt_tuner.ops.matmul.in_torch import float_product, int_mm_takes
from lt_tuner.ops.matmul.rewrites.solver import RewriteSolver
from lt_tuner.ops.product import ProductOperation, matrices
from lt_tuner.problems.problem import FP16X3, Problem, storage_dtype
from lt_tuner.solvers.base import Operands
from lt_tuner.solvers.cublaslt.solver import CublasLtSolver


class Matmul(ProductOperation):
    name = "matmul"
    functions = (MATMUL, LINEAR, AFFINE, ACTIVATED, MATMUL_FP16X3, LINEAR_FP16X3)
    aten, aten_containing = EQUIVALENT, CONTAINING
    usual_solvers = (
        CublasLtSolver(),
        GemvSolver(),
        RewriteSolver(CublasLtSolver()),
        UnalignedSolver(),
        SplitKSolver(),
        PlanesSolver(),
    )

    def example(self, problem: Problem, operands: Operands) -> Request:
        (a, b), out_dtype = matrices(problem, operands), TORCH_DTYPES[problem.out_dtype]
        asked = None if out_dtype in (a.dtype, torch.int32) else out_dtype
        matmul, linear = (MATMUL_FP16X3, LINEAR_FP16X3) if problem.dtype == FP16X3 else (MATMUL, LINEAR)
        if problem.epilogue == "none" and problem.layout != "nt":
            return matmul, (asked,), (a, b)
        tensors = (a, b.mT, operands["bias"]) if problem.has_bias else (a, b.mT)
        return linear, (problem.activation, asked), tensors

    def through_torch(self, problem: Problem, operands: Operands, out: torch.Tensor) -> object:
        (a, b), bias = matrices(problem, operands), operands.get("bias")
        out = out[0] if problem.batch == 1 else out
        if problem.dtype == "int8":
            if not int_mm_takes(a, b):
                raise UnsupportedError("torch has no int8 product of this shape")
            return pytorch.int_mm(a, b, out=out)
        if storage_dtype(problem.dtype) != "fp32":
            return float_product(a, b, bias, problem.activation, out)
        with pytorch.tf32(problem.dtype == "tf32"):
            return float_product(a, b, bias, problem.activation, out)

    def script_lines(self, problem: Problem) -> list[str]:
        """Returns the script of the product alone, without what torch does in another kernel."""
        lines, single = scripts.factors(problem, problem.batch), problem.batch == 1
        arguments = ", ".join(scripts.cast(name, problem.dtype) for name in "ab")
        call, expected = f"torch.matmul({arguments})", "a @ b"
        if problem.dtype == "int8":
            call = f"torch._int_mm({arguments})"
        elif TORCH_DTYPES[problem.out_dtype] != TORCH_DTYPES[problem.dtype]:
            call = f"torch.{'mm' if single else 'bmm'}({arguments}, out_dtype=torch.float32)"
        elif problem.has_bias:
            lines.append(f"bias = draw({problem.n})")
            bias = scripts.cast("bias", problem.dtype)
            call = f"torch.{'addmm' if single else 'baddbmm'}({bias}, {arguments})"
            expected += " + bias"
        if problem.dtype == "tf32":
            lines.append('torch.set_float32_matmul_precision("high")')
        return [*lines, f"result = {call}", f"expected = {expected}"]
