"""The host's side of quantised_tiled.cu: how a problem is cut up, and the launches."""

from itertools import product
from math import hypot
from typing import NamedTuple

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.base import STEP
from lt_tuner.formats.operands import weights_of
from lt_tuner.formats.spec import regions
from lt_tuner.formats.table import format_of
from lt_tuner.kernels import gather
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.tiled import stage
from lt_tuner.problems.problem import FP4, FP8, Problem, ceil_div, itemsize
from lt_tuner.problems.scale_modes import BLOCKWISE
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.cublaslt.product import WORKSPACE_LIMIT
from lt_tuner.solvers.kernel import Choices, Settings, summary_of

FILE = "quantised_tiled"
_X_FIELDS = {"a": "x", "scale_a": "scales"}
_OTHER_FIELDS = {
    "b": "codes[0]",
    "scale_b": "scales[0]",
    "alpha_b": "device_alphas[0]",
    "b2": "codes[1]",
    "scale_b2": "scales[1]",
    "alpha_b2": "device_alphas[1]",
    "bias": "bias",
}
_TOKENS = (16, 32, 64, 96, 128, 192, 256)
_GROUPS, _TILES, _UNROLLS, _STAGES = (1, 2, 3), (1, 2), (1, 2, 4), (3, 4, 6)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_SPLIT_BLOCKS_AN_SM = 3
_REGISTERS_A_GROUP_LANE = 512  # of a whole SM

# Nanoseconds, fitted to every tiling of 29 problems on an H200. They only rank the tilings.
_TENSOR_A_TOKEN, _DECODE, _TILE_LATENCY, _LOAD_LATENCY, _L2_A_KIB = 2.04, 63, 290, 180, 4.3  # of a step
_BLOCK_START, _HANDOVER, _HANDOVER_A_PART, _WRITE_A_KIB, _GATHER_A_KIB = 1230, 200, 143, 43, 4.8


class Tiling(NamedTuple):
    """A block is `groups` of four warps. Each has `tiles` of 64 weight rows, and all share `tokens`."""

    tokens: int
    groups: int
    tiles: int
    unroll: int
    split: int
    stages: int

    @classmethod
    def of(cls, settings: Settings) -> "Tiling":
        return cls(*(settings[name] for name in cls._fields))

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.tiles

    @property
    def x_step_bytes(self) -> int:
        return self.tokens * STEP * 2

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.x_step_bytes + 16)


class Grid(NamedTuple):
    token_tiles: int
    column_tiles: int
    tiles: int  # in all batches
    steps: int  # in whole turns

    @classmethod
    def of(cls, problem: Problem, tiling: Tiling, matrices: int) -> "Grid":
        down, across = ceil_div(problem.m, tiling.tokens), ceil_div(problem.n * matrices, tiling.rows)
        steps = ceil_div(problem.k, STEP * tiling.unroll) * tiling.unroll
        return cls(down, across, problem.batch * down * across, steps)


