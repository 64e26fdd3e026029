"""GEMV, and GEMMs with so few rows that their time is that of reading the weights."""

from collections.abc import Mapping
from math import gcd

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.kernels.skinny.schedule import (
    norm_numbers,
    row_blocks,
    schedule,
    schedule_choices,
    skinny_kernel,
    splits,
)
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.problems.problem import ACTIVATIONS, Problem, ceil_div, is_full_fp32, itemsize, round_up
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import C_TYPES, Choices, KernelSolver, Settings, power_of_two_below, summary_of
from lt_tuner.store.record import Config

MOST_TOKENS = 16
_MOST_16_BIT_TOKENS_ON_PLAIN_CORES = 2
_MOST_REGISTERS = 112  # for loaded vectors and sums
_RESIDENT_WARPS = 25  # of gemv_rows on an SM, with some to spare


class GemvSolver(KernelSolver):
    name = "gemv"
    files = ("gemv_rows", "gemv_columns", "gemv_mma")

    def takes(self, problem: Problem) -> bool:
        return problem.m <= MOST_TOKENS and problem.layout[0] == "n" and problem.dtype in C_TYPES

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        if not self.takes(problem):
            raise UnsupportedError(f"gemv takes up to {MOST_TOKENS} row-major rows of floating-point values")
        k_major, wide = problem.layout[1] == "t", itemsize(problem.dtype) == 4
        rows: dict[str, tuple[int, ...]] = {}
        if k_major and (wide or problem.m <= _MOST_16_BIT_TOKENS_ON_PLAIN_CORES):
            rows["gemv_rows"] = (1, 2, 4, 8)
        if wide and not k_major:
            rows["gemv_columns"] = (32,)
        if not wide:
            rows["gemv_mma"] = (
                (64,) if not k_major else (16, 32, 64) if problem.m <= MOST_TOKENS else (16, 32)
            )
        shared = schedule_choices(problem, gpu)
        # A plain core's step is long, so K divides evenly only among a free number of warps.
        any_warps = {"gemv_rows": {"warps": tuple(range(1, 17))}}
        return [
            {"kernel": (kernel,), "rows": counts, **shared, **any_warps.get(kernel, {})}
            for kernel, counts in rows.items()
        ]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        if problem.layout[1] == "n":
            return _guess_along_n(problem, gpu)
        if itemsize(problem.dtype) == 4 or (problem.m == 1 and problem.k >= 512):
            return _guess_rows(problem, gpu)
        return _guess_mma(problem, gpu)

    def beats_torch(self, problem: Problem) -> bool:
        # As measured on Hopper. torch's tiles win on short rows, and catch up as M and the weights grow.
        m, k_major = problem.m, problem.layout[1] == "t"
        if problem.k * itemsize(problem.dtype) < 1024:
            return False
        if problem.dtype == "tf32":
            return m <= 4
        if is_full_fp32(problem.dtype):
            return m <= 8 or k_major
        if problem.n % 8 or problem.k % 8:  # where torch has no fast kernel
            return m > 1 or k_major
        small = _weight_bytes(problem) <= 32 * 2**20
        if k_major:
            return m <= 8 or small
        return problem.batch == 1 and problem.n >= 256 and (m == 1 or (m <= 8 and small))

    def eager_default(self, problem: Problem, device: torch.device) -> Config | None:
        return self.default(problem, device)

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return gemv_kernel(problem, settings, Bindings())

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        return _plan(problem, device, settings, {})

    def build_padded(
        self, problem: Problem, config: Config, device: torch.device, row_strides: Mapping[str, int]
    ) -> Plan:
        return _plan(problem, device, self.checked(problem, card(device.index), config), row_strides)


def _plan(problem: Problem, device: torch.device, settings: Settings, row_strides: Mapping[str, int]) -> Plan:
    kernel = gemv_kernel(problem, settings, Bindings(), **row_strides)
    launch = kernel.launcher(device, None, "out", "x", "weights", *["bias"] * problem.has_bias)
    return Plan.of_launch(launch, device, summary_of(settings))


