"""How kernels/four_bit_tiled.cu may cut up a problem, and a guess at the fastest way."""

from itertools import product
from typing import NamedTuple

from lt_tuner.cuda.device import Card
from lt_tuner.problems.four_bit import Places
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.kernels.base import Choices, Settings
from lt_tuner.solvers.kernels.four_bit_launch import STEP

NAME = "four_bit_tiled"
_TOKENS = (16, 32, 64, 96, 128, 192, 256)
_GROUPS, _TILES, _UNROLLS, _STAGES = (1, 2, 3), (1, 2), (1, 2, 4), (3, 4, 6, 8)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_SPLIT_BLOCKS_AN_SM = 3
_ROOMY_SHARED_BYTES = 128 * 2**10  # leaves the weights in flight as much L1 again

# Rough costs on one Hopper SM, in clocks. They are worked out from its rates, and only rank the tilings.
_L2_BYTES_A_CLOCK, _MEMORY_BYTES_A_CLOCK = 36, 18
_LOAD_LATENCY, _BLOCK_START, _SPLIT_HANDOVER = 1400, 2500, 2500
_INSTRUCTIONS_A_TILE_STEP, _INSTRUCTIONS_A_STEP = 170, 70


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
    def step_bytes(self) -> int:
        """Of x."""
        return self.tokens * STEP * 2

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.step_bytes + 16)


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
    offered = [tokens for tokens in _TOKENS if tokens <= 128 or _has_wgmma(gpu)]
    enough = next((tokens for tokens in offered if tokens >= problem.m), offered[-1])
    return {
        "kernel": (NAME,),
        "tokens": tuple(tokens for tokens in offered if min(enough // 2, 64) <= tokens <= enough),
        "groups": _GROUPS,
        "tiles": _TILES,
        "unroll": _UNROLLS,
        "split": _SPLITS,
        "stages": _STAGES,
        "prefetch": (0, 4, 16) if gpu.capability >= (9, 0) else (0,),
    }


def objection(tiling: Tiling, grid: Grid, gpu: Card) -> str | None:
    registers = tiling.tiles * (tiling.tokens // 2 + 20 * tiling.unroll + 8) + (40 if _has_wgmma(gpu) else 80)
    if registers > (255 if tiling.groups < 3 else 168):
        return "the sums and the loads in flight do not fit in registers"
    if tiling.shared_bytes > (227 if gpu.capability in ((9, 0), (10, 0)) else 99) * 2**10:
        return "the stages do not fit in shared memory"
    if tiling.split * tiling.unroll > grid.steps:
        return "K is too short for so many parts"
    if tiling.split > 1 and grid.tiles * tiling.split > _MOST_SPLIT_BLOCKS_AN_SM * gpu.sm_count:
        return "the card is full without splitting K so far"
    return None


def guess(problem: Problem, gpu: Card) -> Settings:
    offered, matrices = choices(problem, gpu), len(Places.of(problem).weights)
    ranked = []
    for tokens, groups, tiles, unroll in product(map(int, offered["tokens"]), _GROUPS, _TILES, _UNROLLS):
        whole = Tiling(tokens, groups, tiles, unroll, 1, _STAGES[0])
        grid = Grid.of(problem, whole, matrices)
        for split in _SPLITS:
            if objection(tiling := whole._replace(split=split), grid, gpu):
                break
            ranked.append((_clocks(tiling, grid, gpu), tiling, grid))
    _, best, grid = min(ranked)
    for stages in _STAGES:
        deeper = best._replace(stages=stages)
        if stages * best.step_bytes <= _ROOMY_SHARED_BYTES and not objection(deeper, grid, gpu):
            best = deeper
    return {"kernel": NAME, **best._asdict(), "prefetch": offered["prefetch"][:2][-1]}


def _clocks(tiling: Tiling, grid: Grid, gpu: Card) -> float:
    weight_bytes, sum_bytes = tiling.rows * STEP * 5 // 8, 4 * tiling.rows * tiling.tokens
    limits = (
        tiling.rows * tiling.tokens / 16,  # the tensor cores
        max(tiling.groups, 2) * (tiling.tiles * _INSTRUCTIONS_A_TILE_STEP + _INSTRUCTIONS_A_STEP),
        (tiling.step_bytes + weight_bytes) / _L2_BYTES_A_CLOCK,
        weight_bytes / grid.token_tiles / _MEMORY_BYTES_A_CLOCK,
        _LOAD_LATENCY / tiling.unroll,
    )
    steps = ceil_div(grid.steps, tiling.unroll * tiling.split) * tiling.unroll
    block = _BLOCK_START + steps * (max(limits) + sum(limits) / 20) + sum_bytes / 2 / _L2_BYTES_A_CLOCK
    if tiling.split > 1:
        block += _SPLIT_HANDOVER + (tiling.split + 1) * sum_bytes / _L2_BYTES_A_CLOCK
    return ceil_div(grid.tiles * tiling.split, gpu.sm_count) * block


def _has_wgmma(gpu: Card) -> bool:
    return gpu.capability == (9, 0)
