"""cuBLASLt's known faults, from NVIDIA's release notes, and which products can meet the worst of them."""

from typing import NamedTuple

from lt_tuner.problems.problem import BITS, Problem, ceil_div, is_full_fp32

_STAGE_BITS = 1024  # of K in one stage of algorithm 66: 64 values of 16 bits
_TILE_OUTPUTS, _TILE_SIDE = 2**16, 768  # no tile of its has more
FAR_ROW_BYTES = 2**31  # from which a leading dimension overflows in algorithm 66
_MOST_WAVES = 4  # K is split only to fill the card, so this is generous


class Fault(NamedTuple):
    versions: range  # of the library, which are not the toolkit's
    majors: range  # of compute capability
    text: str

    def applies(self, version: int, capability: tuple[int, int] | None) -> bool:
        return version in self.versions and (capability is None or capability[0] in self.majors)


_FROM_HOPPER = range(9, 100)

# Fixed in CUDA 13.4 Update 1, whose cuBLASLt is 13.8.0.
END_OF_K = Fault(
    range(120603, 130800),
    _FROM_HOPPER,
    "from Hopper on, split-K can drop the end of K (NVIDIA 6580689; fixed in cuBLASLt 13.8.0). "
    "The dispatcher avoids it, and `lt-tuner audit` finds it in torch's own calls",
)
TENSOR_MEMORY = Fault(
    range(120804, 130101),
    range(10, 12),
    "on compute capability 10.x and 11.x, a product can be wrong while another stream uses Tensor Memory "
    "(NVIDIA 5807900; fixed in cuBLASLt 13.1.1). No gate can see it",
)
KNOWN = (
    END_OF_K,
    TENSOR_MEMORY,
    Fault(
        range(130100, 130101),
        _FROM_HOPPER,
        "algorithm 66 can be wrong, fault or hang on rows of 2 GiB or more, on ldc = 0, and on FP8 with "
        "a beta and a zero scale of C. No plan of lt-tuner's has any of those",
    ),
    Fault(
        range(130100, 130101),
        range(9, 10),
        "an FP8 product with N = 1 and a scale for each row writes only its first row. "
        "lt-tuner uses its own kernel there",
    ),
    Fault(
        range(120000, 140000),
        range(9, 10),
        "under a partial MPS share of a Hopper card, large clusters are reported to leave output unwritten. "
        "Records are kept apart by the count of visible SMs",
    ),
)


def may_drop_end_of_k(problem: Problem, sm_count: int) -> bool:
    """Whether some likely split count leaves a remainder, and parts that are whole stages."""
    m, n, k = problem.m, problem.n, problem.k
    if is_full_fp32(problem.dtype) or not problem.batch * m * n:
        return False
    stage = _STAGE_BITS // BITS[problem.dtype]
    tiles = problem.batch * max(ceil_div(m * n, _TILE_OUTPUTS), ceil_div(max(m, n), _TILE_SIDE))
    most_splits = min(k // stage, _MOST_WAVES * sm_count // tiles)
    return any(k % splits and k // splits % stage == 0 for splits in range(k % stage + 1, most_splits + 1))
