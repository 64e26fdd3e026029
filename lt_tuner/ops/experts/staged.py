"""Sorted slots through the decoding kernels' tiled loop, for weights of any format.

Each product follows a launch that stages its rows. Gate and up share both launches if one decoder and one
order of columns serve them. Otherwise the gate's sums wait for up's in the workspace.
"""

from dataclasses import replace
from itertools import product
from math import ceil, sqrt
from operator import itemgetter
from typing import NamedTuple

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.formats.base import STEP
from lt_tuner.formats.spec import regions
from lt_tuner.formats.table import format_in
from lt_tuner.kernels.grouped.launch import token_tiles
from lt_tuner.kernels.tiled import launch as tiled
from lt_tuner.kernels.tiled import stage
from lt_tuner.kernels.tiled.launch import Grid, Tiling
from lt_tuner.ops.experts.operands import (
    StackArguments,
    places_of,
    product_of,
    routing_defines,
    swiglu_numbers,
    weight_operands,
)
from lt_tuner.ops.experts.slots import sort_kernel, sum_kernel
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import Stack, experts_in_use, slots, stacks_of
from lt_tuner.problems.formats import DESC_ACT
from lt_tuner.problems.fusion import EXPERT_GLUS, fusion_of
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, Settings, power_of_two_below, summary_of

NAME = "experts_staged"
FILES = (tiled.FILE, stage.FILE)
_TOKENS = (16, 32, 64, 96, 128, 160, 192)
_GROUPS, _TILES, _SPLITS = (1, 2, 3), (1, 2), (1, 2, 4)
_PREFETCHED_BYTES = 8 * 2**20


class _Launch(NamedTuple):
    role: str  # "gate_up", "gate", "up" or "down"
    arguments: StackArguments
    tiling: Tiling
    grid: Grid


def choices(gpu: Card) -> Choices:
    own = {"groups": _GROUPS, "tiles": _TILES}
    tokens = tuple(each for each in _TOKENS if each <= 128 or gpu.has_wgmma)
    return {
        "kernel": (NAME,),
        "tokens": tokens,
        **own,
        **{f"down_{name}": each for name, each in own.items()},
        "down_split": _SPLITS,
    }


def guess(problem: Problem, gpu: Card) -> Settings:
    """Takes tiles with room for a busy expert, or lower ones where a format needs too many registers."""
    mean, offered = slots(problem) / problem.experts, choices(gpu)
    busy = min(problem.m, mean + 2.5 * sqrt(mean))
    # The decoding's latency shows unless each SM has four warpgroups.
    warpgroups = experts_in_use(problem) * ceil_div(problem.k, 128)
    parts = min(4 * gpu.sm_count / warpgroups, problem.n / 2 / STEP / 8)
    for most, most_split in product(offered["tokens"][::-1], _SPLITS[::-1]):
        tokens = next(each for each in _TOKENS if each >= busy / ceil(busy / most))
        # With few tokens a warp takes more rows, over which it spreads the cost of a step.
        glu = (1, 2) if tokens <= 64 else (2, 1) if tokens <= 128 else (3, 1)
        down = (1, 2, power_of_two_below(parts, most_split)) if tokens <= 32 else (2, 1, 1)
        settings = dict(zip(offered, (NAME, tokens, *glu, *down), strict=True))
        launches = _launches(problem, gpu, settings)
        if not any(tiled.objection(each.arguments.problem, each.tiling, each.grid, gpu) for each in launches):
            break
    return settings


def _tile_count(problem: Problem, tokens: int) -> int:
    return token_tiles(slots(problem), problem.experts, tokens)


def _place_count(problem: Problem) -> int:
    return round_up(slots(problem) + 7 * min(problem.experts, slots(problem)), 8)


def _launches(problem: Problem, gpu: Card, settings: Settings) -> list[_Launch]:
    def launch(role: str, *stacks: Stack) -> _Launch:
        prefix, tokens = "down_" * (role == "down"), settings["tokens"]
        groups, tiles = settings[prefix + "groups"], settings[prefix + "tiles"]
        stages = 3 if tokens > 64 or not gpu.has_wgmma else 4
        tiling = Tiling(tokens, groups, tiles, 1, settings.get(prefix + "split", 1), stages)
        n = problem.k if role == "down" else problem.n // 2
        own = replace(
            product_of(stacks[0], problem.dtype, _place_count(problem)), n=n, experts=problem.experts
        )
        grid = Grid.of(own.at(_tile_count(problem, tokens) * tokens), tiling, len(stacks))
        return _Launch(role, StackArguments(own, stacks=stacks), tiling, grid)

    *first, down = stacks_of(problem)
    gate, up = first[0], first[-1]
    has_one_order = gate is up or not gate.scale_mode.endswith(DESC_ACT)
    if gate.scale_mode == up.scale_mode and has_one_order and not format_in(gate.scale_mode).scales_sums:
        return [launch("gate_up", gate, up), launch("down", down)]
    return [launch("gate", gate), launch("up", up), launch("down", down)]


