"""Products with at most 16 rows, whose time is that of reading the weights."""

from math import gcd

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import BITS, Problem, ceil_div, round_up
from lt_tuner.solvers.kernels.base import C_TYPES, Choices, KernelSolver, Settings
from lt_tuner.solvers.kernels.skinny import has_clusters, power_of_two_below, schedule_choices, skinny_kernel

MOST_TOKENS = 16
_MOST_16_BIT_TOKENS_ON_PLAIN_CORES = 2
_MOST_REGISTERS = 112  # for loaded vectors and sums
_ACTIVATIONS = (None, "relu", "gelu_tanh")


class GemvSolver(KernelSolver):
    name = "gemv"
    files = ("gemv_rows", "gemv_columns", "gemv_mma")

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        if problem.m > MOST_TOKENS or problem.layout[0] != "n" or problem.dtype not in C_TYPES:
            raise UnsupportedError(f"gemv takes up to {MOST_TOKENS} row-major rows of floating-point values")
        k_major, wide = problem.layout[1] == "t", _size(problem) == 4
        rows: dict[str, tuple[int, ...]] = {}
        if k_major and (wide or problem.m <= _MOST_16_BIT_TOKENS_ON_PLAIN_CORES):
            rows["gemv_rows"] = (1, 2, 4, 8)
        if wide and not k_major:
            rows["gemv_columns"] = (32,)
        if not wide:
            rows["gemv_mma"] = (16, 32, 64) if k_major else (64,)
        schedule = schedule_choices(problem, gpu)
        return [{"kernel": (kernel,), "rows": counts, **schedule} for kernel, counts in rows.items()]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        choices = self.choices(problem, gpu)[0]
        kernel, rows = choices["kernel"][0], choices["rows"][0]
        steps = ceil_div(problem.k, _depth(str(kernel), problem))
        return {
            "kernel": kernel,
            "rows": rows,
            "warps": power_of_two_below(steps, 4),
            "unroll": 1,
            "split": 1,
            "prefetch": 4 * has_clusters(gpu),
            "late": 0,
        }

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        kernel, rows, size = settings["kernel"], settings["rows"], _size(problem)
        k_major = problem.layout[1] == "t"
        tokens = round_up(problem.m, 8) if kernel == "gemv_mma" else 1 << (problem.m - 1).bit_length()
        vectors, sums = {
            "gemv_rows": (rows + tokens, rows * tokens),
            "gemv_columns": (4 + tokens, 4 * tokens),
            "gemv_mma": ((rows + tokens) // 8, rows * tokens // 32),
        }[kernel]
        # A single step is always allowed, where few enough warps leave it the registers.
        roomy = settings["unroll"] == 1 and settings["warps"] <= 8
        if 4 * vectors * settings["unroll"] + sums > (2 if roomy else 1) * _MOST_REGISTERS - 24:
            raise UnsupportedError("the loads in flight do not fit in registers")
        return skinny_kernel(
            problem,
            settings,
            blocks_a_batch=ceil_div(problem.n, rows),
            outputs=rows * tokens,
            depth=_depth(kernel, problem),
            step_bytes=rows * _depth(kernel, problem) * size,
            pointers=4,
            constants=(problem.m, problem.n, _ACTIVATIONS.index(problem.activation)),
            IN=C_TYPES[problem.dtype],
            OUT=C_TYPES[problem.out_dtype],
            BLOCK_TOKENS=tokens,
            K_MAJOR=k_major,
            X_ACCESS=gcd(16, problem.k * size),
            W_ACCESS=gcd(16, (problem.k if k_major else problem.n) * size),
        )


def _size(problem: Problem) -> int:
    return BITS[problem.dtype] // 8


def _depth(kernel: str, problem: Problem) -> int:
    return (512 if kernel == "gemv_rows" else 64) // _size(problem)
