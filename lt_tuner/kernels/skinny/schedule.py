"""The host's side of skinny.cuh and fusion.cuh."""

from collections.abc import Mapping

from lt_tuner.cuda.argument_layout import Constant
from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.fusion import EXPERT_GLUS, Fusion, fusion_of
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.solvers.base import Bindings
from lt_tuner.solvers.kernel import Choices, Settings, power_of_two_below

LONGEST_K = 2**30
SEARCHED_EPS = 1e-6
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


def schedule(
    gpu: Card,
    kernel: str,
    rows: int,
    warps: int,
    unroll: int,
    steps: int,
    split: int = 1,
    late: bool = True,
    prefetch: int = 8,
) -> Settings:
    """Returns a config for a K of so many steps. It is `late` only if there is a turn to wait for."""
    unroll = power_of_two_below(2 * steps - 1, unroll)
    return {
        "kernel": kernel,
        "rows": rows,
        "warps": warps,
        "unroll": unroll,
        "split": split,
        "prefetch": prefetch if has_clusters(gpu) else 0,
        "late": int(late and steps > warps * unroll * split),
    }


def splits(gpu: Card, *limits: float) -> int:
    return power_of_two_below(min(limits), 8 if has_clusters(gpu) else 1)


def has_clusters(gpu: Card) -> bool:
    """Whether the card has clusters, and with them programmatic dependent launch (PDL)."""
    return gpu.capability >= (9, 0)


def row_blocks(problem: Problem, rows: int) -> int:
    """Returns the blocks of one batch before split-K. A GLU's block has `rows` of both matrices."""
    return fusion_of(problem).row_blocks(rows)


def norm_numbers(bindings: Bindings) -> dict[str, float]:
    return {"eps": bindings.numbers.get("eps", SEARCHED_EPS), "offset": bindings.numbers.get("offset", 0.0)}


def fusion_macros(fusion: Fusion) -> dict[str, int]:
    return {
        "SIBLINGS": len(fusion.widths),
        "GATE": EXPERT_GLUS.index(fusion.glu),
        "NORM": fusion.norm,
        "RESIDUAL": fusion.residual,
        "ADDEND": fusion.addend,
    }


def skinny_kernel(
    problem: Problem,
    settings: Settings,
    *,
    blocks_a_batch: int,
    outputs: int,
    depth: int,
    step_bytes: int,
    constants: Mapping[str, Constant],
    shared_bytes: int = 0,
    **defines: int | str,
) -> Kernel:
    """A block has `outputs` sums, and a warp's step covers `depth` of K and `step_bytes` of weights.

    A kernel that has `shared_bytes` keeps its sums there. Any other has a power of two of them.
    """
    warps, unroll, split = settings["warps"], settings["unroll"], settings["split"]
    fusion = fusion_of(problem)
    sides = fusion.sides if fusion.glu else problem.top_k or 1
    if warps % sides:
        raise UnsupportedError("a GLU's two matrices need as many warps each")
    if 4 * warps * outputs > (shared_bytes or _MOST_SUMS_BYTES):
        raise UnsupportedError("the warps' sums do not fit in shared memory")
    if warps // sides * unroll * split * depth >= 2 * max(problem.k, depth):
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
            **fusion_macros(fusion),
            **defines,
        ),
        blocks=blocks,
        threads=32 * warps,
        constants={
            **constants,
            "schedule": {
                "k": problem.k,
                "blocks_a_batch": blocks_a_batch,
                "split_bits": split.bit_length() - 1,
                "prefetching_blocks": turns,
                "prefetched_turns": ceil_div(turns, blocks),
            },
        },
        shared_bytes=shared_bytes,
        cluster=split,
    )
