"""The host's side of quantised_skinny.cu."""

from dataclasses import replace
from itertools import product
from math import log
from operator import itemgetter
from typing import NamedTuple

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.base import STEP, WeightFormat
from lt_tuner.formats.table import format_of, formats_of
from lt_tuner.kernels import gather
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.skinny.schedule import (
    has_clusters,
    norm_numbers,
    row_blocks,
    schedule,
    schedule_choices,
    skinny_kernel,
)
from lt_tuner.problems.formats import MIXED
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS, fusion_of
from lt_tuner.problems.problem import FP8, Problem, ceil_div, round_up
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.kernel import Choices, Settings, power_of_two_below, summary_of

FILE = "quantised_skinny"
QUEUED = "queued"  # the solver for 16-bit weights
FIELDS = {
    "a": "x",
    "scale_a": "x_scales",
    "b": "codes",
    "scale_b": "scales",
    "bias": "bias",
    "alpha_b": "device_alpha",
    "addend": "bias",
    "norm": "norm",
    "residual": "residual",
}
_ROWS, _FUSED_ROWS = tuple(range(16, 129, 16)), tuple(range(16, 225, 16))
_MOST_CONVERTED_TOKENS = 8
_WARPS, _UNROLLS = (1, 2, 4, 8, 12, 16), (1, 2)
_REGISTERS_A_LANE = 2048  # of a whole SM

# Fitted to 26 problems on an H200. Costs are in steps of one row.
_STEP_COST, _TOKEN_COST, _SPLIT_COST = 8, 0.25, 300
_ENOUGH_ROWS_IN_FLIGHT = 300
_MOST_PREFETCHED_WEIGHTS = 14 * 10**6
_NARROW_SPLIT_COST = 520
_8_BIT_SPLIT_COST, _8_BIT_ROWS_IN_FLIGHT = 1000, 540  # fitted to 39 in FP8 on an H100


class _Queue(NamedTuple):
    """How a block keeps its loads in flight."""

    warps: int
    unroll: int
    late: bool
    prefetch: int


def name(problem: Problem) -> str:
    formats = formats_of(problem)
    return f"{MIXED if problem.scale_mode == MIXED else formats[0].solver if formats else QUEUED}_skinny"


def code_bits(problem: Problem) -> int:
    """Returns the bits of a weight's code, in the widest of the product's formats."""
    return max((each.bits for each in formats_of(problem)), default=16)


def step_bytes(problem: Problem) -> int:
    """Returns the size of a row's step in a stage, in the widest of the product's formats."""
    return max((each.step_bytes for each in formats_of(problem)), default=2 * STEP + 8)


def is_narrow(weights: WeightFormat) -> bool:
    """Returns whether the format has the layout of narrow.cuh."""
    return weights.bits < 8 and weights.solver == "decoding"


def takes(problem: Problem) -> bool:
    whole_vectors = problem.k % format_of(problem).spec.skinny_k == 0
    return problem.m <= MOST_SKINNY_TOKENS and problem.dtype in ("fp16", "bf16", *FP8) and whole_vectors


def choices(problem: Problem, gpu: Card) -> Choices:
    return {
        "kernel": (name(problem),),
        "rows": _FUSED_ROWS if problem.fusion else _ROWS,
        **schedule_choices(problem, gpu),
        "warps": _WARPS,
        "unroll": (*_UNROLLS, 3, 4) if code_bits(problem) in (2, 3, 8) else _UNROLLS,
    }


