"""The products with 4-bit weights: their problems, and the order of their operands."""

from typing import NamedTuple

from lt_tuner.problems.problem import Problem

FP4 = "fp4_e2m1"

# Operation -> the types that x may have, the default first.
ACTIVATIONS = {
    "q4k_linear": ("fp16", "bf16", "fp32"),
    "nvfp4_linear": ("fp16", "bf16"),
    "nvfp4_matmul": (FP4,),
    "nvfp4_dual_gemm": (FP4,),
}


def four_bit_problem(
    op: str,
    m: int,
    n: int,
    k: int,
    dtype: str,
    batch: int = 1,
    has_bias: bool = False,
    scale_layout: str = "plain",
) -> Problem:
    return Problem(
        op=op,
        m=m,
        n=n,
        k=k,
        batch=batch,
        dtype=dtype,
        dtype_b="int4" if op == "q4k_linear" else FP4,
        out_dtype="fp16" if dtype == FP4 else dtype,
        layout="nt",
        epilogue="bias" if has_bias else "none",
        scale_mode="q4_k" if op == "q4k_linear" else "nvfp4",
        scale_layout=scale_layout,
    )


def is_q4k(problem: Problem) -> bool:
    return problem.scale_mode == "q4_k"


class Places(NamedTuple):
    """Where each operand is. x is first. Alphas are last, since a call leaves off those that are numbers."""

    weights: range
    scales: dict[int, int]  # by the place of what they scale
    bias: int | None
    alphas: range

    @property
    def matrices(self) -> list[int]:
        """The weights' codes, and then their scales."""
        return [*self.weights, *(self.scales[place] for place in self.weights)]

    @classmethod
    def of(cls, problem: Problem) -> "Places":
        weights = range(1, 3 if problem.op == "nvfp4_dual_gemm" else 2)
        scaled = range(0 if problem.dtype == FP4 else 1, weights.stop)
        scales = {place: weights.stop + index for index, place in enumerate(scaled)}
        rest = weights.stop + len(scales)
        first_alpha = rest + problem.has_bias
        alphas = range(first_alpha, first_alpha + (0 if is_q4k(problem) else len(weights)))
        return cls(weights, scales, rest if problem.has_bias else None, alphas)
