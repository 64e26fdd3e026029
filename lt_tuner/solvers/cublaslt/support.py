"""What cuBLASLt's manual rules out. The library accepts such descriptors, and says only "not supported"."""

from lt_tuner.cuda.faults import FAR_ROW_BYTES
from lt_tuner.errors import UnsupportedError
from lt_tuner.problems import Problem
from lt_tuner.problems.problem import BITS, EPILOGUES
from lt_tuner.store.record import version_text

_ANY_NEWER = (999, 0)

# Scale mode -> the first library version, and the lowest and highest compute capability.
_SCALE_MODES = {
    "tensor": (120000, (8, 9), _ANY_NEWER),
    "row": (120900, (9, 0), (9, 0)),
    "1x128": (120900, (9, 0), (9, 0)),
    "128x128": (120900, (9, 0), (9, 0)),
    "mxfp8": (120800, (10, 0), _ANY_NEWER),
    "nvfp4": (120800, (10, 0), _ANY_NEWER),
}


def check_card(scale_mode: str, capability: tuple[int, int]) -> None:
    _, lowest, highest = _SCALE_MODES[scale_mode]
    if not lowest <= capability <= highest:
        needed = f"{lowest[0]}.{lowest[1]}{' or later' if highest == _ANY_NEWER else ''}"
        raise UnsupportedError(
            f"scale mode {scale_mode} needs compute capability {needed}; "
            f"this card has {capability[0]}.{capability[1]}"
        )


def check_supported(problem: Problem, capability: tuple[int, int], version: int) -> None:
    rows = (
        (problem.k if problem.layout[0] == "n" else problem.m, problem.dtype),
        (problem.n if problem.layout[1] == "n" else problem.k, problem.dtype_b),
        (problem.n, problem.out_dtype),
    )
    if any(length * BITS[dtype] // 8 >= FAR_ROW_BYTES for length, dtype in rows):
        raise UnsupportedError("cuBLASLt can fault on rows of 2 GiB or more")
    if not EPILOGUES[problem.epilogue].cublaslt:
        raise UnsupportedError(f"cuBLASLt has no epilogue for {problem.epilogue}")
    mode = problem.scale_mode
    if mode == "none":
        return
    check_card(mode, capability)
    if version < (first := _SCALE_MODES[mode][0]):
        raise UnsupportedError(
            f"scale mode {mode} needs cuBLASLt {version_text(first)}; this is {version_text(version)}"
        )
    if problem.layout != "nt" and capability < (10, 0):
        raise UnsupportedError("FP8 products need layout nt on this card")
    if problem.k % 16:
        raise UnsupportedError("FP8 and FP4 products need K to be a multiple of 16")
    if mode in ("1x128", "128x128") and (problem.m % 4 or problem.n % 4):
        raise UnsupportedError(f"scale mode {mode} needs M and N to be multiples of 4")
