"""A batch of NVFP4 matrices, each times its vector."""

from math import gcd

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats import scale_tiles
from lt_tuner.formats.table import format_of
from lt_tuner.kernels.skinny.schedule import schedule, schedule_choices, skinny_kernel
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings, power_of_two_below, summary_of

_OPERANDS = ("a", "x", "scale_a", "scale_x")  # as the kernel names them
_DEPTH = 1024
# Warps that an SM holds, with 4 rows each and with 8.
_WAVE, _ROWS_OF_8_WAVE = 32, 20
_MOST_ROW_STEPS = 16  # in flight


class Nvfp4GemvSolver(KernelSolver):
    name = "nvfp4_gemv"
    files = ("nvfp4_gemv",)

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        return [{"kernel": self.files, "rows": (4, 8), **schedule_choices(problem, gpu)}]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        """Aims at one wave of warps, each with as long a stretch of K as that allows."""
        steps, lines = ceil_div(problem.k, _DEPTH), problem.batch * problem.m
        rows = 8 if lines >= 8 * _ROWS_OF_8_WAVE * gpu.sm_count else 4
        warps = power_of_two_below(min(steps, _WAVE * gpu.sm_count * rows / lines), 8)
        return schedule(gpu, self.name, rows, warps, 1, steps, late=False, prefetch=2)

    def kernel(
        self, problem: Problem, gpu: Card, settings: Settings, bindings: Bindings | None = None
    ) -> Kernel:
        bindings, rows, tiled = bindings or Bindings(), settings["rows"], problem.scale_layout == "tiled"
        if rows * settings["unroll"] > _MOST_ROW_STEPS // (2 if settings["warps"] > 8 else 1):
            raise UnsupportedError("the loads in flight do not fit in registers")
        (a, scale_a), (x, scale_x) = (format_of(problem).specs(problem, count) for count in (problem.m, 1))
        strides = [*bindings.batch_strides.values()] or [each.strides[0] for each in (a, x, scale_a, scale_x)]
        access = gcd(16, problem.k // 2, *strides[:2])
        if any(stride % (16 if tiled else 2) for stride in strides[2:]):
            access = min(access, 8)
        # With tiles, a block's rows are 32 apart, so 32 rows need as many blocks as a whole tile.
        rest = problem.m % scale_tiles.TILE_ROWS
        covered = problem.m - rest + 4 * min(rest, 32) if tiled else problem.m
        return skinny_kernel(
            problem,
            settings,
            blocks_a_batch=ceil_div(covered, rows),
            outputs=rows,
            depth=_DEPTH,
            step_bytes=rows * _DEPTH // 2,
            constants={
                "alpha": bindings.numbers.get("alpha", 1.0),
                "m": problem.m,
                **{f"stride_{name}": stride for name, stride in zip(_OPERANDS, strides, strict=True)},
            },
            TILED=tiled,
            ACCESS=access,
        )

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        kernel = self.kernel(problem, card(device.index), settings, bindings)
        alpha = [] if "alpha" in bindings.numbers else ["device_alpha"]
        launch = kernel.launcher(device, None, "out", *_OPERANDS, *alpha)
        return Plan.of_launch(launch, device, summary_of(settings))
