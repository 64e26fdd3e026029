"""The host's side of grouped_tiled.cu."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, gcd, sqrt
from typing import NamedTuple

import torch

from lt_tuner.cuda import tensor_map
from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import MOST_BLOCKS, Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.table import FORMATS
from lt_tuner.kernels.arguments import ScaleGrid, decoder_header
from lt_tuner.problems.fusion import EXPERT_GLUS
from lt_tuner.problems.problem import ACTIVATIONS, ceil_div

FILE = "grouped_tiled"
ROWS = (64, 128, 256)
TOKENS = (16, 32, 64, 96, 128, 160, 192, 256)
QUANTIZED_FORMAT = FORMATS["fp8"]  # the only one that the kernel decodes

_READING = {64: 70, 128: 128, 256: 275}  # a tile's time where memory is the limit, by its rows
_MOST_STAGES = 8
_MOST_SUMS = 192  # of a thread
_MOST_DECODED_SUMS, _MOST_MMA_SYNC_SUMS = 128, 96  # beside which operands pass through registers
# Few, since each is compiled when it is first needed. Wider tiles leave too few stages.
_UNTUNED_TOKENS, _WIDEST_UNTUNED = (16, 32, 96), 192


class GroupScales(NamedTuple):
    stride: int  # in bytes, from one group's scales to the next
    grid: ScaleGrid


@dataclass(frozen=True, kw_only=True)
class GroupedProduct:
    """One launch's work: `m` rows in `groups`, each times its own weights, for `n` columns of results."""

    m: int
    n: int
    k: int
    dtype: str
    groups: int = 1
    k_major: bool = True
    glu: str | None = None
    activation: str | None = None
    has_bias: bool = False  # in each group
    gathers: bool = False
    zeroes_rest: bool = False
    scales: GroupScales | None = None  # of FP8 weights
    rounded_rows: int = 0  # of x, if it is in FP8 too

    @property
    def is_blockwise(self) -> bool:
        return bool(self.scales and self.scales.grid["row_bits"])

    @property
    def decodes(self) -> bool:
        return bool(self.scales) and not self.rounded_rows

    @property
    def weight_rows(self) -> int:
        return self.n * (2 if self.glu else 1)

    @property
    def lines(self) -> tuple[int, int]:
        """The bytes of each line of one group's weights as they are stored, and the number of lines."""
        length, count = (self.k, self.weight_rows) if self.k_major else (self.weight_rows, self.k)
        return length * (1 if self.scales else 2), count

    def uses_tma(self, gpu: Card) -> bool:
        return gpu.has_wgmma and self.lines[0] % 16 == self.k % 8 == 0

    def tiles(self, rows: int, tokens: int) -> int:
        """Returns the most tiles that any grouping of the rows makes."""
        return token_tiles(self.m, self.groups, tokens) * ceil_div(self.weight_rows, rows)


