"""The fused kernels' untuned configs, fitted to whole decoder layers on an H100."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from lt_tuner.cuda.device import Card
from lt_tuner.formats.base import STEP
from lt_tuner.formats.table import formats_of
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.gemv import step_depth
from lt_tuner.kernels.skinny.schedule import row_blocks, schedule, splits
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import MOST_TOKENS, fusion_of
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.kernel import Settings, power_of_two_below

_LONG_K = 96  # steps of gemv_mma
_MANY_WAVES = 2.5  # of blocks of 16 rows
_SPLIT_COSTS = {1: 1.0, 2: 1.45, 4: 1.65}


class _Block(NamedTuple):
    rows: int
    warps: int  # for each side of a GLU
    unroll: int
    prefetch: int = 4
    waves: int = 1  # up to which K is split


def for_one_row(problem: Problem, gpu: Card) -> Settings:
    """Returns the config for a norm or a GLU, whose work in each warp pays only over several steps."""
    sides, steps = fusion_of(problem).sides, ceil_div(problem.k, step_depth("gemv_rows", problem))
    rows = power_of_two_below(row_blocks(problem, 1) / gpu.sm_count, 4 * sides)
    warps = power_of_two_below(steps / 2, 8 // sides)
    return schedule(gpu, "gemv_rows", rows, warps, sides, steps, prefetch=4) | {"warps": warps * sides}


def for_one_row_and_residual(problem: Problem, gpu: Card, unfused: Settings) -> Settings:
    steps = ceil_div(problem.k, step_depth("gemv_rows", problem))
    if steps >= 32 and problem.n >= 8 * gpu.sm_count:
        return schedule(gpu, "gemv_rows", 2, 8, 4, steps, prefetch=4)
    # After attention, which has little to read, the prefetch must not hold that up.
    return unfused | {"prefetch": min(unfused["prefetch"], 2 if problem.n * problem.k <= 2**22 else 8)}


def for_tensor_cores(problem: Problem, gpu: Card) -> Settings:
    fusion, steps = fusion_of(problem), ceil_div(problem.k, step_depth("gemv_mma", problem))
    block = (_glu_block if fusion.glu else _plain_block)(
        problem, row_blocks(problem, 16) / gpu.sm_count, steps
    )
    split = splits(gpu, block.waves * gpu.sm_count / row_blocks(problem, block.rows), steps / 24)
    warps = power_of_two_below(steps / split / block.unroll, block.warps)
    settings = schedule(gpu, "gemv_mma", block.rows, warps, block.unroll, steps, split, True, block.prefetch)
    return settings | {"warps": warps * fusion.sides}


def _glu_block(problem: Problem, waves: float, steps: int) -> _Block:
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


def _plain_block(problem: Problem, waves: float, steps: int) -> _Block:
    is_deep = steps >= 2 * _LONG_K
    if problem.m <= MOST_TOKENS:
        if waves <= 1 and not fusion_of(problem).norm:
            return _Block(16, 16, 4) if is_deep else _Block(16, 16, 2, prefetch=2)
        if problem.m <= 8 and waves <= 2 and not fusion_of(problem).norm:
            return _Block(16, 16, 2)
        # With short turns, an SM has registers for a third block.
        return _Block(16, 8 if waves < _MANY_WAVES else 4, 2 if 2 < waves < _MANY_WAVES else 4)
    if waves > 2:
        return _Block(32, 4, 2, prefetch=8, waves=3)
    rows, warps, unroll = (32, 4, 4) if waves > 1 and is_deep else (16, 8, 2)
    return _Block(rows, warps, unroll, prefetch=2, waves=2)


def suits_queues(problem: Problem) -> bool:
    return problem.n * problem.k >= (2**19 if problem.m > MOST_TOKENS else 2**22)


def for_queues(problem: Problem, gpu: Card) -> Iterator[Settings]:
    """Yields configs of the quantised kernel for 16-bit weights, the best first, as fitted on an H200."""
    fusion, offered, steps = fusion_of(problem), skinny.choices(problem, gpu), ceil_div(problem.k, STEP)
    shapes = []
    for rows, split in product(map(int, offered["rows"]), map(int, offered["split"][:2])):
        waves = ceil_div(row_blocks(problem, rows) * split, gpu.sm_count)
        # Taller ones spill their sums, or leave no room for a second block that would hide their start.
        tallest = 64 if waves > 2 else 80 if problem.m > MOST_TOKENS else 160
        if rows <= tallest and (split == 1 or (waves == 1 and steps >= 16)):
            cost = ceil_div(steps, split) * (waves * rows + (waves - 1) * problem.m) + 100 * split
            shapes.append((cost, rows, split, waves))
    for _, rows, split, waves in sorted(shapes):
        most = 8 if waves == 1 and rows <= (48 if problem.m <= 8 else 32) else 4
        warps = max(fusion.sides, power_of_two_below(steps / split * fusion.sides, most))
        yield schedule(gpu, skinny.name(problem), rows, warps, 1, steps, split, prefetch=4)


def for_decoding(problem: Problem, gpu: Card) -> Iterator[Settings]:
    """Yields configs for quantised weights, the best first. Some may not fit the card."""
    fusion, offered, steps = fusion_of(problem), skinny.choices(problem, gpu), ceil_div(problem.k, STEP)
    bits, is_narrow = skinny.code_bits(problem), all(map(skinny.is_narrow, formats_of(problem)))
    # What the launch before leaves time for. A deep product follows a GLU, which is long.
    most = 16 if problem.k > problem.n else 8 if fusion.glu and bits == 8 else 4
    prefetch = max(2, power_of_two_below(problem.n * steps * skinny.step_bytes(problem) / 3e6, most))
    shapes = []
    for rows, split in product(map(int, offered["rows"]), map(int, offered["split"])):
        waves = ceil_div(row_blocks(problem, rows) * split, gpu.sm_count)
        if (waves == 1 or (rows <= 64 and split == 1)) and split <= min(4, max(1, steps // 8)):
            cost = waves * (rows + 4) / split * _SPLIT_COSTS[split] * (1.1 if waves > 1 else 1)
            shapes.append((cost, rows, split, waves))
    for _, rows, split, waves in sorted(shapes):
        own = ceil_div(steps, split)
        best, unroll = (8, 1) if fusion.glu or rows > 64 or waves > 1 else _decoding_queue(problem, rows, own)
        if is_narrow and waves == 1 and (problem.m <= 8 if fusion.glu else rows <= 32 and own >= 64):
            best, unroll = 12 if fusion.glu else 16, 1
        # An SM needs eight warps to hide the decoding, so a shorter block comes before fewer of them.
        for warps in (best, 8) if own >= 8 else (power_of_two_below(own, 4) * fusion.sides,):
            turn = warps // fusion.sides * unroll
            late = bits == 8 or (own > 2 * turn and not (is_narrow and warps == 16))
            yield schedule(gpu, skinny.name(problem), rows, warps, unroll, steps, split, late, prefetch)


def _decoding_queue(problem: Problem, rows: int, steps: int) -> tuple[int, int]:
    """Returns a block's warps, and the steps that each has in flight."""
    has_8_bits = skinny.code_bits(problem) == 8
    if problem.m > (8 if has_8_bits else MOST_TOKENS):  # more warps would leave too few registers
        return 8, 1
    if rows > 32 or fusion_of(problem).norm or steps < 16:
        return 12 if steps >= 24 else 8, 1
    if steps < 64 or (rows == 32 and has_8_bits):
        return 16, 1
    return 16 if rows == 16 else 12, 2
