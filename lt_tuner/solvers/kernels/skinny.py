"""The host's side of kernels/skinny.cuh."""

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.kernels.base import Choices, Settings

LONGEST_K = 2**30
_MOST_SUMS_BYTES = 40 * 2**10


def schedule_choices(problem: Problem, gpu: Card) -> Choices:
    if problem.k > LONGEST_K:
        raise UnsupportedError(f"the gemv kernels take K up to {LONGEST_K:,}")
    hopper = has_clusters(gpu)
    return {
        "warps": (1, 2, 4, 8, 16),
        "unroll": (1, 2, 4, 8),
        "split": (1, 2, 4, 8) if hopper else (1,),
        "prefetch": (0, 2, 4, 8, 16) if hopper else (0,),
        "late": (0, 1),
    }


def has_clusters(gpu: Card) -> bool:
    """And overlapping launches, which came with them."""
    return gpu.capability >= (9, 0)


def skinny_kernel(
    problem: Problem,
    settings: Settings,
    *,
    blocks_a_batch: int,
    outputs: int,
    depth: int,
    step_bytes: int,
    pointers: int,
    constants: tuple[int | float, ...],
    **defines: int | str,
) -> Kernel:
    """A block has `outputs` sums, and a warp's step covers `depth` of K and `step_bytes` of weights."""
    warps, unroll, split = settings["warps"], settings["unroll"], settings["split"]
    if 4 * warps * outputs > _MOST_SUMS_BYTES:
        raise UnsupportedError("the warps' sums do not fit in shared memory")
    if warps * unroll * split * depth >= 2 * max(problem.k, depth):
        raise UnsupportedError("K is too short for so many warps")
    blocks = problem.batch * blocks_a_batch * split
    turns = ceil_div(settings["prefetch"] * 2**20, warps * unroll * step_bytes)  # among all blocks
    return Kernel(
        Variant.of(
            settings["kernel"],
            BLOCK_ROWS=settings["rows"],
            WARPS=warps,
            UNROLL=unroll,
            LATE=settings["late"],
            **defines,
        ),
        blocks=blocks,
        threads=32 * warps,
        pointers=pointers,
        constants=(
            *constants,
            problem.k,
            blocks_a_batch,
            split.bit_length() - 1,
            turns,
            ceil_div(turns, blocks),
        ),
        cluster=split,
    )


def power_of_two_below(value: float, most: int) -> int:
    """The largest up to `value` and `most`, and at least 1."""
    return 1 << max(0, min(int(value), most).bit_length() - 1)
