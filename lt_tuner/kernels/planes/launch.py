"""The host's side of planes_stage.cu and planes_tiled.cu."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import torch

from lt_tuner.cuda import tensor_map
from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.formats.blocks import slices
from lt_tuner.formats.spec import WORKSPACE_ALIGNMENT
from lt_tuner.problems.problem import ACTIVATIONS, FP16X3, Problem, ceil_div, round_up
from lt_tuner.solvers.base import Launch

FILES = STAGE_FILE, FILE = "planes_stage", "planes_tiled"
DEPTH, BLOCK_ROWS = 32, 128
WORKSPACE_LIMIT = 128 * 2**20
LONGEST_K = 2**16  # at which one tile's rows and columns still fit the workspace
_MOST_STAGES = 8


class Side(NamedTuple):
    """One operand, as rows that run along K. The strides are in elements."""

    rows: int
    batch_stride: int
    row_stride: int
    k_stride: int

    @classmethod
    def of(cls, rows: int, k: int, is_k_major: bool) -> "Side":
        return cls(rows, rows * k, *((k, 1) if is_k_major else (1, rows)))

    @property
    def strides(self) -> dict[str, int]:
        return {"batch": self.batch_stride, "row": self.row_stride, "k": self.k_stride}

    def offset(self, batch: int, row: int) -> int:
        return 4 * (batch * self.batch_stride + row * self.row_stride)


@dataclass(frozen=True)
class Work:
    """A problem, or a piece of one, in tiles of 128 rows and `width` columns. `swapped` rows are b's."""

    problem: Problem
    swapped: bool
    width: int
    batch: int
    rows: Side
    columns: Side

    @classmethod
    def of(cls, problem: Problem, swapped: bool, width: int) -> "Work":
        a = Side.of(problem.m, problem.k, problem.layout[0] == "n")
        b = Side.of(problem.n, problem.k, problem.layout[1] == "t")
        return cls(problem, swapped, width, problem.batch, *((b, a) if swapped else (a, b)))

    @property
    def is_scaled(self) -> bool:
        return self.problem.dtype == FP16X3

    @property
    def planes(self) -> int:
        return 2 if self.is_scaled else 3

    @property
    def steps(self) -> int:
        return ceil_div(self.problem.k, DEPTH)

    @property
    def copies_rows(self) -> bool:
        """Whether TMA cannot read the rows as they lie."""
        return self.rows.k_stride != 1 or self.problem.k % 4 != 0

    @property
    def tiles(self) -> int:
        return self.batch * ceil_div(self.rows.rows, BLOCK_ROWS) * ceil_div(self.columns.rows, self.width)

    @property
    def scratch(self) -> list[int]:
        """The bytes of the columns' slots and powers, and of the rows' copy and powers."""
        columns, rows = (
            self.batch * round_up(self.columns.rows, self.width),
            self.batch * round_up(self.rows.rows, 8),
        )
        depth = self.steps * DEPTH
        sizes = (
            2 * self.planes * columns * depth,
            4 * columns * self.is_scaled,
            4 * rows * depth * self.copies_rows,
            4 * rows * self.is_scaled,
        )
        return [round_up(each, WORKSPACE_ALIGNMENT) for each in sizes]

    def cut(self, batch: int, rows: int, columns: int) -> "Work":
        return replace(
            self, batch=batch, rows=self.rows._replace(rows=rows), columns=self.columns._replace(rows=columns)
        )

    def pieces(self) -> Iterator[tuple[slice, slice, slice]]:
        """Yields ranges of the batch, the rows and the columns, whose scratch is within the limit."""
        batch, rows, columns = whole = self.batch, self.rows.rows, self.columns.rows
        while sum(sizes := self.cut(batch, rows, columns).scratch) > WORKSPACE_LIMIT:
            if batch > 1:
                batch = ceil_div(batch, 2)
            elif columns > self.width and (sizes[0] >= sum(sizes[2:]) or rows <= BLOCK_ROWS):
                columns = round_up(ceil_div(columns, 2), self.width)
            elif rows > BLOCK_ROWS:
                rows = round_up(ceil_div(rows, 2), BLOCK_ROWS)
            else:
                break
        return product(slices(whole[0], batch), slices(whole[1], rows), slices(whole[2], columns))

    def kernels(self, gpu: Card) -> list[Kernel]:
        """The product, the columns' staging, and the rows' if they need any."""
        of_rows = [self._stage(self.rows, False)] if self.is_scaled or self.copies_rows else []
        return [self._tiled(gpu), self._stage(self.columns, True), *of_rows]

    @property
    def _half(self) -> str:
        return "fp16" if self.is_scaled else "bf16"

    def _stage(self, side: Side, splits: bool) -> Kernel:
        padded, k = round_up(side.rows, self.width if splits else 8), self.problem.k
        variant = Variant.of(
            STAGE_FILE,
            HALF=self._half,
            BLOCK_COLUMNS=self.width if splits else 8,
            SPLITS=splits,
            COPIES=self.copies_rows and not splits,
            PAIRED=side.k_stride == 1 and k % 2 == 0,
        )
        constants = {"strides": side.strides, "rows": side.rows, "padded_rows": padded, "k": k}
        return Kernel(variant, self.batch * padded // 8, 256, constants)  # type: ignore[arg-type]

    def _tiled(self, gpu: Card) -> Kernel:
        problem, stage_bytes = self.problem, DEPTH * (4 * BLOCK_ROWS + 2 * self.planes * self.width) + 16
        stages = min(_MOST_STAGES, gpu.shared_bytes // stage_bytes)
        variant = Variant.of(
            FILE,
            TMA=True,
            HALF=self._half,
            BLOCK_COLUMNS=self.width,
            STAGES=stages,
            SWAPPED=self.swapped,
            PAIRED=not self.swapped and problem.n % 2 == 0,
            BIASED=problem.has_bias,
            ACTIVATION=ACTIVATIONS.index(problem.activation),
        )
        constants = {
            "row_strides": self.rows.strides,
            "column_strides": self.columns.strides,
            "m": self.rows.rows,
            "n": self.columns.rows,
            "k": problem.k,
            "batch": self.batch,
            "out_pitch": problem.n,
            "out_batch": problem.m * problem.n,
            "padding": None,
        }
        return Kernel(variant, min(gpu.sm_count, self.tiles), 384, constants, stages * stage_bytes)  # type: ignore[arg-type]


def launcher(work: Work, gpu: Card, device: torch.device) -> tuple[Launch, int]:
    """Returns a function of (stream, workspace, out, a, b, any bias), and the workspace's bytes."""
    of_size, problem = cache(lambda *sizes: _one_piece(work.cut(*sizes), gpu, device)), work.problem
    pieces = list(work.pieces())
    sizes = [[each.stop - each.start for each in piece] for piece in pieces]
    launches = []
    for (batches, rows, columns), size in zip(pieces, sizes, strict=True):
        of_rows, of_columns = (
            work.rows.offset(batches.start, rows.start),
            work.columns.offset(batches.start, columns.start),
        )
        m, n, a, b = (
            (columns.start, rows.start, of_columns, of_rows)
            if work.swapped
            else (rows.start, columns.start, of_rows, of_columns)
        )
        launches.append((of_size(*size), 4 * ((batches.start * problem.m + m) * problem.n + n), a, b, 4 * n))

    def in_pieces(stream: int, workspace: int, out: int, a: int, b: int, bias: int = 0) -> None:
        for launch, out_at, a_at, b_at, bias_at in launches:
            launch(stream, workspace, out + out_at, a + a_at, b + b_at, bias + bias_at)

    return launches[0][0] if len(launches) == 1 else in_pieces, sum(work.cut(*sizes[0]).scratch)


def _one_piece(work: Work, gpu: Card, device: torch.device) -> Launch:
    tiled, *stages = work.kernels(gpu)
    multiply = tiled.launcher(
        device, "weights_map", "slots", "row_powers", "column_powers", "out", "rows", "columns", "bias"
    )
    split, *prepare = (each.launcher(device, "to", "powers", "from") for each in stages)
    slots, column_powers, copy, _ = work.scratch
    copy_at, swapped, copies = slots + column_powers, work.swapped, work.copies_rows
    shape = (
        (4 * DEPTH * work.steps, round_up(work.rows.rows, 8))
        if copies
        else (4 * work.problem.k, work.rows.rows)
    )

    def launch(stream: int, workspace: int, out: int, a: int, b: int, bias: int = 0) -> None:
        rows, columns = (b, a) if swapped else (a, b)
        row_powers = workspace + copy_at + copy
        split(stream, workspace, workspace + slots, columns)
        if prepare:
            prepare[0](stream, workspace + copy_at, row_powers, rows)
        words = tensor_map.tensor_map(workspace + copy_at if copies else rows, *shape, work.batch)
        multiply(stream, *words, workspace, row_powers, workspace + slots, out, rows, columns, bias)

    return launch
