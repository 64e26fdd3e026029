"""The fused gemv's untuned configs, fitted to the layers of seven models on an H100."""

from lt_tuner.cuda.device import Card
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import MOST_TOKENS, fusion_of
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.kernel import Settings, power_of_two_below
from lt_tuner.solvers.skinny import row_blocks, schedule, splits

_PREFETCH = 4
_LONG_K = 96  # steps of gemv_mma
_MANY_WAVES = 2.5


def for_one_row(problem: Problem, gpu: Card) -> Settings:
    """With a norm or a gate, whose work for each block pays off only over several turns."""
    sides, steps = fusion_of(problem).sides, ceil_div(problem.k, 256)
    rows = power_of_two_below(row_blocks(problem, 1) / gpu.sm_count, 4 * sides)
    warps = power_of_two_below(steps / 2, 8 // sides)
    return _schedule(problem, gpu, "gemv_rows", rows, warps, sides, steps)


def for_tensor_cores(problem: Problem, gpu: Card) -> Settings:
    fusion, steps = fusion_of(problem), ceil_div(problem.k, 32)
    waves = row_blocks(problem, 16) / gpu.sm_count
    rows, warps, unroll, blocks_an_sm = (_gate if fusion.gate else _no_gate)(problem, waves, steps)
    split = splits(gpu, blocks_an_sm * gpu.sm_count / row_blocks(problem, rows), steps / 24)
    warps = power_of_two_below(steps / split / unroll, warps)
    return _schedule(problem, gpu, "gemv_mma", rows, warps, unroll, steps, split)


def _gate(problem: Problem, waves: float, steps: int) -> tuple[int, int, int, int]:
    """Rows, warps a side, unroll, and the blocks for each SM up to which K is split."""
    unroll = 4 if steps >= _LONG_K else 2
    if problem.m <= 8:
        return 16, 4, unroll, 1
    if waves < _MANY_WAVES:
        return 16, 4, 2, 1
    # Taller blocks read x half as often.
    return (32, 4, 2, 1) if problem.m <= MOST_TOKENS else (32, 2, unroll, 1)


def _no_gate(problem: Problem, waves: float, steps: int) -> tuple[int, int, int, int]:
    if problem.m <= MOST_TOKENS:
        if waves <= 1 and not fusion_of(problem).norm:
            return 16, 16, 2, 1
        return 16, 8 if waves < _MANY_WAVES else 4, 4, 1
    if waves >= _MANY_WAVES:
        return 32, 4, 2, 3
    return (32, 4, 4, 2) if waves > 1 and steps >= 3 * _LONG_K else (16, 8, 2, 2)


def _schedule(
    problem: Problem, gpu: Card, kernel: str, rows: int, warps: int, unroll: int, steps: int, split: int = 1
) -> Settings:
    """A gate's block has so many warps for each of its matrices."""
    settings = schedule(gpu, kernel, rows, warps, unroll, steps, split, prefetch=_PREFETCH)
    return {**settings, "warps": warps * fusion_of(problem).sides}
