"""Two launches of the skinny kernels: the GLU for each slot, and then down and the sum for each token."""

from dataclasses import replace
from operator import itemgetter

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.base import STEP
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.gemv import gemv_kernel, step_depth
from lt_tuner.kernels.skinny.schedule import has_clusters
from lt_tuner.ops.experts.operands import (
    StackArguments,
    format_of_stack,
    places_of,
    product_of,
    routing_defines,
    swiglu_numbers,
    weight_operands,
)
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import Stack, slots, stacks_of
from lt_tuner.problems.formats import DESC_ACT, MIXED
from lt_tuner.problems.fusion import GLUS, MIXING_MODES, MOST_TOKENS, Fusion, fusion_of
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, Settings, power_of_two_below, summary_of

NAME = "experts_skinny"
FILES = ("gemv_rows", skinny.FILE)
_MOST_WARPS = 16


def takes(problem: Problem) -> bool:
    def reads(stack: Stack) -> bool:
        format = format_of_stack(stack)
        return stack.k % (format.spec.skinny_k if format else 8) == 0 and not stack.scale_mode.endswith(
            DESC_ACT
        )

    *first, _ = stacks = stacks_of(problem)
    modes = {each.scale_mode for each in first}
    are_read = _is_plain(problem) or (all(map(reads, stacks)) and (len(modes) == 1 or modes <= MIXING_MODES))
    return problem.m <= MOST_TOKENS and problem.top_k <= _MOST_WARPS and are_read


def _is_plain(problem: Problem) -> bool:
    """Whether the GEMV takes the layer. Any other goes through the decoding kernel's queues."""
    return problem.scale_mode == "none" and not problem.has_bias and problem.fusion in GLUS


def choices(problem: Problem, gpu: Card) -> Choices:
    """Warps are counted for each projection: gate, up, or a slot's down."""
    is_plain = _is_plain(problem)
    return {
        "kernel": (NAME,),
        "rows": (2, 4, 8) if is_plain else (16, 32, 48, 64, 96, 128),
        "warps": (1, 2, 4, 8),
        "unroll": (1, 2),
        "down_rows": (2, 4, 8) if is_plain else (16, 32, 64),
        "down_warps": (1, 2, 4, 8),
        "down_unroll": (1, 2) if is_plain else (1, 2, 3),
        "prefetch": (0, 4, 16) if has_clusters(gpu) else (0,),
    }


def guess(problem: Problem, gpu: Card) -> Settings:
    inner, is_plain = problem.n // 2, _is_plain(problem)
    depth = step_depth("gemv_rows", problem) if is_plain else STEP
    steps, down_steps = ceil_div(problem.k, depth), ceil_div(inner, depth)
    if is_plain:
        glu = 4, 4 if steps >= 16 else power_of_two_below(steps / 2, 2), power_of_two_below(steps, 2)
        warps = power_of_two_below(min(down_steps / 4, 8 / problem.top_k), 8)
        down = 4, warps, power_of_two_below(down_steps / warps / 2, 2)
    else:  # an SM needs many warps to hide the decoding, and its blocks should all fit at once

        def blocks_an_sm(count: int, n: int, rows: int) -> int:
            return ceil_div(count * ceil_div(n, rows), gpu.sm_count)

        rows = min((48, 32), key=lambda each: each * blocks_an_sm(slots(problem), inner, each))
        has_few_blocks = blocks_an_sm(slots(problem), inner, rows) <= 2
        glu = rows, power_of_two_below(steps / 2, 4 if has_few_blocks else 2), 1
        rows = 16 if blocks_an_sm(problem.m, problem.k, 16) == 1 else 32
        sharing = 2 if blocks_an_sm(problem.m, problem.k, rows) == 2 else 1
        warps = power_of_two_below(min(down_steps / 2, _MOST_WARPS / sharing / problem.top_k), 8)
        down = rows, warps, sharing if down_steps >= 8 * warps else 1
    values = NAME, *glu, *down, (16 if is_plain else 4) * has_clusters(gpu)
    return dict(zip(choices(problem, gpu), values, strict=True))


def kernels(problem: Problem, gpu: Card, settings: Settings, bindings: Bindings) -> list[Kernel]:
    *first, last = stacks_of(problem)
    modes, is_plain = (first[0].scale_mode, first[-1].scale_mode), _is_plain(problem)
    is_mixed = modes[0] != modes[1]
    glu = replace(
        product_of(first[0], problem.dtype),
        n=problem.n,
        batch=slots(problem),
        scale_mode=MIXED if is_mixed else modes[0],
        fusion=str(Fusion((), glu=fusion_of(problem).glu, modes=modes * is_mixed)),
    )
    down = replace(product_of(last, problem.dtype), batch=problem.m)
    found = []
    for prefix, product, stacks, sides in (
        ("", glu, [first[0], first[-1]], 2),
        ("down_", down, [last], problem.top_k),
    ):
        own = {each: settings[prefix + each] for each in ("rows", "warps", "unroll")}
        own |= {"warps": sides * own["warps"], "split": 1, "late": product is down or not is_plain}
        own["prefetch"] = settings["prefetch"] if product is down else 0  # the GLU must wait for its ids
        if own["warps"] > _MOST_WARPS:
            raise UnsupportedError(f"a block may have {_MOST_WARPS} warps")
        routed = replace(product, top_k=problem.top_k)
        if is_plain:
            kernel = gemv_kernel(routed, {**own, "kernel": "gemv_rows"}, Bindings())
        else:
            kernel = skinny.kernel(StackArguments(routed, stacks=stacks), gpu, own).amended(
                {"up_row": problem.n // 2 * (len(first) == 1), "swiglu": swiglu_numbers(bindings)},
                PREFETCHERS=32 * settings[prefix + "warps"],
            )
        found.append(kernel.amended({}, **routing_defines(problem, bindings)))
    return found


def plan(problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
    of_glu, of_down = kernels(problem, card(device.index), settings, bindings)
    *first, last = stacks_of(problem)
    if _is_plain(problem):
        glu, down = (each.launcher(device, "out", "x", "weights", "routing") for each in (of_glu, of_down))
        up = problem.n * problem.k  # the second half of an expert's first matrix

        def launch(
            stream: int, hidden: int, out: int, x: int, first: int, second: int, *routing: int
        ) -> None:
            glu(stream, hidden, x, first, first + up, *routing)
            down(stream, out, hidden, second, *routing)

        return Plan.of_launch(launch, device, summary_of(settings), slots(problem) * problem.n)
    fields = "out", "x", "codes", "scales", "device_alpha", "bias[0]", "routing"
    glu, down = of_glu.launcher(device, *fields), of_down.launcher(device, *fields)
    for_glu, for_down = (
        itemgetter(*places_of(problem, *weight_operands(stacks), bias, "ids", "weights"))
        for stacks, bias in (([first[0], first[-1]], "bias_gate_up"), ([last], "bias_down"))
    )

    def launch_decoding(stream: int, hidden: int, out: int, *operands: int) -> None:
        operands += (0,)
        glu(stream, hidden, operands[0], *for_glu(operands))
        down(stream, out, hidden, *for_down(operands))

    return Plan.of_launch(launch_decoding, device, summary_of(settings), slots(problem) * problem.n)
