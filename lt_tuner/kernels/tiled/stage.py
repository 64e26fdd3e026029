"""The host's side of quantised_stage.cu, which lays x out for the tiled and the wide kernel."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.formats.base import STEP
from lt_tuner.kernels import gather
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.skinny.schedule import norm_numbers
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.problems.problem import FP8, Problem, ceil_div, itemsize
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.cublaslt.product import WORKSPACE_LIMIT

FILE = "quantised_stage"
_FEW_TOKENS = 512  # whose blocks all run at once, even if they are large


def kernel(
    arguments: Arguments,
    tile_tokens: int,
    steps: int,
    arrivals: int = 0,
    copies: int = 1,
    early: bool = False,
) -> Kernel:
    """Also clears so many of split-K's `arrivals`. Each of the `copies` is in one sibling's order."""
    problem, norm = arguments.problem, fusion_of(arguments.problem).norm
    decoder = arguments.fastest_decoder
    # A row's norm, or its largest value, must be known first, so one block takes all of it.
    takes_a_row = norm or (decoder["IN"], decoder["HALF"]) == ("bf16", "fp16")
    threads = 512 if takes_a_row and problem.k >= 8 * 512 and problem.m <= _FEW_TOKENS else 256
    blocks_a_token = 1 if takes_a_row or problem.dtype == "fp32" else ceil_div(steps * STEP, 8 * threads)
    copied_bytes = 0
    if problem.fusion:
        copied_bytes = gather.row_bytes(problem) * any(arguments.orders)
        stride_x = stride_scales = (problem.m + norm) * copied_bytes
    else:
        stride_x, stride_scales = arguments.strides("a", "scale_a")
    return Kernel(
        Variant.of(FILE, THREADS=threads, NORM=norm, EARLY=early, **decoder),
        blocks=copies * problem.batch * problem.m * blocks_a_token,
        threads=threads,
        constants={
            "m": problem.m,
            "k": problem.k,
            "stride_x": stride_x,
            "stride_scales": stride_scales,
            "tile_tokens": tile_tokens,
            "token_tiles": ceil_div(problem.m, tile_tokens),
            "steps": steps,
            "blocks_a_token": blocks_a_token,
            "arrival_count": arrivals,
            "grid": arguments.siblings[0].grid("scale_a"),
            **norm_numbers(arguments.bindings),
        },
        blocks_a_row=copies * blocks_a_token,
        constants_a_row={"m": 1, "stride_x": copied_bytes, "stride_scales": copied_bytes},
    )


def piece(problem: Problem, tile_tokens: int, token_bytes: int) -> int:
    """Returns the rows of x staged at once: no more bytes than the decoded weights, or 32 MiB."""
    # With FP8 weights, nor more than x would take in FP8.
    rows = min(2 * problem.n, problem.m) if problem.dtype_b in FP8 else 2 * problem.n
    most = max(max(rows * problem.k, WORKSPACE_LIMIT) // (tile_tokens * token_bytes), 1)
    down = ceil_div(problem.m, tile_tokens)
    return ceil_div(down, ceil_div(down, most)) * tile_tokens


def in_pieces(
    problem: Problem, rows: int, plan_of: Callable[[range], Plan], out_row_bytes: int, device: torch.device
) -> Plan:
    """Joins the plans for each so many rows. Each gets its own rows of x, and of an `out` with that pitch."""
    plans = {
        first: plan_of(range(first, min(first + rows, problem.m))) for first in range(0, problem.m, rows)
    }
    if len(plans) == 1:
        return replace(plans[0], takes_fewer_rows=True)
    launches = [(each.launch_on_parts(), first) for first, each in plans.items()]
    x_row_bytes, last = problem.k * itemsize(problem.dtype), max(plans)

    def launch(stream: int, workspace: int, out: int, x: int, *others: int, missing: int = 0) -> None:
        for of_piece, first in launches:
            own = out + first * out_row_bytes, x + first * x_row_bytes
            of_piece(stream, workspace, *own, *others, missing=missing * (first == last))

    joined = Plan.of_launch(launch, device, plans[0].summary, plans[0].workspace_bytes)
    return replace(joined, takes_fewer_rows=True)
