"""Inclusive sums along the middle dimension of (m, n, k)."""

from math import gcd
from typing import NamedTuple

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import BITS, Problem, ceil_div, round_up
from lt_tuner.solvers.base import Plan
from lt_tuner.solvers.kernels.base import C_TYPES, Choices, KernelSolver, Settings, plan_of, summary_of

MOST_SCRATCH = 0.01  # of the input
_LONGEST_WALK = 4096  # beyond which one running sum loses too much
_WIDEST_FLAT = 8
_MOST_SHARED_BYTES = 96 * 2**10  # every card since sm_80 has it
_CLEARING_THREADS = 256
# Unsigned, so that they wrap.
_SUM_TYPES = {"int32": "u32", "int64": "u64"}


class _Tiling(NamedTuple):
    tiles: int
    rows: int  # of a tile
    columns: int  # in a strip
    radix_bits: int
    levels: int
    scratch_bytes: int


class ScanSolver(KernelSolver):
    name = "scan"
    files = ("scan_flat", "scan_strips", "scan_walk", "clear")

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        ahead = {"ahead": (0, 2, 4, 8, 16), "pause": (0, 200, 800)}
        tiled: Choices = (
            {"kernel": ("scan_flat",), "warps": (2, 4, 8, 16), "vectors": (1, 3, 5, 7, 11, 15, 23), **ahead}
            if problem.k <= _WIDEST_FLAT
            else {"kernel": ("scan_strips",), "warps": (4, 8, 16), "steps": (16, 32, 64, 128), **ahead}
        )
        widest = gcd(problem.k, 16 // _size(problem.dtype))
        columns = tuple(count for count in (1, 2, 4, 8) if count <= widest)
        walk = {"kernel": ("scan_walk",), "warps": (2, 8), "columns": columns, "unroll": (4, 8, 16)}
        return [tiled, walk] if problem.k > 1 and problem.n <= _LONGEST_WALK else [tiled]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        if problem.k <= _WIDEST_FLAT:
            return {"kernel": "scan_flat", "warps": 4, "vectors": 7, "ahead": 4, "pause": 0}
        return {"kernel": "scan_strips", "warps": 8, "steps": 64, "ahead": 0, "pause": 0}

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        types = {
            "IN": C_TYPES[problem.dtype],
            "OUT": C_TYPES[problem.out_dtype],
            "SUM": _SUM_TYPES.get(problem.out_dtype, "fp32"),
        }
        if settings["kernel"] == "scan_walk":
            return _walk(problem, settings, types)
        tiling, threads = _tiling(problem, settings), 32 * settings["warps"]
        if tiling.scratch_bytes > MOST_SCRATCH * problem.m * problem.n * problem.k * _size(problem.dtype):
            raise UnsupportedError("such small tiles need too much scratch memory")
        if settings["kernel"] == "scan_flat":
            vectors = _vectors(problem, settings)
            slot = vectors * _size(problem.out_dtype) // _size(problem.dtype) | 1
            shape, shared_bytes = {"VECTORS": vectors}, 16 * slot * threads
        else:
            shape, shared_bytes = {"STEPS": settings["steps"]}, 0
        if shared_bytes > _MOST_SHARED_BYTES:
            raise UnsupportedError("the tile does not fit in shared memory")
        blocks = tiling.tiles * ceil_div(problem.k, tiling.columns)
        share = round_up(ceil_div(tiling.rows * problem.k * _size(problem.dtype), blocks // tiling.tiles), 16)
        return Kernel(
            Variant.of(
                settings["kernel"],
                WARPS=settings["warps"],
                COLUMNS=tiling.columns,
                SEGMENTED=problem.m > 1,
                LEVELS=tiling.levels,
                RADIX_BITS=tiling.radix_bits,
                **types,
                **shape,
            ),
            blocks=blocks,
            threads=threads,
            pointers=3,
            constants=(
                problem.m * problem.n,
                problem.n,
                problem.k,
                tiling.tiles,
                share,
                settings["ahead"] * 2**20,
                settings["pause"],
            ),
            shared_bytes=shared_bytes,
        )

    def plan(self, problem: Problem, device: torch.device, settings: Settings) -> Plan:
        kernel = self.kernel(problem, card(device.index), settings)
        scratch_bytes = 0 if settings["kernel"] == "scan_walk" else _tiling(problem, settings).scratch_bytes
        if not scratch_bytes:
            return plan_of(kernel, device, settings)
        words = scratch_bytes // 8
        clearing = Kernel(
            Variant.of("clear"), ceil_div(words, _CLEARING_THREADS), _CLEARING_THREADS, 1, (words,)
        )
        clear, scan = clearing.launcher(device), kernel.launcher(device)

        def launch(stream: int, workspace: int, out: int, x: int) -> None:
            clear(stream, workspace)
            scan(stream, out, x, workspace)

        return Plan.of_launch(launch, device, summary_of(settings), scratch_bytes)


def _walk(problem: Problem, settings: Settings, types: dict[str, str]) -> Kernel:
    threads, columns = 32 * settings["warps"], settings["columns"]
    defines = {"WARPS": settings["warps"], "COLUMNS": columns, "UNROLL": settings["unroll"], **types}
    blocks = ceil_div(problem.m * problem.k // columns, threads)
    return Kernel(Variant.of("scan_walk", **defines), blocks, threads, 2, (problem.m, problem.n, problem.k))


def _tiling(problem: Problem, settings: Settings) -> _Tiling:
    columns = ceil_div(problem.k, ceil_div(problem.k, 32))
    if settings["kernel"] == "scan_flat":
        warp_rows = 32 * _vectors(problem, settings) * 16 // _size(problem.dtype) // columns
    else:
        warp_rows = 32 // columns * settings["steps"]
    rows = settings["warps"] * warp_rows
    tiles = ceil_div(problem.m * problem.n, rows)
    # A warp looks back for all the strip's columns, so wider strips leave fewer lanes for a level's entries.
    radix_bits = 5 if columns <= 4 else 4 if columns <= 16 else 3
    levels = ceil_div((tiles - 1).bit_length(), radix_bits)
    entries = sum(tiles - 1 >> level * radix_bits for level in range(levels))
    entry_bytes = 16 if problem.out_dtype == "int64" else 8
    return _Tiling(tiles, rows, columns, radix_bits, levels, entries * problem.k * entry_bytes)


def _vectors(problem: Problem, settings: Settings) -> int:
    """As many more as it takes to hold whole rows."""
    vectors: int = settings["vectors"]
    return round_up(vectors, problem.k // gcd(problem.k, 16 // _size(problem.dtype)))


def _size(dtype: str) -> int:
    return BITS[dtype] // 8
