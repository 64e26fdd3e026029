"""A sort of the slots by expert, the grouped GEMM for each matrix, and the weighted sum.

The weights have 16 bits or are FP8. In the second kernel, a launch before each GEMM rounds its rows to FP8.
"""

from dataclasses import replace
from operator import itemgetter

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.formats.base import STEP
from lt_tuner.formats.spec import regions
from lt_tuner.kernels.fp8_cublaslt import fp8_operands
from lt_tuner.kernels.grouped import launch as tiled
from lt_tuner.kernels.grouped.launch import GroupedProduct, GroupScales
from lt_tuner.ops.experts.operands import StackArguments, places_of, product_of, swiglu_numbers
from lt_tuner.ops.experts.slots import sort_kernel, sum_kernel
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import FP8_EXPERTS, Stack, experts_in_use, is_fp8, slots, stacks_of
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, Settings, summary_of

NAME, ROUNDING = "experts_tiled", "experts_fp8"
FILES = (tiled.FILE, fp8_operands.FILE)


def takes(problem: Problem) -> bool:
    return problem.scale_mode == "none" or is_fp8(problem)


def rounds(problem: Problem, gpu: Card) -> bool:
    """Whether the layer may run on FP8's tensor cores."""
    return problem.op == FP8_EXPERTS and gpu.has_wgmma and problem.k % 16 == problem.n // 2 % 16 == 0


def choices(name: str) -> Choices:
    return {
        "kernel": (name,),
        "rows": tiled.ROWS[1:],
        "tokens": tiled.TOKENS,
        "down_rows": tiled.ROWS,
        "down_tokens": tiled.TOKENS,
    }


def guess(problem: Problem, gpu: Card, name: str) -> Settings:
    settings: Settings = {"kernel": name}
    for prefix, product in _products(problem, name).items():
        settings[f"{prefix}rows"], settings[f"{prefix}tokens"] = tiled.guess(
            product, gpu, experts_in_use(problem)
        )
    return settings


def kernels(problem: Problem, gpu: Card, settings: Settings, bindings: Bindings) -> list[Kernel]:
    products = _products(problem, settings["kernel"])
    gemms = (
        tiled.kernel(each, gpu, settings[f"{prefix}rows"], settings[f"{prefix}tokens"]).amended(
            {"swiglu": swiglu_numbers(bindings)}
        )
        for prefix, each in products.items()
    )
    roundings = (
        fp8_operands.rounding_kernel(each.rounded_rows, each.k, each.dtype)
        for each in products.values()
        if each.rounded_rows
    )
    return [*gemms, sort_kernel(problem, bindings), sum_kernel(problem, bindings), *roundings]


def plan(problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
    of_glu, of_down, of_sort, of_sum, *of_roundings = kernels(problem, card(device.index), settings, bindings)
    products, fields = _products(problem, settings["kernel"]), ("x_scales", "scales", "bias", "offsets")
    glu = tiled.launcher(products[""], device, of_glu, *fields, "rows_of_x")
    down = tiled.launcher(products["down_"], device, of_down, *fields)
    sort = of_sort.launcher(device, "offsets", "tokens", "places", "ids")
    add_up = of_sum.launcher(device, "out", "results", "places", "weights")
    round_x, round_hidden = [each.launcher(device, "new_a", "new_scale_a", "a") for each in of_roundings] or (
        None,
        None,
    )
    count, steps = (
        slots(problem),
        max(each.rounded_rows * ceil_div(each.k, STEP) for each in products.values()),
    )
    sizes = (
        4 * problem.experts,
        4 * count,
        4 * count,
        count * problem.n,
        2 * count * problem.k,
        STEP * steps,
        4 * steps,
    )
    *starts, workspace_bytes = regions(sizes)
    for_glu, for_down = (
        itemgetter(*places_of(problem, f"scale_{name}", f"bias_{name}")) for name in ("gate_up", "down")
    )

    def launch(stream: int, workspace: int, out: int, *operands: int) -> None:
        x, first, second, ids, weights, *_ = operands = (*operands, 0)
        offsets, tokens, places, hidden, results, rounded, gains = [workspace + start for start in starts]
        sort(stream, offsets, tokens, places, ids)
        if round_x:
            round_x(stream, rounded, gains, x)
        glu(
            stream,
            workspace,
            hidden,
            rounded if round_x else x,
            first,
            gains,
            *for_glu(operands),
            offsets,
            tokens,
        )
        if round_hidden:
            round_hidden(stream, rounded, gains, hidden)
        down(
            stream,
            workspace,
            results,
            rounded if round_hidden else hidden,
            second,
            gains,
            *for_down(operands),
            offsets,
        )
        add_up(stream, out, results, places, weights)

    return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)


def _products(problem: Problem, kernel: str) -> dict[str, GroupedProduct]:
    """Returns the two grouped GEMMs, by the prefix of their settings."""

    def product(stack: Stack, rows_of_x: int) -> GroupedProduct:
        arguments = StackArguments(product_of(stack, problem.dtype), stacks=[stack])
        grid = arguments.grid("scale_b")
        return GroupedProduct(
            m=slots(problem),
            n=stack.n,
            k=stack.k,
            dtype=problem.dtype,
            groups=problem.experts,
            has_bias=problem.has_bias,
            scales=GroupScales(arguments.matrix_strides[1], grid) if grid else None,
            rounded_rows=rows_of_x * (kernel == ROUNDING),
        )

    first, last = stacks_of(problem)
    glu = replace(product(first, problem.m), n=last.k, glu=problem.fusion, gathers=True)
    return {"": glu, "down_": product(last, slots(problem))}
