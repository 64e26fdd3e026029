"""The host's side of planes_stage.cu and planes_tiled.cu."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from operator import add
from typing import NamedTuple

import torch

from lt_tuner.cuda import tensor_map
from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.formats.blocks import slices
from lt_tuner.formats.spec import regions
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.problems.problem import ACTIVATIONS, Problem, ceil_div, round_up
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
    """A problem, or a piece of one, in tiles of 128 rows and `width` columns. `swapped` rows are b's.

    A fused problem's weights, which are all as wide, are `siblings`: a batch that shares its rows.
    """

    problem: Problem  # of one weight
    planes: int
    swapped: bool
    width: int
    batch: int
    rows: Side
    columns: Side
    siblings: bool
    has_residual: bool

    @classmethod
    def of(cls, problem: Problem, planes: int, swapped: int, width: int) -> "Work":
        fusion = fusion_of(problem)
        count, problem = len(fusion.widths), replace(problem, n=fusion.widths[0])
        a = Side.of(problem.m, problem.k, problem.layout[0] == "n")
        b = Side.of(problem.n, problem.k, problem.layout[1] == "t")
        sides = (b, a) if swapped else (a, b)
        return cls(
            problem, planes, bool(swapped), width, problem.batch * count, *sides, count > 1, fusion.residual
        )

    @property
    def is_scaled(self) -> bool:
        return self.planes == 2

    @property
    def batch_of_rows(self) -> int:
        return 1 if self.siblings else self.batch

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
        """Where the columns' slots and powers start, then the rows' copy and powers, and where those end."""
        columns = self.batch * round_up(self.columns.rows, self.width)
        rows, depth = self.batch_of_rows * round_up(self.rows.rows, 8), self.steps * DEPTH
        of_columns = 2 * self.planes * columns * depth, 4 * columns * self.is_scaled
        return regions([*of_columns, 4 * rows * depth * self.copies_rows, 4 * rows * self.is_scaled])

    def cut(self, batch: int, rows: int, columns: int) -> "Work":
        return replace(
            self, batch=batch, rows=self.rows._replace(rows=rows), columns=self.columns._replace(rows=columns)
        )

    def pieces(self) -> Iterator[tuple[slice, slice, slice]]:
        """Yields ranges of the batch, the rows and the columns, whose scratch is within the limit."""
        batch, rows, columns = whole = self.batch, self.rows.rows, self.columns.rows
        while (starts := self.cut(batch, rows, columns).scratch)[-1] > WORKSPACE_LIMIT:
            if batch > 1 and not self.siblings:
                batch = ceil_div(batch, 2)
            elif columns > self.width and (2 * starts[2] >= starts[-1] or rows <= BLOCK_ROWS):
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
    def operands(self) -> list[str]:
        """The product's fields for the addresses that a launch takes after `out`."""
        fields = ["rows"]
        for at in range(self.batch if self.siblings else 1):
            fields += [f"columns[{at}]", *[f"bias[{at}]"] * self.problem.has_bias]
        if self.swapped:
            fields[:2] = "columns[0]", "rows"
        return fields + ["residual"] * self.has_residual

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
            SIBLINGS=self.siblings and splits,
            COPIES=self.copies_rows and not splits,
            PAIRED=side.k_stride == 1 and k % 2 == 0,
        )
        constants = {"strides": side.strides, "rows": side.rows, "padded_rows": padded, "k": k}
        batch = self.batch if splits else self.batch_of_rows
        return Kernel(variant, batch * padded // 8, 256, constants)  # type: ignore[arg-type]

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
            SIBLINGS=self.siblings,
            BIASED=problem.has_bias,
            RESIDUAL=self.has_residual,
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
    """Returns a function of (stream, workspace, out, the operands), and the workspace's bytes."""
    of_size, problem = cache(lambda *sizes: _one_piece(work.cut(*sizes), gpu, device)), work.problem
    fields, launches, workspace_bytes = [name.partition("[")[0] for name in ("out", *work.operands)], [], 0
    for piece in work.pieces():
        (batch, row, column), sizes = (
            (each.start for each in piece),
            [each.stop - each.start for each in piece],
        )
        m, n = (column, row) if work.swapped else (row, column)
        out = 4 * ((batch * problem.m + m) * problem.n + n)
        offsets = {"out": out, "residual": out, "bias": 4 * n}
        offsets |= {"rows": work.rows.offset(batch, row), "columns": work.columns.offset(batch, column)}
        launches.append((of_size(*sizes), [offsets[name] for name in fields]))
        workspace_bytes = max(workspace_bytes, work.cut(*sizes).scratch[-1])

    def in_pieces(stream: int, workspace: int, *addresses: int) -> None:
        for launch, own in launches:
            launch(stream, workspace, *map(add, addresses, own))

    return launches[0][0] if len(launches) == 1 else in_pieces, workspace_bytes


def _one_piece(work: Work, gpu: Card, device: torch.device) -> Launch:
    (tiled, of_columns, *of_rows), fields = work.kernels(gpu), work.operands
    multiply = tiled.launcher(device, "weights_map", "slots", "column_powers", "row_powers", "out", *fields)
    sources = (name.replace("columns", "from") if "columns" in name else None for name in fields)
    split = of_columns.launcher(device, "to", "powers", *sources)
    prepare = [each.launcher(device, "to", "powers", "from[0]") for each in of_rows]
    _, column_powers, copy, row_powers, _ = work.scratch
    rows_at, copies, batch = fields.index("rows"), work.copies_rows, work.batch_of_rows
    shape = (
        (4 * DEPTH * work.steps, round_up(work.rows.rows, 8))
        if copies
        else (4 * work.problem.k, work.rows.rows)
    )

    def launch(stream: int, workspace: int, out: int, *operands: int) -> None:
        split(stream, workspace, workspace + column_powers, *operands)
        if prepare:
            prepare[0](stream, workspace + copy, workspace + row_powers, operands[rows_at])
        words = tensor_map.tensor_map(workspace + copy if copies else operands[rows_at], *shape, batch)
        multiply(stream, *words, workspace, workspace + column_powers, workspace + row_powers, out, *operands)

    return launch
