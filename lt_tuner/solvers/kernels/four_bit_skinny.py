"""The host's side of kernels/four_bit_skinny.cu."""

from operator import itemgetter

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import Problem, ceil_div, round_up
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.kernels.base import Choices, Settings, power_of_two_below, summary_of
from lt_tuner.solvers.kernels.four_bit_launch import STEP, Arguments, X
from lt_tuner.solvers.kernels.skinny import schedule, schedule_choices, skinny_kernel, splits

NAME = "four_bit_skinny"
_MOST_TOKENS = 16
_REGISTERS_A_LANE = 2048  # of a whole SM


def takes(problem: Problem) -> bool:
    return problem.m <= _MOST_TOKENS and problem.dtype in ("fp16", "bf16")


def choices(problem: Problem, gpu: Card) -> Choices:
    return {"kernel": (NAME,), "rows": (16, 32, 64), **schedule_choices(problem, gpu)}


def guess(problem: Problem, gpu: Card) -> Settings:
    """About one wave of warps. The more tokens there are, the more rows should share the reading of them."""
    steps, lines = ceil_div(problem.k, STEP), problem.batch * problem.n
    wanted = 16 if problem.m <= 2 else 32 if problem.m <= 8 else 64
    rows = max(16, power_of_two_below(lines / (0.9 * gpu.sm_count), wanted))
    blocks = problem.batch * ceil_div(problem.n, rows)
    wave = _REGISTERS_A_LANE // _registers(problem, rows, 1) * gpu.sm_count
    warps = power_of_two_below(min(steps, wave / blocks), 16 if rows < 64 else 8)
    return schedule(gpu, NAME, rows, warps, 1, steps, splits(gpu, steps / warps, gpu.sm_count / blocks))


def kernel(arguments: Arguments, gpu: Card, settings: Settings) -> Kernel:
    problem, rows = arguments.problem, settings["rows"]
    if _registers(problem, rows, settings["unroll"]) > min(255, _REGISTERS_A_LANE // settings["warps"]):
        raise UnsupportedError("the loads in flight do not fit in registers")
    tokens = round_up(problem.m, 8)
    return skinny_kernel(
        problem,
        settings,
        blocks_a_batch=ceil_div(problem.n, rows),
        outputs=rows * tokens,
        depth=STEP,
        step_bytes=rows * STEP * 5 // 8,
        pointers=6,
        constants=(
            *arguments.alpha_numbers,
            problem.m,
            problem.n,
            *arguments.strides(X, *arguments.places.matrices),
        ),
        BLOCK_TOKENS=tokens,
        **arguments.decoder,
    )


def plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan:
    enqueue = kernel(arguments, gpu, settings).launcher(device)
    pointers = itemgetter(X, *arguments.places.matrices, arguments.bias, arguments.alpha_places[0])

    def launch(stream: int, workspace: int, out: int, *operands: int) -> None:
        enqueue(stream, out, *pointers((*operands, 0)))

    return Plan.of_launch(launch, device, summary_of(settings))


def _registers(problem: Problem, rows: int, unroll: int) -> int:
    """Loads in flight, sums, addresses and the rest."""
    tokens = round_up(problem.m, 8)
    return unroll * (rows * 5 // 8 + 2 * tokens) + rows * tokens // 32 + rows // 2 + 40
