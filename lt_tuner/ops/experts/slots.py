"""The launches that sort slots into places by their experts, and that add up each token's results."""

from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.ops.experts.operands import routing_defines
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import slots
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Bindings

FILES = ("sort_slots", "sum_slots")
_SORT_THREADS, _MOST_SORT_BLOCKS, _SUM_THREADS = 1024, 32, 128


def sort_kernel(problem: Problem, bindings: Bindings, tile_tokens: int = 0, tile_count: int = 0) -> Kernel:
    count = slots(problem)
    blocks = min(ceil_div(count, _SORT_THREADS), _MOST_SORT_BLOCKS)
    return Kernel(
        Variant.of("sort_slots", TILE_TOKENS=tile_tokens, **routing_defines(problem, bindings)),
        blocks=blocks,
        threads=min(round_up(count, 128), _SORT_THREADS),
        constants={"slots": count, "share": ceil_div(count, blocks), "tile_count": tile_count},
    )


def sum_kernel(problem: Problem, bindings: Bindings) -> Kernel:
    width = 1 if problem.k % 8 else 8
    blocks, routing = ceil_div(problem.k // width, _SUM_THREADS), routing_defines(problem, bindings)
    return Kernel(
        Variant.of("sum_slots", OUT=problem.dtype, WIDTH=width, THREADS=_SUM_THREADS, **routing),
        blocks=problem.m * blocks,
        threads=_SUM_THREADS,
        constants={"packs_a_token": problem.k // width, "blocks_a_token": blocks},
    )
