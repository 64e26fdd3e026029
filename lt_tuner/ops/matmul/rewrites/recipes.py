"""Which copies and products stand in for an unaligned product, and the launch of copy_rows.cu."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.spec import WORKSPACE_ALIGNMENT
from lt_tuner.problems.alignment import FAST_ROW_BYTES, padded, unaligned_sizes
from lt_tuner.problems.problem import Problem, bias_dtype, ceil_div, itemsize, round_up

# Positions among a launch's addresses.
WORKSPACE, OUT, A, B, BIAS = range(5)

_JOBS = 3
_WARPS, _UNROLL = 8, 2
_ELEMENTS = {1: "char", 2: "short", 4: "int"}


class Rows(NamedTuple):
    """The rows of one matrix. The next matrix of a batch starts `height * pitch` bytes on."""

    height: int
    nbytes: int
    pitch: int


class Copy(NamedTuple):
    """A copy between row pitches, which zeroes whatever `to` has beyond `source`."""

    to: Rows
    source: Rows
    matrices: int = 1


def copy_kernel(copies: Sequence[Copy], element_bytes: int) -> Kernel:
    """Each copy's addresses go to its element of `to` and of `from`, and must be aligned to an element."""
    jobs = [_job(copy) for copy in copies]
    return Kernel(
        Variant.of("copy_rows", ELEMENT=_ELEMENTS[element_bytes], WARPS=_WARPS, UNROLL=_UNROLL),
        blocks=sum(job["blocks"] for job in jobs),
        threads=32 * _WARPS,
        constants={"jobs": [*jobs, *[None] * (_JOBS - len(jobs))]},
    )


def _job(copy: Copy) -> dict[str, int]:
    to, source = copy.to, copy.source
    vectors = ceil_div(to.nbytes + 15, 16)  # a row may start anywhere in its first
    return {
        "blocks": ceil_div(copy.matrices * to.height * vectors, 32 * _WARPS * _UNROLL),
        "vectors": vectors,
        "matrices": copy.matrices,
        "to_rows": to.height,
        "to_bytes": to.nbytes,
        "to_pitch": to.pitch,
        "from_rows": source.height,
        "from_bytes": min(source.nbytes, to.nbytes),
        "from_pitch": source.pitch,
    }


class Place(NamedTuple):
    base: int
    offset: int = 0


class Move(NamedTuple):
    to: Place
    source: Place
    copy: Copy


class Part(NamedTuple):
    """An aligned product, and where its output and operands are."""

    problem: Problem
    places: tuple[Place, ...]


@dataclass
class Recipe:
    before: list[Move] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    after: list[Move] = field(default_factory=list)
    workspace_bytes: int = 0

    def reserve(self, nbytes: int) -> Place:
        place = Place(WORKSPACE, self.workspace_bytes)
        self.workspace_bytes += round_up(nbytes, WORKSPACE_ALIGNMENT)
        return place


def bytes_of_one_copy(problem: Problem) -> int:
    return sum(
        round_up(count * rows.height * rows.pitch, WORKSPACE_ALIGNMENT)
        for count, rows in _storage(problem).values()
    )


def padding(problem: Problem, row_bytes: int) -> Recipe:
    """Copies whatever has an unaligned size into zero-padded rows, and the output back out of them."""
    recipe, inner = Recipe(), padded(problem, row_bytes)
    places = []
    for (base, (count, own)), (_, wide) in zip(
        _storage(problem).items(), _storage(inner).values(), strict=True
    ):
        place = Place(base)
        if own != wide:
            place = recipe.reserve(count * wide.height * wide.pitch)
            if base == OUT:
                recipe.after.append(Move(Place(OUT), place, Copy(own, wide, count)))
            else:
                recipe.before.append(Move(place, Place(base), Copy(wide, own, count)))
        places.append(place)
    recipe.parts.append(Part(inner, tuple(places)))
    return recipe


def body_and_tail(problem: Problem, row_bytes: int) -> Recipe:
    """Splits an unaligned N in two. The weights are read where they are, and only the output is copied."""
    size, out_size = itemsize(problem.dtype), itemsize(problem.out_dtype)
    body = problem.n // (row_bytes // size) * (row_bytes // size)
    if unaligned_sizes(problem) != {"n"} or problem.layout[1] != "t" or problem.batch > 1 or not body:
        raise UnsupportedError(
            "a body and a tail need one matrix of weights stored as (N, K), with K aligned"
        )
    # The tail is aligned too, by repeating the body's last few columns.
    tail = round_up(problem.n - body, FAST_ROW_BYTES // size)
    recipe = Recipe()
    for first, columns, repeated in ((0, body, 0), (problem.n - tail, tail, body + tail - problem.n)):
        out = recipe.reserve(problem.m * columns * out_size)
        places = [out, Place(A), Place(B, first * problem.k * size)]
        if problem.has_bias:
            places.append(recipe.reserve(columns * out_size) if first else Place(BIAS))
            if first:
                row = _rows(1, columns, problem.out_dtype)
                recipe.before.append(Move(places[-1], Place(BIAS, first * out_size), Copy(row, row)))
        recipe.parts.append(Part(replace(problem, n=columns), tuple(places)))
        kept = (columns - repeated) * out_size
        copy = Copy(Rows(problem.m, kept, problem.n * out_size), Rows(problem.m, kept, columns * out_size))
        to = Place(OUT, (first + repeated) * out_size)
        source = Place(WORKSPACE, out.offset + repeated * out_size)
        recipe.after.append(Move(to, source, copy))
    return recipe


def _storage(problem: Problem) -> dict[int, tuple[int, Rows]]:
    """Returns how many matrices the output and each operand have, and their rows."""
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    a, b = (m, k) if problem.layout[0] == "n" else (k, m), (k, n) if problem.layout[1] == "n" else (n, k)
    return {
        OUT: (batch, _rows(m, n, problem.out_dtype)),
        A: (batch, _rows(*a, problem.dtype)),
        B: (batch, _rows(*b, problem.dtype)),
        **({BIAS: (1, _rows(1, n, bias_dtype(problem)))} if problem.has_bias else {}),
    }


def _rows(count: int, length: int, dtype: str) -> Rows:
    return Rows(count, length * itemsize(dtype), length * itemsize(dtype))
