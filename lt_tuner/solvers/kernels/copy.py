"""The host's side of kernels/copy_rows.cu."""

from collections.abc import Sequence
from typing import NamedTuple

from lt_tuner.cuda.kernel import Kernel
from lt_tuner.cuda.nvrtc import Variant
from lt_tuner.problems.problem import ceil_div

JOBS = 3
_WARPS, _UNROLL = 8, 2
_ELEMENTS = {1: "char", 2: "short", 4: "int"}


class Rows(NamedTuple):
    """The rows of one matrix. The next matrix of a batch starts `height * pitch` bytes on."""

    height: int
    nbytes: int
    pitch: int


class Copy(NamedTuple):
    """What `to` has beyond `source` is zeroed."""

    to: Rows
    source: Rows
    matrices: int = 1


def copy_kernel(copies: Sequence[Copy], element_bytes: int) -> Kernel:
    """Takes JOBS destinations and then JOBS sources, each aligned to an element."""
    jobs = [_job(copy) for copy in copies]
    jobs += [(0,) * len(jobs[0])] * (JOBS - len(jobs))
    return Kernel(
        Variant.of("copy_rows", ELEMENT=_ELEMENTS[element_bytes], WARPS=_WARPS, UNROLL=_UNROLL),
        blocks=sum(job[0] for job in jobs),
        threads=32 * _WARPS,
        pointers=2 * JOBS,
        constants=tuple(field for job in jobs for field in job),
    )


def _job(copy: Copy) -> tuple[int, ...]:
    to, source = copy.to, copy.source
    vectors = ceil_div(to.nbytes + 15, 16)  # a row may start anywhere in its first
    blocks = ceil_div(copy.matrices * to.height * vectors, 32 * _WARPS * _UNROLL)
    return (blocks, vectors, copy.matrices, *to, source.height, min(source.nbytes, to.nbytes), source.pitch)