def token_tiles(m: int, groups: int, tokens: int) -> int:
    """Returns the most tiles of so many tokens that any grouping of M rows makes."""
    return min(m, (m + groups * (tokens - 1)) // tokens)


def kernel(product: GroupedProduct, gpu: Card, rows: int, tokens: int, split: int = 1) -> Kernel:
    """A tile has so many `rows` of weights, of both matrices in a GLU, and up to so many `tokens`.

    A plain product with whole vectors in its rows may `split` each tile's K among a cluster's blocks.
    """
    if reason := _objection(product, gpu, rows, tokens):
        raise UnsupportedError(reason)
    if split > ceil_div(product.lines[0], tensor_map.LINE_BYTES):
        raise UnsupportedError("K is too short for so many parts")
    count = product.tiles(rows, tokens)
    groups, tiles = _warpgroups(product, rows)
    stages, uses_tma = _stages(product, gpu, rows, tokens), product.uses_tma(gpu)
    decoder: dict[str, int | str] = {}
    if product.decodes:
        header = decoder_header(QUANTIZED_FORMAT)
        decoder = {"DECODER": header, "FORMAT": QUANTIZED_FORMAT.decoder, "ACCESS": 16, "TILED": False}
    stride, grid = product.scales or (0, None)
    # With over half of an SM's shared memory, each block has an SM of its own, however early it starts.
    shared_bytes = max(stages * (_stage_bytes(product, rows, tokens) + 16), gpu.shared_bytes // 2 + 2**10)
    return Kernel(
        Variant.of(
            FILE,
            HALF=product.dtype,
            TMA=uses_tma,
            GROUPS=groups,
            TILES=tiles,
            BLOCK_TOKENS=tokens,
            STAGES=stages,
            SPLIT=split,
            K_MAJOR=product.k_major,
            GATE=EXPERT_GLUS.index(product.glu),
            ACTIVATION=ACTIVATIONS.index(product.activation),
            BIASED=product.has_bias * min(product.groups, 2),
            ROUNDED=bool(product.rounded_rows),
            GATHER=product.gathers,
            ZERO_REST=product.zeroes_rest,
            BLOCKWISE=product.is_blockwise,
            WHOLE=product.n % 8 == 0,
            X_ACCESS=gcd(16, 2 * product.k),
            W_ACCESS=gcd(16, product.lines[0]),
            **decoder,
        ),
        blocks=count * split if split > 1 else min(gpu.sm_count, count),
        threads=128 * (groups + uses_tma),
        constants={
            **({} if uses_tma else {"weights_map": None}),
            "m": product.m,
            "n": product.n,
            "k": product.k,
            "groups": product.groups,
            "stride_scales": stride,
            "grid": grid,
            "x_rows": product.rounded_rows,
            "swiglu": None,
        },
        shared_bytes=shared_bytes,
        cluster=split,
    )


def launcher(
    product: GroupedProduct, device: torch.device, tiled: Kernel, *others: str | None
) -> Callable[..., None]:
    """Returns a function of (stream, workspace, out, x, weights), and then the fields named by `others`."""
    gpu, (line_bytes, lines) = card(device.index), product.lines
    fields = "out", "x", "weights", *others
    if not product.uses_tma(gpu):
        return tiled.launcher(device, None, *fields)
    enqueue = tiled.launcher(device, "weights_map", *fields)

    def launch(stream: int, workspace: int, out: int, x: int, weights: int, *addresses: int) -> None:
        words = tensor_map.tensor_map(weights, line_bytes, lines, product.groups)
        enqueue(stream, *words, out, x, weights, *addresses)

    return launch


def guess(product: GroupedProduct, gpu: Card, groups_in_use: float) -> tuple[int, int]:
    """Returns the rows and tokens with least work for the busiest SM, and room for a busy group."""
    mean, height = product.m / product.groups, product.m / groups_in_use
    busy = min(product.m, 2 * mean + 4 * sqrt(mean))
    ranked = []
    for rows in ROWS:
        if fitting := [each for each in TOKENS if not _objection(product, gpu, rows, each)]:
            widest = min(fitting[-1], _WIDEST_UNTUNED)
            offered = _UNTUNED_TOKENS if product.groups > 1 else fitting
            tokens = min([widest, *(each for each in offered if each >= busy)])
            parts = ceil(height / tokens)
            waves = ceil(groups_in_use * parts * ceil_div(product.weight_rows, rows) / gpu.sm_count)
            # In the time of reading one row. FP8 needs tall tiles to hide decoding or scaling.
            multiplying = (rows + 32) * height / parts / 128
            ranked.append(
                (waves * (max(_READING[rows], multiplying) + 96 * bool(product.scales)), -rows, tokens)
            )
    _, negated_rows, tokens = min(ranked)
    return -negated_rows, tokens


def _warpgroups(product: GroupedProduct, rows: int) -> tuple[int, int]:
    """Returns how many warpgroups multiply, and how many tiles of 64 rows each has."""
    tiles = 2 if product.glu or rows == 256 else 1
    return rows // 64 // tiles, tiles


def _stage_bytes(product: GroupedProduct, rows: int, tokens: int) -> int:
    return tensor_map.LINE_BYTES * (rows + tokens * (2 if product.decodes else 1)) + 4 * tokens * bool(
        product.rounded_rows
    )


def _stages(product: GroupedProduct, gpu: Card, rows: int, tokens: int) -> int:
    return min(_MOST_STAGES, gpu.shared_bytes // (_stage_bytes(product, rows, tokens) + 16))


def _objection(product: GroupedProduct, gpu: Card, rows: int, tokens: int) -> str | None:
    groups, tiles = _warpgroups(product, rows)
    if not groups:
        return "a GLU needs 64 rows of each matrix"
    most = _MOST_DECODED_SUMS if product.decodes else _MOST_SUMS
    of_step = 1 if product.rounded_rows else tiles * product.is_blockwise
    if (tiles + of_step) * tokens // 2 > (most if product.uses_tma(gpu) else _MOST_MMA_SYNC_SUMS):
        return "the sums do not fit in registers"
    if _stages(product, gpu, rows, tokens) < (3 if product.uses_tma(gpu) else 2):
        return "too few stages fit in shared memory"
    if product.tiles(rows, tokens) + gpu.sm_count > MOST_BLOCKS:
        return "there would be too many tiles"
    return None
