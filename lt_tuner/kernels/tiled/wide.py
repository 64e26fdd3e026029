"""The host's side of quantised_wide.cu, which Hopper runs after quantised_stage.cu."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.table import formats_of
from lt_tuner.kernels import gather
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.schedule import fusion_macros
from lt_tuner.kernels.tiled import stage
from lt_tuner.kernels.tiled.wide_tiling import CHOICES, CONSUMER_REGISTERS, Tiling, Work
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS, MOST_TOKENS, fusion_of
from lt_tuner.problems.problem import Problem, ceil_div, round_up
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.kernel import Choices, Settings, summary_of

FILE = "quantised_wide"
_PREFETCHED_BYTES = 4 * 2**20


def name(problem: Problem) -> str:
    return skinny.name(problem).removesuffix("skinny") + "wide"


def takes(problem: Problem, gpu: Card) -> bool:
    whole_vectors = all(problem.k % each.spec.skinny_k == 0 for each in formats_of(problem))
    return gpu.has_wgmma and problem.dtype in ("fp16", "bf16") and problem.batch == 1 and whole_vectors


def is_fastest(problem: Problem, gpu: Card) -> bool:
    """Whether it beats the skinny and the tiled kernel, as measured on seven models' layers on an H200."""
    fusion, weights = fusion_of(problem), problem.n * problem.k
    starts_early = formats_of(problem) and (problem.fusion or skinny.code_bits(problem) == 8)
    if not takes(problem, gpu) or problem.m <= (MOST_TOKENS if starts_early else 24):
        return False
    if problem.m > MOST_SKINNY_TOKENS:
        # Two of the tiled kernel's blocks share an SM, and hide each other's ends.
        return bool(problem.fusion) or problem.m <= 512 or problem.k > 4096
    if not problem.fusion:
        return weights >= 2**25
    # The staging has a launch of its own, but computes a norm only once.
    return bool(fusion.norm or fusion.glu) or problem.k > 4096 or weights > 2**24


def choices(problem: Problem) -> Choices:
    return {"kernel": (name(problem),), **CHOICES}


def guess(problem: Problem, gpu: Card) -> Settings:
    return {"kernel": name(problem), **Work.of(problem).fastest(gpu)._asdict()}


def stage_kernel(arguments: Arguments, settings: Settings, rows: range | None = None) -> Kernel:
    problem = arguments.problem
    work, own = Work.of(problem), arguments.at(len(rows) if rows else problem.m)
    return stage.kernel(own, _tiling(problem, settings).tokens, work.steps, copies=work.copies, early=True)


def kernel(arguments: Arguments, gpu: Card, settings: Settings, rows: range | None = None) -> Kernel:
    """Returns the product of these rows of x, or of all."""
    problem, siblings = arguments.problem, arguments.siblings
    tiling, work, rows = _tiling(problem, settings), Work.of(problem), rows or range(problem.m)
    if reason := work.objection(tiling, gpu):
        raise UnsupportedError(reason)
    down, across = ceil_div(len(rows), tiling.tokens), work.across(tiling)
    step_bytes = min(across * tiling.split, gpu.sm_count) * tiling.rows * work.step_bytes
    return Kernel(
        Variant.of(
            FILE,
            BLOCK_TOKENS=tiling.tokens,
            GROUPS=tiling.groups,
            WARPS=4 * tiling.groups,
            TILES=tiling.tiles,
            SPLIT=tiling.split,
            STAGES=work.stages(tiling, gpu),
            SHARED_BYTES=gpu.shared_bytes,
            CONSUMER_REGISTERS=CONSUMER_REGISTERS[tiling.groups],
            COPIES=work.copies,
            WHOLE=not any(width % 4 for width in work.fusion.widths),
            EVICT_FIRST=problem.m <= tiling.tokens,
            **fusion_macros(work.fusion),
            **arguments.fastest_decoder,
            **arguments.epilogue,
        ),
        blocks=down * across * tiling.split,
        threads=128 * (tiling.groups + 1),
        constants={
            "alpha": [alpha for each in siblings for alpha in each.alphas],
            "m": problem.m,
            "n": work.fusion.widths,
            "k": problem.k,
            "first_token": rows.start,
            "token_tiles": down,
            "column_tiles": across,
            "prefetched_steps": ceil_div(_PREFETCHED_BYTES, step_bytes),
            "grid": [each.grid("scale_b") for each in siblings],
        },
        # All of it, since under PDL blocks that could share an SM pile up on those that fall idle first.
        shared_bytes=gpu.shared_bytes,
        cluster=tiling.split,
        constants_a_row={"m": 1},
    )


def plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device) -> Plan:
    problem = arguments.problem
    piece = Work.of(problem).piece(_tiling(problem, settings))
    whole = stage.in_pieces(problem, piece, partial(_plan, arguments, gpu, settings, device), 0, device)
    # Where a second result starts depends on M, and only the last piece hears of missing rows.
    return replace(whole, takes_fewer_rows=piece >= problem.m or len(fusion_of(problem).results) == 1)


def _plan(arguments: Arguments, gpu: Card, settings: Settings, device: torch.device, rows: range) -> Plan:
    """Takes the address of its own rows of x, and of all rows of the other operands."""
    problem = arguments.problem
    of_x = arguments.fields(defaultdict(lambda: None, a="x", norm="scales"))
    of_weights = arguments.fields(skinny.FIELDS | {"a": None, "norm": None})
    lay_out = stage_kernel(arguments, settings, rows).launcher(device, "staged", "token_gains", *of_x)
    multiply = kernel(arguments, gpu, settings, rows).launcher(
        device, "staged", "token_gains", "out", *of_weights
    )
    tokens = round_up(len(rows), _tiling(problem, settings).tokens)
    gains = tokens * Work.of(problem).token_bytes

    def launch(stream: int, workspace: int, out: int, *operands: int, missing: int = 0) -> None:
        lay_out(stream, workspace, workspace + gains, *operands, missing=missing)
        multiply(stream, workspace, workspace + gains, out, *operands, missing=missing)

    product = Plan.of_launch(launch, device, summary_of(settings), gains + 4 * tokens)
    return gather.before(product, arguments.at(len(rows)), gpu, device)


def _tiling(problem: Problem, settings: Settings) -> Tiling:
    return Tiling._make(settings[each] for each in CHOICES).for_rows(problem.m)
