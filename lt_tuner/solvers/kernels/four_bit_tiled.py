"""The host's side of kernels/four_bit_stage.cu and kernels/four_bit_tiled.cu, which follows it."""

from itertools import accumulate
from operator import itemgetter

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.kernels.base import Settings, summary_of
from lt_tuner.solvers.kernels.four_bit_launch import NULL, STEP, Arguments, X
from lt_tuner.solvers.kernels.four_bit_tiling import NAME, Grid, Tiling, objection

STAGE = "four_bit_stage"
_STAGE_THREADS = 256


def stage_kernel(arguments: Arguments, settings: Settings) -> Kernel:
    problem, (tiling, grid) = arguments.problem, _cut(arguments, settings)
    # An fp32 row's largest value must be known first, so one block takes all of it.
    blocks_a_token = 1 if problem.dtype == "fp32" else ceil_div(grid.steps * STEP, 8 * _STAGE_THREADS)
    return Kernel(
        Variant.of(STAGE, IN=arguments.x_type, THREADS=_STAGE_THREADS, **arguments.decoder),
        blocks=problem.batch * problem.m * blocks_a_token,
        threads=_STAGE_THREADS,
        pointers=5,
        constants=(
            *(problem.m, problem.k, *arguments.strides(*_x_places(arguments))),
            *(tiling.tokens, grid.token_tiles, grid.steps, blocks_a_token, _arrivals(tiling, grid)),
        ),
    )


def kernel(arguments: Arguments, gpu: Card, settings: Settings) -> Kernel:
    problem, (tiling, grid) = arguments.problem, _cut(arguments, settings)
    if reason := objection(tiling, grid, gpu):
        raise UnsupportedError(reason)
    matrices = len(arguments.places.weights)
    return Kernel(
        Variant.of(
            NAME,
            IN=arguments.x_type,
            OUT=problem.out_dtype,
            MATRICES=matrices,
            WHOLE=problem.n % (2 * tiling.tiles // matrices) == 0,
            BLOCK_TOKENS=tiling.tokens,
            GROUPS=tiling.groups,
            TILES=tiling.tiles,
            UNROLL=tiling.unroll,
            STAGES=tiling.stages,
            **arguments.decoder,
        ),
        blocks=grid.tiles * tiling.split,
        threads=128 * tiling.groups,
        pointers=6 + 3 * matrices,
        constants=(
            *arguments.alpha_numbers,
            *arguments.strides(*arguments.places.matrices),
            *(problem.m, problem.n, problem.k, grid.token_tiles, grid.column_tiles, grid.steps, tiling.split),
        ),
        shared_bytes=tiling.shared_bytes,
    )


def plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan:
    multiply = kernel(arguments, gpu, settings).launcher(device)
    stage = stage_kernel(arguments, settings).launcher(device)
    gains, arrivals, parts, workspace_bytes = _workspace_ends(arguments, settings)
    x = itemgetter(*_x_places(arguments))
    others = itemgetter(arguments.bias, *arguments.places.matrices, *arguments.alpha_places)

    def launch(stream: int, workspace: int, out: int, *operands: int) -> None:
        addresses, staged = (*operands, 0), (workspace, workspace + gains, workspace + arrivals)
        stage(stream, *staged, *x(addresses))
        multiply(stream, out, *staged, workspace + parts, *others(addresses))

    return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)


def _workspace_ends(arguments: Arguments, settings: Settings) -> list[int]:
    """Of the staged x, the gains of fp32 tokens, a count for each split tile, and the parts' sums."""
    problem, (tiling, grid) = arguments.problem, _cut(arguments, settings)
    sizes = (
        problem.batch * grid.token_tiles * grid.steps * tiling.step_bytes,
        4 * problem.batch * problem.m * (problem.dtype == "fp32"),
        4 * _arrivals(tiling, grid),
        4 * _arrivals(tiling, grid) * tiling.split * tiling.rows * tiling.tokens,
    )
    return list(accumulate(round_up(size, 256) for size in sizes))


def _cut(arguments: Arguments, settings: Settings) -> tuple[Tiling, Grid]:
    tiling = Tiling.of(settings)
    return tiling, Grid.of(arguments.problem, tiling, len(arguments.places.weights))


def _arrivals(tiling: Tiling, grid: Grid) -> int:
    return grid.tiles if tiling.split > 1 else 0


def _x_places(arguments: Arguments) -> tuple[int, int]:
    return X, arguments.places.scales.get(X, NULL)
