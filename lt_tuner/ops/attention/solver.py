"""Launches the attention kernel, and a second that joins its parts if a context needs many SMs."""

from math import gcd
from typing import Any

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.kernels.skinny.schedule import has_clusters, splits
from lt_tuner.ops.attention.operands import CACHE, Numbers, operand_specs
from lt_tuner.problems import Problem
from lt_tuner.problems.attention import attention_of
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import C_TYPES, Choices, KernelSolver, Settings, power_of_two_below, summary_of

_TILE = 16  # slots
_PARTIAL_BYTES = 32  # for four outputs
_STATIC_SHARED_BYTES = 20 * 2**10
_JOIN_THREADS, _LANE_PARTS = 128, 4
_MOST_PARTS = 128
_SHORT_TILES = 32  # for each block
_WARPS = (1, 2, 3, 4, 6, 8, 12, 16)
_STRIDED = ("keys", "values", "q", "k", "v", "mask", "cos", "sin")


class AttentionSolver(KernelSolver):
    name = "attention"
    files = ("decode_attention", "attention_join")

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        hopper, filling = has_clusters(gpu), _parts_that_fill(problem, gpu)
        return [
            {
                "kernel": ("decode_attention",),
                "warps": _WARPS,
                "split": (1, 2, 4, 8) if hopper else (1,),
                "parts": tuple(sorted({filling, *(1 << bits for bits in range(_MOST_PARTS.bit_length()))})),
                "prefetch": (0, 1, 2) if hopper and not attention_of(problem).read_only else (0,),
                "late": (0, 1),
            }
        ]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        # Fastest is one block of about eight warps for each SM, or else as many blocks as run at once.
        heads, tiles, resident = _row_blocks(problem), ceil_div(problem.n, _TILE), _resident_warps(problem)
        blocks = power_of_two_below(min(gpu.sm_count / heads, tiles / 4), _MOST_PARTS)
        # Large clusters leave some SMs unused, but save a launch, which matters more to a short context.
        cluster = 8 if 16 * heads <= gpu.sm_count else 4
        cluster = 2 if 5 * heads > gpu.sm_count and tiles <= _SHORT_TILES else cluster
        split = splits(gpu, blocks, cluster) if blocks <= 4 or tiles <= _SHORT_TILES * cluster else 1
        parts = (
            1 if split > 1 else _parts_that_fill(problem, gpu) if tiles * heads > 4 * gpu.sm_count else blocks
        )
        room = max(2, min(12 if resident > 12 else 8, resident // ceil_div(heads * blocks, gpu.sm_count)))
        enough = round_up(ceil_div(tiles, split * parts), 4)
        may_prefetch = has_clusters(gpu) and not attention_of(problem).read_only
        candidates = (
            {
                "kernel": "decode_attention",
                "warps": warps,
                "split": split,
                "parts": parts,
                "prefetch": may_prefetch
                * (1 + (heads <= gpu.sm_count and tiles > 6 * warps * split * parts)),
                "late": int(tiles > warps * split * parts),
            }
            for warps in reversed(_WARPS)
            if warps <= min(room, enough)
        )
        return next(each for each in candidates if self.fits(problem, gpu, each))

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return self.kernels(problem, gpu, settings)[0]

    def kernels(self, problem: Problem, gpu: Card, settings: Settings) -> list[Kernel]:
        return _kernels(problem, gpu, settings, Bindings())

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        fields = ("partials", "out", *operand_specs(problem))
        attend, *others = (
            each.launcher(device, *fields)
            for each in _kernels(problem, card(device.index), settings, bindings)
        )
        if not others:
            return Plan.of_launch(attend, device, summary_of(settings))

        def launch(*addresses: int) -> None:
            attend(*addresses)
            others[0](*addresses)

        workspace_bytes = _row_blocks(problem) * settings["parts"] * _block_partials(problem) * _PARTIAL_BYTES
        return Plan.of_launch(launch, device, summary_of(settings), workspace_bytes)


def _block_rows(problem: Problem) -> int:
    """Counts the pairs of a token and a query head whose sums fit in a warp's registers."""
    return min(problem.m * attention_of(problem).group, 32 if problem.k <= 128 else 8)


def _resident_warps(problem: Problem) -> int:
    """Counts the warps that an SM has registers for."""
    sums = round_up(_block_rows(problem), 8) * round_up(problem.k, 64)
    return 16 if sums <= 512 else 12 if sums <= 1024 else 8


def _row_blocks(problem: Problem) -> int:
    own = attention_of(problem)
    return problem.batch * own.kv_heads * ceil_div(problem.m * own.group, _block_rows(problem))


def _parts_that_fill(problem: Problem, gpu: Card) -> int:
    return min(max(1, gpu.sm_count // _row_blocks(problem)), _MOST_PARTS)


def _block_partials(problem: Problem) -> int:
    return _block_rows(problem) * problem.k // 4


def _kernels(problem: Problem, gpu: Card, settings: Settings, bindings: Bindings) -> list[Kernel]:
    own, rows, partials = attention_of(problem), _block_rows(problem), _block_partials(problem)
    warps, split, parts = settings["warps"], settings["split"], settings["parts"]
    if warps * split * parts >= 2 * ceil_div(problem.n, _TILE):
        raise UnsupportedError("the cache is too short for so many warps")
    if warps > _resident_warps(problem):
        raise UnsupportedError("so many warps would have too few registers")
    inbox_bytes = round_up(partials, split) * _PARTIAL_BYTES * (split > 1)
    shared_bytes = warps * round_up(16 * partials + 8 * rows, 16) + inbox_bytes
    if shared_bytes + _STATIC_SHARED_BYTES > gpu.shared_bytes:
        raise UnsupportedError("the warps' sums do not fit in shared memory")
    specs = {**operand_specs(problem), **bindings.specs}
    given: Any = bindings.numbers
    numbers = Numbers(**given)
    constants = {
        **{f"of_{name}": _strides(name, specs[name].strides) if name in specs else None for name in _STRIDED},
        "of_position": specs["position"].strides[0] if "position" in specs else 0,
        "sequences": problem.batch,
        "kv_heads": own.kv_heads,
        "length": problem.n,
        "window": numbers.window,
        "split_bits": split.bit_length() - 1,
        "parts": parts,
        "prefetched_tiles": settings["prefetch"],
        "late": settings["late"],
        "scale": numbers.scale,
        "soft_cap": numbers.soft_cap,
        "q_numbers": {"eps": numbers.q_eps, "offset": numbers.q_offset},
        "k_numbers": {"eps": numbers.k_eps, "offset": numbers.k_offset},
    }
    half, mask_bytes = C_TYPES[problem.dtype], 1 + own.bias
    if "mask" in specs and not own.per_head:
        constants["of_mask"]["head"] = 0  # type: ignore[index]
    shared: dict[str, int | str] = {
        "HALF": half,
        "SIZE": problem.k,
        "GROUP": own.group,
        "TOKENS": problem.m,
        "QUERY_TILES": ceil_div(rows, 8),
        "UPDATE": not own.read_only,
        "MASK": half if own.bias else "char",
        "TABLE": "fp32" if own.fp32_tables else half,
    }
    mask_strides = specs["mask"].strides[:-1] if "mask" in specs else ()
    is_mask_aligned = "mask" not in specs or gcd(problem.n, *mask_strides) * mask_bytes % 16 == 0
    variant = Variant.of(
        "decode_attention",
        WARPS=warps,
        BLOCKS_AN_SM=_resident_warps(problem) // warps,
        DENSE_SLOTS=all(specs[name].strides[2] == problem.k for name in CACHE),
        NORM=own.norm,
        ROPE=own.rope,
        INTERLEAVED=own.interleaved,
        PAIRED=own.paired,
        MASKED=own.mask or own.bias,
        MASK_HEADS=own.per_head,
        MASK_ACCESS=16 if is_mask_aligned else mask_bytes,
        SOFT_CAP=own.soft_cap,
        **shared,
    )
    attend = Kernel(variant, _row_blocks(problem) * parts * split, 32 * warps, constants, shared_bytes, split)
    if parts == 1:
        return [attend]
    lanes = 1 << (ceil_div(parts, _LANE_PARTS) - 1).bit_length()
    blocks = ceil_div(_row_blocks(problem) * partials * lanes, _JOIN_THREADS)
    return [
        attend,
        Kernel(Variant.of("attention_join", LANES=lanes, **shared), blocks, _JOIN_THREADS, constants),
    ]


def _strides(name: str, strides: tuple[int, ...]) -> dict[str, int]:
    if name in ("cos", "sin"):
        return {"batch": strides[0], "head": 0, "token": strides[1]}
    order = ("batch", "token", "head") if name in ("q", "k", "v") else ("batch", "head", "token")
    return dict(zip(order, strides, strict=False))
