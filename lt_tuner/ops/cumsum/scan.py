"""Inclusive sums along the middle dimension of (m, n, k)."""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import Problem, ceil_div, itemsize, round_up
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import C_TYPES, Choices, KernelSolver, Settings, power_of_two_below, summary_of

MOST_SCRATCH = 0.01  # of the input
_LONGEST_WALK = 4096  # beyond which one running sum loses too much
_WIDEST_FLAT = 16
_MOST_SHARED_BYTES = 96 * 2**10  # every card since sm_80 has it
_CLEARING_THREADS = 256
# Unsigned, so that they wrap.
_SUM_TYPES = {"int32": "u32", "int64": "u64"}

_VECTORS = (1, 3, 5, 7, 11, 15, 23)  # odd, so that slots in shared memory need no padding
_FLAT: Choices = {
    "kernel": ("scan_flat",),
    "warps": (2, 4, 8, 16),
    "vectors": _VECTORS,
    "ahead": (0, 4, 8, 12),
}
_STRIPS: Choices = {"kernel": ("scan_strips",), "warps": (4, 8, 16), "steps": (16, 32, 64, 128)}


class _Tiling(NamedTuple):
    tiles: int
    radix_bits: int
    levels: int
    scratch_bytes: int


class ScanSolver(KernelSolver):
    name = "scan"
    files = ("scan_flat", "scan_strips", "scan_walk", "clear")

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        widest = gcd(problem.k, 16 // itemsize(problem.dtype))
        columns = tuple(count for count in (1, 2, 4, 8) if count <= widest)
        walk: Choices = {"kernel": ("scan_walk",), "warps": (2, 8), "columns": columns, "unroll": (4, 8, 16)}
        tiled = _FLAT if problem.k <= _WIDEST_FLAT else _STRIPS
        return [tiled, walk] if problem.k > 1 and problem.n <= _LONGEST_WALK else [tiled]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        guesses = _flat_guesses(problem, gpu) if problem.k <= _WIDEST_FLAT else _wide_guesses(problem, gpu)
        return next(settings for settings in guesses if self.fits(problem, gpu, settings))

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        types = {
            "IN": C_TYPES[problem.dtype],
            "OUT": C_TYPES[problem.out_dtype],
            "SUM": _SUM_TYPES.get(problem.out_dtype, "fp32"),
        }
        return (_walk if settings["kernel"] == "scan_walk" else _tiled)(problem, settings, types)

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        kernel = self.kernel(problem, card(device.index), settings)
        scratch_bytes = 0 if settings["kernel"] == "scan_walk" else _tiling(problem, settings).scratch_bytes
        if not scratch_bytes:
            return Plan.of_launch(kernel.launcher(device, None, "out", "in"), device, summary_of(settings))
        words = scratch_bytes // 8
        clearing = Kernel(
            Variant.of("clear"), ceil_div(words, _CLEARING_THREADS), _CLEARING_THREADS, {"count": words}
        )
        clear, scan = clearing.launcher(device, "words"), kernel.launcher(device, "out", "in", "entries")

        def launch(stream: int, workspace: int, out: int, x: int) -> None:
            clear(stream, workspace)
            scan(stream, out, x, workspace)

        return Plan.of_launch(launch, device, summary_of(settings), scratch_bytes)


def _flat_guesses(problem: Problem, gpu: Card) -> Iterator[Settings]:
    """Yields the best first. One tile needs no look-back; small ones spread an input over more SMs."""
    out_vectors = ceil_div(_input_bytes(problem) * _widening(problem), 16)
    slot = ceil_div(out_vectors, 256) if out_vectors <= 7 * 256 else 3 if out_vectors <= 2**18 else 10
    ahead = 8 if gpu.l2_bytes > 50 * 2**20 else 4  # megabytes; any further, and they are evicted before use
    for vectors in (count for count in _VECTORS if count * _widening(problem) >= slot):
        settings = {"kernel": "scan_flat", "warps": 8, "vectors": vectors, "ahead": ahead}
        if _vectors(problem, settings) * _widening(problem) > 13:
            yield {**settings, "warps": 4}
        yield settings


def _wide_guesses(problem: Problem, gpu: Card) -> Iterator[Settings]:
    """Yields the best first. Walks need no look-back, but only many columns keep enough loads in flight."""
    size, all_columns = itemsize(problem.dtype), problem.m * problem.k
    if problem.n <= (
        32 if all_columns * size < 2**17 else 256 if all_columns * size < 2**20 else _LONGEST_WALK
    ):
        columns = gcd(problem.k, 16 // size, power_of_two_below(all_columns / (512 * gpu.sm_count), 8))
        warps = 8 if all_columns >= 2048 * gpu.sm_count else 2
        yield {"kernel": "scan_walk", "warps": warps, "columns": columns, "unroll": 8 if columns > 1 else 16}
    least = 32 if size > 2 else 64 if _strip_columns(problem) > 20 else 128
    yield from ({"kernel": "scan_strips", "warps": 8, "steps": steps} for steps in (least, 64, 128))


def _tiled(problem: Problem, settings: Settings, types: dict[str, str]) -> Kernel:
    tiling, threads = _tiling(problem, settings), 32 * settings["warps"]
    if tiling.scratch_bytes > MOST_SCRATCH * _input_bytes(problem):
        raise UnsupportedError("such small tiles need too much scratch memory")
    if settings["kernel"] == "scan_flat":
        vectors = _vectors(problem, settings)
        shape, shared_bytes = {"VECTORS": vectors}, 16 * (vectors * _widening(problem) | 1) * threads
    else:
        shape, shared_bytes = {"STEPS": settings["steps"]}, 0
    if shared_bytes > _MOST_SHARED_BYTES:
        raise UnsupportedError("the tile does not fit in shared memory")
    return Kernel(
        Variant.of(
            settings["kernel"],
            WARPS=settings["warps"],
            COLUMNS=_strip_columns(problem),
            SEGMENTED=problem.m > 1,
            CHAINED=tiling.tiles > 1,
            RADIX_BITS=tiling.radix_bits,
            **types,
            **shape,
        ),
        blocks=tiling.tiles * ceil_div(problem.k, _strip_columns(problem)),
        threads=threads,
        constants={
            "rows": problem.m * problem.n,
            "length": problem.n,
            "inner": problem.k,
            "tiles": tiling.tiles,
            "levels": tiling.levels,
            "ahead": settings.get("ahead", 0) * 2**20,
        },
        shared_bytes=shared_bytes,
    )


def _walk(problem: Problem, settings: Settings, types: dict[str, str]) -> Kernel:
    threads, columns = 32 * settings["warps"], settings["columns"]
    defines = {"WARPS": settings["warps"], "COLUMNS": columns, "UNROLL": settings["unroll"], **types}
    blocks = ceil_div(problem.m * problem.k // columns, threads)
    sizes = {"outer": problem.m, "length": problem.n, "inner": problem.k}
    return Kernel(Variant.of("scan_walk", **defines), blocks, threads, sizes)


def _tiling(problem: Problem, settings: Settings) -> _Tiling:
    columns = _strip_columns(problem)
    if settings["kernel"] == "scan_flat":
        warp_rows = 32 * _vectors(problem, settings) * 16 // itemsize(problem.dtype) // columns
    else:
        warp_rows = 32 // columns * settings["steps"]
    rows = settings["warps"] * warp_rows
    tiles = ceil_div(problem.m * problem.n, rows)
    # A warp looks back for all the strip's columns, so wider strips leave fewer lanes for a level's entries.
    radix_bits = 5 if columns <= 8 else 3 if columns > 16 and problem.out_dtype == "int64" else 4
    levels = ceil_div((tiles - 1).bit_length(), radix_bits)
    entries = sum(tiles - 1 >> level * radix_bits for level in range(levels))
    entry_bytes = 16 if problem.out_dtype == "int64" else 8
    return _Tiling(tiles, radix_bits, levels, entries * problem.k * entry_bytes)


def _vectors(problem: Problem, settings: Settings) -> int:
    """Returns a thread's vectors, rounded up to hold whole rows."""
    vectors: int = settings["vectors"]
    return round_up(vectors, problem.k // gcd(problem.k, 16 // itemsize(problem.dtype)))


def _strip_columns(problem: Problem) -> int:
    return ceil_div(problem.k, ceil_div(problem.k, 32))


def _input_bytes(problem: Problem) -> int:
    return problem.m * problem.n * problem.k * itemsize(problem.dtype)


def _widening(problem: Problem) -> int:
    return itemsize(problem.out_dtype) // itemsize(problem.dtype)
