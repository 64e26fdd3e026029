"""The solver for fp32 products on Hopper's tensor cores, and the model of time that gives its default."""

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.kernels.planes import launch as planes
from lt_tuner.kernels.planes.launch import LONGEST_K, Work
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.problems.limits import MAX_GROUPED_SIZE
from lt_tuner.problems.problem import FP16X3, Problem, ceil_div, is_full_fp32
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings, combinations, summary_of
from lt_tuner.store.record import Config

WIDTHS = (16, 32, 48, 64, 96, 128, 160, 176, 192)
_MOST_TILES = 2**30
_LEAST_GAIN = 1.15  # by the estimates, which are a tenth off on average
_LEAST_US = 20  # below which our two launches take the host longer than torch takes the GPU


class PlanesSolver(KernelSolver):
    name = "planes"
    files = planes.FILES

    def takes(self, problem: Problem) -> bool:
        return is_full_fp32(problem.dtype)

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        if not gpu.has_wgmma:
            raise UnsupportedError("the planes kernel needs a Hopper card")
        is_huge, count = Work.of(problem, 3, 0, WIDTHS[0]).tiles > _MOST_TILES, len(fusion_of(problem).widths)
        if is_huge or problem.k > LONGEST_K // count or max(problem.m, problem.n) > MAX_GROUPED_SIZE:
            raise UnsupportedError(
                f"the planes kernel takes K up to {LONGEST_K // count:,}, "
                f"and M and N up to {MAX_GROUPED_SIZE:,}"
            )
        # Two planes need a pass over the rows, which a narrow product does not repay.
        counts, swapped = (2, 3) if problem.dtype == FP16X3 else (3,), (0, 1) if count == 1 else (0,)
        return [{"kernel": (planes.FILE,), "planes": counts, "swapped": swapped, "width": WIDTHS}]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        every = combinations(*self.choices(problem, gpu))
        return min(every, key=lambda each: _estimated_us(_work(problem, each), gpu))

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        gpu = card(device.index)
        if (rival_us := _least_sgemm_us(problem, gpu)) < _LEAST_US or not (
            config := super().default(problem, device)
        ):
            return None
        return config if _LEAST_GAIN * _estimated_us(_work(problem, config), gpu) < rival_us else None

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return self.kernels(problem, gpu, settings)[0]

    def kernels(self, problem: Problem, gpu: Card, settings: Settings) -> list[Kernel]:
        return _work(problem, settings).kernels(gpu)

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        launch, workspace_bytes = planes.launcher(_work(problem, settings), card(device.index), device)
        return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)


def _work(problem: Problem, settings: Settings) -> Work:
    return Work.of(problem, settings["planes"], settings["swapped"], settings["width"])


def _estimated_us(work: Work, gpu: Card) -> float:
    """As fitted to a thousand times on an H200. A narrow tile's step is limited by L2."""
    problem, products = work.problem, 3 if work.is_scaled else 6
    step_us = max(0.064 + 0.0011 * products * work.width, 0.39 + 0.0012 * work.planes * work.width)
    tiles_us = ceil_div(work.tiles, gpu.sm_count) * (work.steps * step_us + 0.028 * work.width)
    row_bytes = 8 * work.copies_rows + 4 * work.is_scaled
    of_columns = work.batch * work.columns.rows * (4 + 2 * work.planes)
    staged = problem.k * (of_columns + work.batch_of_rows * work.rows.rows * row_bytes)
    return 2.2 + staged / 2e6 + max(tiles_us, _bytes(problem) / 2.8e6)


def _least_sgemm_us(problem: Problem, gpu: Card) -> float:
    flop = 2 * problem.batch * problem.m * problem.n * problem.k
    return 6 + flop / (0.39e6 * gpu.sm_count) + _bytes(problem) / 6e6


def _bytes(problem: Problem) -> int:
    return 4 * problem.batch * (problem.k * (problem.m + problem.n) + problem.m * problem.n)
