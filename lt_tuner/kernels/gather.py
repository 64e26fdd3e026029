"""The host's side of gather_columns.cu, which runs before a product whose weights' columns are sorted."""

from collections import defaultdict

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import WORKSPACE_ALIGNMENT
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS, fusion_of
from lt_tuner.problems.problem import ceil_div, itemsize, round_up
from lt_tuner.solvers.base import Plan

FILE = "gather_columns"


def copy_bytes(problem: Problem) -> int:
    """Returns the size of one matrix's x, with the norm's weights."""
    return (problem.m + fusion_of(problem).norm) * row_bytes(problem)


def kernel(arguments: Arguments, gpu: Card) -> Kernel:
    problem, orders, norm = arguments.problem, arguments.orders, fusion_of(arguments.problem).norm
    if row_bytes(problem) > gpu.shared_bytes:
        raise UnsupportedError("a row of x does not fit in shared memory")
    # Every block of a row reads all of it, so several rows get fewer blocks.
    is_short = problem.m > MOST_SKINNY_TOKENS and row_bytes(problem) <= 16 * 512
    threads = 256 if problem.m <= 2 else 512 if is_short else 1024
    blocks_a_row = len(orders) * ceil_div(row_bytes(problem), 16 * threads)
    return Kernel(
        Variant.of(FILE, IN=problem.dtype, THREADS=threads, SIBLINGS=len(orders), NORM=norm),
        blocks=(problem.m + norm) * blocks_a_row,
        threads=threads,
        constants={"order_at": orders, "m": problem.m, "k": problem.k},
        shared_bytes=row_bytes(problem),
        blocks_a_row=blocks_a_row,
        constants_a_row={"m": 1},
    )


def before(product: Plan, arguments: Arguments, gpu: Card, device: torch.device) -> Plan:
    """Returns the plan that gathers x into the workspace, and runs the product on that, if it needs to."""
    if not any(arguments.orders):
        return product
    problem = arguments.problem
    fields = arguments.fields(defaultdict(lambda: None, a="x", scale_b="scales", norm="norm"))
    gather, multiply = kernel(arguments, gpu).launcher(device, "out", *fields), product.launch_on_parts()
    start, norm = (
        round_up(product.workspace_bytes, WORKSPACE_ALIGNMENT),
        "norm" in fields and fields.index("norm"),
    )

    def launch(stream: int, workspace: int, out: int, *operands: int, missing: int = 0) -> None:
        own = [workspace + start, *operands[1:]]
        if norm:
            own[norm] = own[0] + (problem.m - missing) * row_bytes(problem)
        gather(stream, own[0], *operands, missing=missing)
        multiply(stream, workspace, out, *own, missing=missing)

    return Plan.of_launch(
        launch, device, product.summary, start + len(arguments.orders) * copy_bytes(problem)
    )


def row_bytes(problem: Problem) -> int:
    return problem.k * itemsize(problem.dtype)
