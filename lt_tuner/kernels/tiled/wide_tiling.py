"""How quantised_wide.cu cuts a product up: which tilings fit a card, and which of them is the fastest."""

from dataclasses import dataclass
from itertools import product, starmap
from operator import itemgetter
from typing import NamedTuple

from lt_tuner.cuda.device import CLUSTER_SIZES, Card
from lt_tuner.formats.base import STEP
from lt_tuner.formats.table import formats_of
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.tiled import stage
from lt_tuner.problems.fusion import TOKEN_MULTIPLE, Fusion, fusion_of
from lt_tuner.problems.problem import Problem, ceil_div, round_up
from lt_tuner.problems.scale_modes import BLOCKWISE

CONSUMER_REGISTERS = {1: 248, 2: 232, 3: 160, 4: 112}  # by the number of groups
_MOST_STAGES = 6
CHOICES = {
    "tokens": (32, 64, 96, 128, 192, 256),
    "groups": tuple(CONSUMER_REGISTERS),
    "tiles": (1, 2),
    "split": CLUSTER_SIZES,
}

# Nanoseconds, fitted to 220 problems on an H200. They only rank the tilings.
_DECODE, _TENSOR_A_TOKEN, _DRAM_A_KIB, _L2_A_KIB = 101.5, 0.55, 0.19, 9.3  # of a step
_STEP_LATENCY, _TILE_LATENCY, _TOKEN_LATENCY = 87, 42, 0.34
_WAVE, _SUMS_A_KIB, _SPLIT = 2130, 49, 330
_NO_ROOM = 1120  # where fewer than `_SPARE_SMS` are left, on which the next launch could start early
_SPARE_SMS = 12


def _shortened(tokens: int, m: int) -> int:
    return round_up(ceil_div(m, ceil_div(m, tokens)), TOKEN_MULTIPLE)


class Tiling(NamedTuple):
    """A block is `groups` of four warps. Each has `tiles` of 64 weight rows, and all share `tokens`."""

    tokens: int
    groups: int
    tiles: int
    split: int

    def for_rows(self, m: int) -> "Tiling":
        """Shortens the tiles to what M needs, so that a config serves a whole range with the same bits."""
        return self._replace(tokens=_shortened(self.tokens, m))

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.tiles


@dataclass(frozen=True)
class Work:
    """What a tiling depends on, worked out once for the hundreds that a first call ranks."""

    problem: Problem
    fusion: Fusion
    steps: int
    step_bytes: int  # of a row of weights
    code_bits: int
    is_gathered: bool
    copies: int  # of x: one for each sibling, if their columns or their decoders' orders differ

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        formats, is_gathered = formats_of(problem), any(Arguments(problem).orders)
        differ = is_gathered or len({each.bits == 8 for each in formats}) > 1
        sizes = ceil_div(problem.k, STEP), skinny.step_bytes(problem), skinny.code_bits(problem)
        return cls(problem, fusion_of(problem), *sizes, is_gathered, len(formats) if differ else 1)

    @property
    def token_bytes(self) -> int:
        """The size of a row of x, as it is staged."""
        return 2 * STEP * self.steps * self.copies

    def across(self, tiling: Tiling) -> int:
        return self.fusion.row_blocks(tiling.rows // self.fusion.sides)

    def stage_bytes(self, tiling: Tiling) -> int:
        """Returns the size of a step's x and weights, with their two barriers."""
        x_bytes = 2 * STEP * tiling.tokens * (self.copies if self.fusion.glu else 1)
        return x_bytes + tiling.rows * self.step_bytes + 16

    def stages(self, tiling: Tiling, gpu: Card) -> int:
        """Returns how many fit beside each row's factor and bias, and each token's gain."""
        return min(
            (gpu.shared_bytes - 8 * tiling.rows - 4 * tiling.tokens) // self.stage_bytes(tiling), _MOST_STAGES
        )

    def piece(self, tiling: Tiling) -> int:
        with_gains = (self.token_bytes + 4) * (1 + self.is_gathered)
        return stage.piece(self.problem, tiling.tokens, with_gains)

    def objection(self, tiling: Tiling, gpu: Card) -> str | None:
        sums = tiling.tokens // (1 if self.problem.scale_mode in BLOCKWISE else 2)
        # With fewer, ptxas waits for each wgmma before it starts the next.
        others = (48 if tiling.tiles == 1 else 40) + 8 * (self.code_bits < 4)
        if (
            tiling.tiles * (sums + 2 * ceil_div(self.step_bytes, 16)) + others
            > CONSUMER_REGISTERS[tiling.groups]
        ):
            return "the sums do not fit in registers"
        if self.stages(tiling, gpu) < 2:
            return "two stages do not fit in shared memory"
        if tiling.split > self.steps:
            return "K is too short for so many parts"
        if self.fusion.glu and tiling.groups % 2 and (self.fusion.modes or self.copies > 1):
            return "a group of warps cannot have two formats or two orders of x"
        return None

    def fastest(self, gpu: Card) -> Tiling:
        # Of those that are alike at this M, the one with the fewest tokens is kept.
        widths = {_shortened(each, self.problem.m): each for each in CHOICES["tokens"][::-1]}
        blocks = starmap(Tiling, product(widths, CHOICES["groups"][::-1], CHOICES["tiles"][::-1], [1]))
        times = (self._fastest_split(each, gpu) for each in blocks if not self.objection(each, gpu))
        _, best = min(times, key=itemgetter(0))
        return best._replace(tokens=widths[best.tokens])

    def _fastest_split(self, tiling: Tiling, gpu: Card) -> tuple[float, Tiling]:
        """Returns the nanoseconds of the block's fastest split, and its tiling."""
        (tokens, groups, tiles, _), m = tiling, self.problem.m
        across, piece = self.across(tiling), self.piece(tiling)
        pieces, in_piece, in_all = ceil_div(m, piece), piece // tokens * across, ceil_div(m, tokens) * across
        latency = _TILE_LATENCY + _TOKEN_LATENCY * tokens
        issue = _STEP_LATENCY + tiles * (latency + groups * (_DECODE + _TENSOR_A_TOKEN * tokens))
        l2 = self.stage_bytes(tiling) / 2**10 * _L2_A_KIB
        dram = across * tiling.rows * self.step_bytes / 2**10 * _DRAM_A_KIB
        ends = _WAVE + 4 * tiling.rows * tokens / 2**10 * _SUMS_A_KIB

        def nanoseconds(split: int) -> float:
            waves = pieces * ceil_div(in_piece, gpu.clusters_at_once(split))
            step: float = (issue**4 + (dram * split / waves) ** 4 + l2**4) ** 0.25
            is_full = in_all * split / waves > gpu.sm_count - _SPARE_SMS
            wave = ceil_div(self.steps, split) * step + ends + _SPLIT * (split > 1)
            return waves * wave + _NO_ROOM * is_full

        split = min(CHOICES["split"][: self.steps][::-1], key=nanoseconds)
        return nanoseconds(split), tiling._replace(split=split)