def kernels(problem: Problem, gpu: Card, settings: Settings, bindings: Bindings) -> list[Kernel]:
    """Lists each product and its staging, and then the sort and the sum."""
    found, routing, tokens = [], routing_defines(problem, bindings), settings["tokens"]
    for at, (role, arguments, tiling, grid) in enumerate(_launches(problem, gpu, settings)):
        own, stack = arguments.problem, arguments.stacks[0]
        first_wave = min(grid.tiles * tiling.split, 4 // tiling.groups * gpu.sm_count)
        step_bytes = first_wave * tiling.rows * format_in(stack.scale_mode).step_bytes
        gemm = tiled.kernel_on(arguments, gpu, tiling, grid).amended(
            {
                "stride_bias": own.n if role == "down" else problem.n,
                "up_row": stack.n - own.n,
                "prefetching_blocks": first_wave,
                "prefetched_steps": ceil_div(_PREFETCHED_BYTES, step_bytes),
                "swiglu": swiglu_numbers(bindings),
            },
            GATE=EXPERT_GLUS.index(fusion_of(problem).glu) * role.endswith("up"),
            OUT="fp32" if role == "gate" else problem.dtype,
            **routing,
        )
        # The first waits for the sort, whose tiles the product reads as soon as it starts.
        staging = stage.kernel(
            arguments.at(slots(problem)), own.m, grid.steps, tiled.arrival_count(tiling, grid), early=at > 0
        )
        found += [
            gemm,
            staging.amended(
                {"stride_scales": arguments.matrix_strides[-1]},
                SORTED=role == "down",
                ORDERED=stack.scale_mode.endswith(DESC_ACT),
                **routing,
            ),
        ]
    return [
        *found,
        sort_kernel(problem, bindings, tokens, _tile_count(problem, tokens)),
        sum_kernel(problem, bindings),
    ]


def plan(problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
    gpu = card(device.index)
    launches, (*pairs, of_sort, of_sum) = (
        _launches(problem, gpu, settings),
        kernels(problem, gpu, settings, bindings),
    )
    sort = of_sort.launcher(device, "tiles", "places", "ids")
    add_up = of_sum.launcher(device, "out", "results", "places", "weights")
    count, inner, last = _place_count(problem), problem.n // 2, launches[-1]
    *starts, workspace_bytes = regions(
        (
            16 * _tile_count(problem, settings["tokens"]),
            4 * slots(problem),
            4 * tiled.arrival_count(last.tiling, last.grid),
            tiled.parts_bytes(last.tiling, last.grid),
            2 * count * STEP * max(each.grid.steps for each in launches),
            4 * count * inner * (len(launches) > 2),
            2 * count * max(inner, problem.k),  # the GLU's results, and once those are staged, down's
        )
    )
    steps = []
    for (role, arguments, *_), gemm, staging in zip(launches, pairs[::2], pairs[1::2], strict=True):
        stack, bias = arguments.stacks[0], "bias_down" if role == "down" else "bias_gate_up"
        own = places_of(problem, f"scale_{stack.name}", bias, *weight_operands(arguments.stacks))
        steps.append(
            (
                role,
                staging.launcher(device, "staged", "arrivals", "places", "x", "ids", "scales"),
                gemm.launcher(
                    device,
                    "staged",
                    "arrivals",
                    "parts",
                    "tiles",
                    "gates",
                    "out",
                    "bias",
                    "codes",
                    "scales",
                    "device_alphas",
                ),
                itemgetter(*own),
                format_in(stack.scale_mode).order_at(stack.n, stack.k),
                problem.n * (role == "up" and problem.has_bias),
            )
        )
    routing = itemgetter(*places_of(problem, "ids", "weights"))

    def launch(stream: int, workspace: int, out: int, *operands: int) -> None:
        (ids, weights), operands = routing(operands), (*operands, 0)
        tiles, places, arrivals, parts, staged, gates, results = [workspace + start for start in starts]
        sort(stream, tiles, places, ids)
        for role, lay_out, multiply, own, order_at, bias_at in steps:
            scales, bias, *matrices = own(operands)
            lay_out(
                stream,
                staged,
                arrivals,
                places,
                results if role == "down" else operands[0],
                ids,
                scales + order_at,
            )
            multiply(
                stream,
                staged,
                arrivals,
                parts,
                tiles,
                gates,
                gates if role == "gate" else results,
                bias + bias_at,
                *matrices,
            )
        add_up(stream, out, results, places, weights)

    return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)
