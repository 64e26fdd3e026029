"""The fused gemv's untuned configs, fitted to whole decoder layers on an H100."""

from typing import NamedTuple

from lt_tuner.cuda.device import Card
from lt_tuner.ops.matmul.gemv import step_depth
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import MOST_TOKENS, fusion_of
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.kernel import Settings, power_of_two_below
from lt_tuner.solvers.skinny import row_blocks, schedule, splits

_LONG_K = 96  # steps of gemv_mma
_MANY_WAVES = 2.5  # of blocks of 16 rows


class _Block(NamedTuple):
    rows: int
    warps: int  # for each side of a gate
    unroll: int
    prefetch: int = 4
    waves: int = 1  # up to which K is split


def for_one_row(problem: Problem, gpu: Card) -> Settings:
    """With a norm or a gate, whose work for each warp pays off only over several steps."""
    sides, steps = fusion_of(problem).sides, ceil_div(problem.k, step_depth("gemv_rows", problem))
    rows = power_of_two_below(row_blocks(problem, 1) / gpu.sm_count, 4 * sides)
    warps = power_of_two_below(steps / 2, 8 // sides)
    return schedule(gpu, "gemv_rows", rows, warps, sides, steps, prefetch=4) | {"warps": warps * sides}


def for_tensor_cores(problem: Problem, gpu: Card) -> Settings:
    fusion, steps = fusion_of(problem), ceil_div(problem.k, step_depth("gemv_mma", problem))
    block = (_gate if fusion.gate else _no_gate)(problem, row_blocks(problem, 16) / gpu.sm_count, steps)
    split = splits(gpu, block.waves * gpu.sm_count / row_blocks(problem, block.rows), steps / 24)
    warps = power_of_two_below(steps / split / block.unroll, block.warps)
    settings = schedule(gpu, "gemv_mma", block.rows, warps, block.unroll, steps, split, True, block.prefetch)
    return settings | {"warps": warps * fusion.sides}


def _gate(problem: Problem, waves: float, steps: int) -> _Block:
    unroll = 4 if steps >= _LONG_K else 2
    if problem.m <= 8:
        return _Block(16, 4, unroll)
    if waves < _MANY_WAVES:
        return _Block(16, 4, 2)
    # Taller blocks read x half as often.
    if problem.m <= MOST_TOKENS:
        return _Block(32, 4, 2)
    # Few blocks need more warps each to hide the norm's arithmetic.
    return _Block(32, 4, 1) if waves <= 4 else _Block(32, 2, unroll)


def _no_gate(problem: Problem, waves: float, steps: int) -> _Block:
    is_deep = steps >= 2 * _LONG_K
    if problem.m <= MOST_TOKENS:
        if waves <= 1 and not fusion_of(problem).norm:
            return _Block(16, 16, 4) if is_deep else _Block(16, 16, 2, prefetch=2)
        return _Block(16, 8 if waves < _MANY_WAVES else 4, 4)
    if waves >= _MANY_WAVES:
        return _Block(32, 4, 2, prefetch=2, waves=3)
    rows, warps, unroll = (32, 4, 4) if waves > 1 and is_deep else (16, 8, 2)
    return _Block(rows, warps, unroll, prefetch=2, waves=2)