def choices(problem: Problem, gpu: Card) -> Choices:
    offered = [tokens for tokens in _TOKENS if tokens <= 128 or gpu.has_wgmma]
    enough = next((tokens for tokens in offered if tokens >= problem.m), offered[-1])
    return {
        "kernel": (f"{format_of(problem).solver}_tiled",),
        "tokens": tuple(tokens for tokens in offered if min(enough // 2, 64) <= tokens <= enough),
        "groups": _GROUPS,
        "tiles": _TILES,
        "unroll": _UNROLLS,
        "split": _SPLITS,
        "stages": _STAGES,
    }


def objection(problem: Problem, tiling: Tiling, grid: Grid, gpu: Card) -> str | None:
    if _registers(problem, tiling, gpu) > (255 if tiling.groups < 3 else 168):
        return "the sums and the loads in flight do not fit in registers"
    if tiling.shared_bytes > gpu.shared_bytes:
        return "the stages do not fit in shared memory"
    if tiling.split * tiling.unroll > grid.steps:
        return "K is too short for so many parts"
    most = _MOST_SPLIT_BLOCKS_AN_SM * (4 if problem.experts else 1)  # experts' are small, and some are empty
    if tiling.split > 1 and grid.tiles * tiling.split > most * gpu.sm_count:
        return "the card is full without splitting K so far"
    if format_of(problem).scales_sums and parts_bytes(tiling, grid) > WORKSPACE_LIMIT:
        return "the parts' sums do not fit in the workspace"
    return None


def guess(problem: Problem, gpu: Card) -> Settings:
    offered, matrices = choices(problem, gpu), len(weights_of(problem))
    ranked = []
    for tokens, groups, tiles, unroll in product(map(int, offered["tokens"]), _GROUPS, _TILES, _UNROLLS):
        whole = Tiling(tokens, groups, tiles, unroll, 1, 3 if tokens > 128 or not gpu.has_wgmma else 4)
        grid = Grid.of(problem, whole, matrices)
        for split in _SPLITS:
            if objection(problem, tiling := whole._replace(split=split), grid, gpu):
                break
            ranked.append((nanoseconds(problem, tiling, grid, gpu), tiling))
    return {"kernel": offered["kernel"][0], **min(ranked)[1]._asdict()}


def nanoseconds(problem: Problem, tiling: Tiling, grid: Grid, gpu: Card) -> float:
    """Estimates the busiest SM's time. Its blocks share its throughput and, if they fit, its waits."""
    weights = format_of(problem)
    row_bytes = STEP if weights.bits == 8 else max(weights.step_bytes, 80)
    blocks = ceil_div(grid.tiles * tiling.split, gpu.sm_count)
    by_registers = _REGISTERS_A_GROUP_LANE // (tiling.groups * _registers(problem, tiling, gpu))
    at_once = min(by_registers, gpu.shared_bytes // tiling.shared_bytes)
    step = hypot(
        blocks * tiling.groups * tiling.tiles * (_TENSOR_A_TOKEN * tiling.tokens + _DECODE),
        blocks * (tiling.x_step_bytes + tiling.rows * row_bytes) / 2**10 * _L2_A_KIB,
        ceil_div(blocks, at_once) * (tiling.tiles * _TILE_LATENCY + _LOAD_LATENCY / tiling.unroll),
    )
    total = blocks * _BLOCK_START + step * ceil_div(grid.steps, tiling.unroll * tiling.split) * tiling.unroll
    if tiling.split == 1:
        return total
    sums_kib = 4 * tiling.rows * tiling.tokens / 2**10
    gathering = tiling.split * (_HANDOVER_A_PART + sums_kib * _GATHER_A_KIB)
    return total + _HANDOVER + blocks * sums_kib * _WRITE_A_KIB + gathering


def _registers(problem: Problem, tiling: Tiling, gpu: Card) -> int:
    sums = tiling.tokens if problem.scale_mode in BLOCKWISE else tiling.tokens // 2
    weights = 4 * ceil_div(format_of(problem).step_bytes, 16) * tiling.unroll
    return tiling.tiles * (sums + weights + 8) + (40 if gpu.has_wgmma else 80)


def stage_kernel(arguments: Arguments, settings: Settings) -> Kernel:
    tiling, grid = _cut(arguments, settings)
    return stage.kernel(arguments, tiling.tokens, grid.steps, arrival_count(tiling, grid))


def kernel(arguments: Arguments, gpu: Card, settings: Settings) -> Kernel:
    return kernel_on(arguments, gpu, *_cut(arguments, settings))


def kernel_on(arguments: Arguments, gpu: Card, tiling: Tiling, grid: Grid) -> Kernel:
    problem, matrices = arguments.problem, len(arguments.alphas)
    if reason := objection(problem, tiling, grid, gpu):
        raise UnsupportedError(reason)
    strides = arguments.matrix_strides
    return Kernel(
        Variant.of(
            FILE,
            MATRICES=matrices,
            WHOLE=problem.n % (2 * tiling.tiles // matrices) == 0,
            BLOCK_TOKENS=tiling.tokens,
            GROUPS=tiling.groups,
            TILES=tiling.tiles,
            UNROLL=tiling.unroll,
            STAGES=tiling.stages,
            **arguments.decoder,
            **arguments.epilogue,
        ),
        blocks=grid.tiles * tiling.split,
        threads=128 * tiling.groups,
        constants={
            "alphas": arguments.alphas,
            "strides_codes": strides[:matrices],
            "strides_scales": strides[matrices:],
            "m": problem.m,
            "n": problem.n,
            "k": problem.k,
            "token_tiles": grid.token_tiles,
            "column_tiles": grid.column_tiles,
            "steps": grid.steps,
            "split": tiling.split,
            "grid": arguments.grid("scale_b"),
            **dict.fromkeys(("stride_bias", "up_row", "prefetching_blocks", "prefetched_steps", "swiglu")),
        },
        shared_bytes=tiling.shared_bytes,
        constants_a_row={"m": 1},
    )


def plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan:
    problem, (tiling, grid) = arguments.problem, _cut(arguments, settings)

    def plan_of(rows: range) -> Plan:
        own = arguments.at(len(rows))
        return gather.before(_plan(own, gpu, settings, device), own, gpu, device)

    if problem.batch > 1 or problem.dtype in (*FP8, FP4):  # whose rows or scales are no one range of memory
        return plan_of(range(problem.m))
    token_bytes = 2 * STEP * grid.steps + 4 + gather.copy_bytes(problem.at(1)) * any(arguments.orders)
    piece = stage.piece(problem, tiling.tokens, token_bytes)
    return stage.in_pieces(problem, piece, plan_of, problem.n * itemsize(problem.out_dtype), device)


def _plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan:
    shared = "staged", "token_gains", "arrivals"
    x = arguments.fields(dict.fromkeys(_OTHER_FIELDS) | _X_FIELDS)
    others = arguments.fields(dict.fromkeys(_X_FIELDS) | _OTHER_FIELDS)
    multiply = kernel(arguments, gpu, settings).launcher(device, "out", *shared, "parts", *others)
    lay_out = stage_kernel(arguments, settings).launcher(device, *shared, *x)
    gains, arrivals, parts, workspace_bytes = _workspace_ends(arguments, settings)

    def launch(stream: int, workspace: int, out: int, *operands: int, missing: int = 0) -> None:
        staged = workspace, workspace + gains, workspace + arrivals
        lay_out(stream, *staged, *operands, missing=missing)
        multiply(stream, out, *staged, workspace + parts, *operands, missing=missing)

    return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)


def _workspace_ends(arguments: Arguments, settings: Settings) -> list[int]:
    """Returns the ends of the staged x, its tokens' gains, split-K's counters and its partial sums."""
    problem, (tiling, grid) = arguments.problem, _cut(arguments, settings)
    slots = problem.batch * grid.token_tiles * grid.steps
    gains = (
        slots * tiling.tokens
        if problem.dtype in FP8
        else problem.batch * problem.m * (problem.dtype == "fp32")
    )
    sizes = (
        slots * tiling.x_step_bytes,
        4 * gains,
        4 * arrival_count(tiling, grid),
        parts_bytes(tiling, grid),
    )
    return regions(sizes)[1:]


def _cut(arguments: Arguments, settings: Settings) -> tuple[Tiling, Grid]:
    tiling = Tiling.of(settings)
    return tiling, Grid.of(arguments.problem, tiling, len(weights_of(arguments.problem)))


def parts_bytes(tiling: Tiling, grid: Grid) -> int:
    return 4 * arrival_count(tiling, grid) * tiling.split * tiling.rows * tiling.tokens


def arrival_count(tiling: Tiling, grid: Grid) -> int:
    return grid.tiles if tiling.split > 1 else 0