def guess(problem: Problem, gpu: Card) -> Settings:
    """Returns the config with the least work for the busiest SM, which is mostly one block on each."""
    offered, steps, weights = choices(problem, gpu), ceil_div(problem.k, STEP), format_of(problem)
    queues, split_cost = _four_bit_queues, _SPLIT_COST
    if weights.bits == 8:
        queues, split_cost = _fp8_queues if weights.scales_sums else _int8_queues, _8_BIT_SPLIT_COST
    elif is_narrow(weights):
        queues, split_cost = _narrow_queues, _NARROW_SPLIT_COST
    ranked = []
    for rows, split in product(_ROWS, map(int, offered["split"])):
        blocks, own_steps = problem.batch * row_blocks(problem, rows) * split, ceil_div(steps, split)
        if split > 1 and (blocks > gpu.sm_count or steps < 4 * split):
            continue
        # Large clusters leave some SMs unused.
        waves = ceil_div(blocks, gpu.sm_count if split < 4 else gpu.sm_count * 10 // 11)
        cost = waves * own_steps * (rows + _STEP_COST + _TOKEN_COST * problem.m) + split_cost * (split > 1)
        for warps, unroll, late, prefetch in queues(problem, rows, own_steps, ceil_div(blocks, gpu.sm_count)):
            settings = schedule(gpu, name(problem), rows, warps, unroll, steps, split, late, prefetch)
            if not _objection(problem, gpu, settings):
                ranked.append((cost, settings))
                break
    return min(ranked, key=itemgetter(0))[1]


def _four_bit_queues(problem: Problem, rows: int, steps: int, blocks_an_sm: int) -> list[_Queue]:
    warps = power_of_two_below(steps, 8 if blocks_an_sm == 1 else 4)
    if rows <= 32 and problem.m <= 8 and steps >= 32 and warps == 8:
        warps = 12
    unroll = 1 + ((rows + 2 * problem.m) * warps < _ENOUGH_ROWS_IN_FLIGHT and steps > 2 * warps)
    small = problem.batch * problem.n * problem.k <= _MOST_PREFETCHED_WEIGHTS
    return [_Queue(warps, unroll, late=steps > 2 * warps * unroll, prefetch=8 if small else 0)]


def _narrow_queues(problem: Problem, rows: int, steps: int, blocks_an_sm: int) -> list[_Queue]:
    """Fitted to 60 problems on an H200. After a late start, the next launch's blocks spread unevenly."""
    if problem.m > 8:
        warps, unroll = (8, 1) if blocks_an_sm == 1 else (4, 1 + (code_bits(problem) < 4))
    elif blocks_an_sm > 1 or rows > 48:
        warps, unroll = 8, 1
    else:
        warps, unroll = (12, 1) if rows > 32 else (16, 1) if steps >= 64 else (8, 2)
    fitting = (each for each in reversed(_WARPS) if each <= min(warps, steps))
    return [_Queue(each, unroll if steps > each else 1, late=False, prefetch=4) for each in fitting]


def _int8_queues(problem: Problem, rows: int, steps: int, blocks_an_sm: int) -> list[_Queue]:
    """Takes more warps than FP8 does, since decoding takes longer. Fitted to 24 problems on an H200."""
    short_rows, shared_sm_warps = (48, 8) if problem.m <= 8 else (32, 4)
    most = shared_sm_warps if blocks_an_sm > 1 else 12 if rows <= short_rows else 8
    fitting = (warps for warps in reversed(_WARPS) if warps <= min(most, max(1, steps // 2)))
    return [_Queue(warps, 1, late=steps > 2 * warps, prefetch=4) for warps in fitting]


def _fp8_queues(problem: Problem, rows: int, steps: int, blocks_an_sm: int) -> list[_Queue]:
    """Ranks queues by having enough warps to hide the decoding, and then by their bytes in flight."""

    def misfit(queue: _Queue) -> tuple[bool, float]:
        in_flight = blocks_an_sm * rows * queue.warps * queue.unroll
        return blocks_an_sm * queue.warps < 8, abs(log(in_flight / _8_BIT_ROWS_IN_FLIGHT)) + queue.unroll / 20

    queues = (
        _Queue(warps, unroll, late=True, prefetch=4)
        for warps, unroll in product(_WARPS, _UNROLLS)
        if warps <= (16 if problem.m <= 8 else 8) and warps * unroll <= max(1, steps * 2 // 3)
    )
    return sorted(queues, key=misfit)


def kernel(arguments: Arguments, gpu: Card, settings: Settings) -> Kernel:
    problem, rows, siblings = arguments.problem, settings["rows"], arguments.siblings
    is_fused, is_gathered = problem.fusion or problem.top_k, any(arguments.orders)
    if reason := _objection(problem, gpu, settings):
        raise UnsupportedError(reason)
    decoder = arguments.fastest_decoder if problem.m <= _MOST_CONVERTED_TOKENS else arguments.decoder
    is_batch = problem.batch > 1 or problem.top_k
    strides = [each.strides("a", "b", "scale_b") if is_batch else [0, 0, 0] for each in siblings]
    (stride_x, *_), stride_codes, stride_scales = zip(*strides, strict=True)
    launch = skinny_kernel(
        problem,
        {**settings, "kernel": FILE},
        blocks_a_batch=row_blocks(problem, rows),
        outputs=rows * _tokens(problem),
        depth=STEP,
        step_bytes=rows * step_bytes(problem),
        constants={
            "alpha": [alpha for each in siblings for alpha in each.alphas],
            "m": problem.m,
            "n": [each.problem.n for each in siblings],
            "stride_x": gather.copy_bytes(problem) if is_gathered else stride_x,
            "stride_codes": stride_codes,
            "stride_scales": stride_scales,
            "x_grid": siblings[0].grid("scale_a"),
            "grid": [each.grid("scale_b") for each in siblings],
            "norm_numbers": norm_numbers(arguments.bindings),
            **dict.fromkeys(("up_row", "swiglu")),
        },
        shared_bytes=_shared_bytes(problem, settings),
        BLOCK_TOKENS=_tokens(problem),
        GATHERED=is_gathered,
        # In a model, the weights would push out of L2 what the kernels between ours write and read.
        # 16-bit weights gain nothing from it.
        EVICT_FIRST=bool(problem.fusion) and not problem.top_k and gpu.capability == (9, 0),
        **{**decoder, "BLOCKWISE": False},  # it scales every step, so all modes share a binary
        **arguments.epilogue,
    )
    if not (is_fused and has_clusters(gpu) and launch.blocks <= gpu.sm_count):
        return launch
    # Under PDL, blocks pile up on the SMs that fall idle first, and take twice as long there. With over half
    # of the shared memory, each gets an SM of its own.
    return replace(launch, shared_bytes=max(launch.shared_bytes, gpu.shared_bytes // 2 + 2**10))


def plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan:
    launch = kernel(arguments, gpu, settings).launcher(device, None, "out", *arguments.fields(FIELDS))
    return gather.before(Plan.of_launch(launch, device, summary_of(settings)), arguments, gpu, device)


def _tokens(problem: Problem) -> int:
    return round_up(problem.m, 2 if problem.m <= 4 else 8)


def _shared_bytes(problem: Problem, settings: Settings) -> int:
    """Returns the size of the stages, or of the sums that take over their memory."""
    rows, tokens = settings["rows"], _tokens(problem)
    stage = rows * step_bytes(problem) + 2 * STEP * (tokens + fusion_of(problem).norm)
    return int(settings["warps"] * max(settings["unroll"] * stage, 4 * tokens * (rows + 4)))


def _objection(problem: Problem, gpu: Card, settings: Settings) -> str | None:
    rows, tokens, fusion = settings["rows"], _tokens(problem), fusion_of(problem)
    registers = ceil_div(tokens, 8) * (16 + rows // 4) + 56  # x, the sums and the rest
    if code_bits(problem) == 8:
        registers += 6 * ceil_div(tokens, 8) + 16  # a step's own sums, scales and wider codes
    registers += (tokens // 2 + 4) * fusion.norm
    if registers > min(
        240 if formats_of(problem) else 255, _REGISTERS_A_LANE // round_up(settings["warps"], 4)
    ):
        return "the sums do not fit in registers"
    inbox_bytes = fusion.sides * (4 * tokens * rows + 256)
    fusion_bytes = 4 * tokens * (settings["warps"] + 8) * fusion.norm + 2 * tokens * rows * fusion.residual
    if _shared_bytes(problem, settings) + inbox_bytes + fusion_bytes > gpu.shared_bytes:
        return "the loads in flight do not fit in shared memory"
    return None
