"""Four launches: a sort of the slots by expert, the tile kernel for each matrix, and the weighted sum."""

from dataclasses import replace
from itertools import accumulate

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.formats.spec import WORKSPACE_ALIGNMENT
from lt_tuner.kernels.grouped import launch as tiled
from lt_tuner.kernels.grouped.launch import GroupedProduct
from lt_tuner.ops.experts.operands import expert_scales, routing_defines
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import experts_in_use, slots
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, Settings, summary_of

NAME = "experts_tiled"
FILES = (tiled.FILE, "sort_slots", "sum_slots")
_SORT_THREADS, _MOST_SORT_BLOCKS, _SUM_THREADS = 1024, 32, 128


def choices() -> Choices:
    return {
        "kernel": (NAME,),
        "rows": tiled.ROWS[1:],
        "tokens": tiled.TOKENS,
        "down_rows": tiled.ROWS,
        "down_tokens": tiled.TOKENS,
    }


def guess(problem: Problem, gpu: Card) -> Settings:
    settings: Settings = {"kernel": NAME}
    for prefix, product in _products(problem).items():
        settings[f"{prefix}rows"], settings[f"{prefix}tokens"] = tiled.guess(
            product, gpu, experts_in_use(problem)
        )
    return settings


def kernels(problem: Problem, gpu: Card, settings: Settings, bindings: Bindings) -> list[Kernel]:
    products = [
        tiled.kernel(each, gpu, *_tile(settings, prefix)) for prefix, each in _products(problem).items()
    ]
    return [*products, _sort(problem, bindings), _sum(problem, bindings)]


def plan(problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
    products, fields = _products(problem), ("scales", "offsets")
    glu = tiled.launcher(products[""], device, *_tile(settings, ""), *fields, "rows_of_x")
    down = tiled.launcher(products["down_"], device, *_tile(settings, "down_"), *fields)
    sort = _sort(problem, bindings).launcher(device, "offsets", "tokens", "places", "ids")
    add_up = _sum(problem, bindings).launcher(device, "out", "results", "places", "weights")
    count = slots(problem)
    sizes = 4 * problem.experts, 4 * count, 4 * count, count * problem.n, 2 * count * problem.k
    *starts, workspace_bytes = accumulate((round_up(size, WORKSPACE_ALIGNMENT) for size in sizes), initial=0)

    def launch(stream: int, workspace: int, out: int, *operands: int) -> None:
        x, first, second, ids, weights, *scales = operands
        offsets, tokens, places, hidden, results = [workspace + start for start in starts]
        first_scales, second_scales = scales or (0, 0)
        sort(stream, offsets, tokens, places, ids)
        glu(stream, workspace, hidden, x, first, first_scales, offsets, tokens)
        down(stream, workspace, results, hidden, second, second_scales, offsets)
        add_up(stream, out, results, places, weights)

    return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)


def _tile(settings: Settings, prefix: str) -> tuple[int, int]:
    return settings[f"{prefix}rows"], settings[f"{prefix}tokens"]


def _products(problem: Problem) -> dict[str, GroupedProduct]:
    """Returns the two grouped GEMMs, by the prefix of their settings."""
    m, inner, dtype, groups = slots(problem), problem.n // 2, problem.dtype, problem.experts
    first, second = (expert_scales(problem, name) for name in ("gate_up", "down"))
    down = GroupedProduct(m=m, n=problem.k, k=inner, dtype=dtype, groups=groups, scales=second)
    glu = replace(down, n=inner, k=problem.k, scales=first, glu=problem.fusion, gathers=True)
    return {"": glu, "down_": down}


def _sort(problem: Problem, bindings: Bindings) -> Kernel:
    count = slots(problem)
    blocks = min(ceil_div(count, _SORT_THREADS), _MOST_SORT_BLOCKS)
    return Kernel(
        Variant.of("sort_slots", **routing_defines(problem, bindings)),
        blocks=blocks,
        threads=min(round_up(count, 128), _SORT_THREADS),
        constants={"slots": count, "share": ceil_div(count, blocks)},
    )


def _sum(problem: Problem, bindings: Bindings) -> Kernel:
    width = 1 if problem.k % 8 else 8
    blocks, routing = ceil_div(problem.k // width, _SUM_THREADS), routing_defines(problem, bindings)
    return Kernel(
        Variant.of("sum_slots", OUT=problem.dtype, WIDTH=width, THREADS=_SUM_THREADS, **routing),
        blocks=problem.m * blocks,
        threads=_SUM_THREADS,
        constants={"packs_a_token": problem.k // width, "blocks_a_token": blocks},
    )