def gemv_kernel(problem: Problem, settings: Settings, bindings: Bindings, a: int = 0, b: int = 0) -> Kernel:
    """`a` and `b` are the row strides of x and of the weights, where rows are padded."""
    kernel, rows, size = settings["kernel"], settings["rows"], itemsize(problem.dtype)
    k_major, fusion = problem.layout[1] == "t", fusion_of(problem)
    tokens = round_up(problem.m, 8) if kernel == "gemv_mma" else 1 << (problem.m - 1).bit_length()
    vectors, sums = {
        "gemv_rows": (rows + tokens, rows * tokens),
        "gemv_columns": (4 + tokens, 4 * tokens),
        "gemv_mma": ((rows + tokens) // 8, rows * tokens // 32),
    }[kernel]
    sums += tokens // 2 * fusion.norm
    # Few enough warps leave registers for any single step, and for what fusion adds.
    roomy = (settings["unroll"] == 1 or problem.fusion) and settings["warps"] <= 8
    if 4 * (vectors + fusion.norm) * settings["unroll"] + sums > (2 if roomy else 1) * _MOST_REGISTERS - 24:
        raise UnsupportedError("the loads in flight do not fit in registers")
    return skinny_kernel(
        problem,
        settings,
        blocks_a_batch=row_blocks(problem, rows),
        outputs=rows * tokens,
        depth=step_depth(kernel, problem),
        step_bytes=rows * step_depth(kernel, problem) * size,
        constants={
            "m": problem.m,
            "n": fusion.widths,
            "x_stride": a or problem.k,
            "weights_stride": b or (problem.k if k_major else problem.n),
            "activation": ACTIVATIONS.index(problem.activation),
            "norm_numbers": norm_numbers(bindings),
        },
        IN=C_TYPES[problem.dtype],
        OUT=C_TYPES[problem.out_dtype],
        BLOCK_TOKENS=tokens,
        K_MAJOR=k_major,
        PADDED=bool(a or b),
        X_ACCESS=gcd(16, problem.k * size),
        W_ACCESS=gcd(16, (problem.k if k_major else problem.n) * size),
    )


def _guess_rows(problem: Problem, gpu: Card) -> Settings:
    """Fastest is a block whose warps ask for all of their rows in a few turns, with none left idle."""
    steps, lines = ceil_div(problem.k, step_depth("gemv_rows", problem)), problem.batch * problem.n
    rows = power_of_two_below(lines / gpu.sm_count, 4)
    if problem.m > 4:
        warps = power_of_two_below(min(steps, 8 * gpu.sm_count * rows / lines), 8)
        return schedule(gpu, "gemv_rows", rows, warps, 1, steps)
    if steps < 4:
        return schedule(gpu, "gemv_rows", rows, 1, 1, steps, late=False)
    split = splits(gpu, gpu.sm_count * rows / lines, steps / 64)
    pairs, one_wave = ceil_div(steps, 2 * split), _RESIDENT_WARPS * gpu.sm_count * rows // (lines * split)
    if one_wave >= 5:
        warps = ceil_div(pairs, ceil_div(pairs, min(one_wave, 14)))
        return schedule(gpu, "gemv_rows", rows, warps, 2, steps, split, late=False)
    warps = (
        min(range(8, 2, -1), key=lambda count: round(round_up(pairs, count) / pairs, 1)) if pairs > 2 else 2
    )
    prefetch = 8 if _weight_bytes(problem) > 48 * 2**20 else 4
    return schedule(gpu, "gemv_rows", rows, warps, 2, steps, late=False, prefetch=prefetch)


def _guess_mma(problem: Problem, gpu: Card) -> Settings:
    steps, waves = ceil_div(problem.k, 32), problem.batch * ceil_div(problem.n, 16) / gpu.sm_count
    if waves >= (3 if problem.m <= 8 else 2):
        rows = 32 if problem.m > 8 and waves >= 6 else 16  # so that x is read half as often
        return schedule(gpu, "gemv_mma", rows, power_of_two_below(steps / 8, 4), 2, steps)
    split = splits(gpu, 2 / waves, steps / 24) if steps >= 96 else 1
    warps = 16 if waves * split <= 1 and steps > 32 * split else power_of_two_below(steps / 3, 8)
    return schedule(gpu, "gemv_mma", 16, warps, 4, steps, split)


def _guess_along_n(problem: Problem, gpu: Card) -> Settings:
    kernel, rows = ("gemv_columns", 32) if itemsize(problem.dtype) == 4 else ("gemv_mma", 64)
    steps = ceil_div(problem.k, step_depth(kernel, problem))
    waves = problem.batch * ceil_div(problem.n, rows) / gpu.sm_count
    if waves >= 1.5:
        return schedule(
            gpu, kernel, rows, power_of_two_below(steps / 4, 4), 2 if problem.m <= 4 else 1, steps
        )
    split = splits(gpu, 2 / waves if waves > 0.5 else 1 / waves, steps / 8)
    warps = power_of_two_below(
        steps / split, 16 if problem.m <= 4 and steps >= 64 * split and waves * split <= 1 else 8
    )
    return schedule(gpu, kernel, rows, warps, 1, steps, split)


def _weight_bytes(problem: Problem) -> int:
    return problem.batch * problem.n * problem.k * itemsize(problem.dtype)


def step_depth(kernel: str, problem: Problem) -> int:
    return (512 if kernel == "gemv_rows" else 64) // itemsize(problem.dtype)
