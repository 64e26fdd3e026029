"""Problems whose weights are a stack of experts', of which each row of x meets only some."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lt_tuner.problems.formats import FORMAT_SPECS, MIXED, SPEC_OF_SCALE_MODE, type_objection
from lt_tuner.problems.fusion import GLUS, Fusion, fusion_of
from lt_tuner.problems.limits import MAX_EXPERTS, MAX_GROUPED_SIZE, MAX_TOP_K
from lt_tuner.problems.problem import Problem, canonical_layout, problem_of

BLOCK_ROWS = 128  # of FP8's blocks of scales
EXPERTS, FP8_EXPERTS = "experts", "fp8_experts"  # the second's plans may round what they multiply to FP8
_FP8_MODES = FORMAT_SPECS["fp8"].scale_modes


class Stack(NamedTuple):
    """One projection's weights, of (N, K) for each expert."""

    name: str
    scale_mode: str
    n: int
    k: int


def experts_problem(
    sizes: Sequence[int],
    dtype: str,
    experts: int,
    top_k: int,
    glu: str,
    modes: Sequence[str] = ("none", "none"),
    has_bias: bool = False,
) -> Problem:
    """Returns the problem of a layer of experts, whose N and K are those of one expert's gate_up.

    `modes` are the scale modes of gate_up and down, or of gate, up and down.
    """
    is_uniform = len(modes) == 2 and modes[0] == modes[1]
    mode = modes[0] if is_uniform else MIXED
    return replace(
        problem_of(EXPERTS, sizes, dtype, "nt", experts=experts, top_k=top_k),
        dtype_b=dtype if mode == "none" else SPEC_OF_SCALE_MODE[mode].dtype if is_uniform else MIXED,
        scale_mode=mode,
        fusion=str(Fusion((), glu=glu, modes=() if is_uniform else tuple(modes))),
        epilogue="bias" if has_bias else "none",
    )


def stacks_with(modes: Sequence[str], n: int, k: int) -> list[Stack]:
    """Returns gate_up and down, or gate, up and down, for N and K as a problem has them."""
    names = ("gate_up",) if len(modes) == 2 else ("gate", "up")
    first = (Stack(name, mode, n // len(names), k) for name, mode in zip(names, modes, strict=False))
    return [*first, Stack("down", modes[-1], k, n // 2)]


def stacks_of(problem: Problem) -> list[Stack]:
    return stacks_with(fusion_of(problem).modes or [problem.scale_mode] * 2, problem.n, problem.k)


def is_fp8(problem: Problem) -> bool:
    return problem.scale_mode in _FP8_MODES


def may_round(problem: Problem) -> bool:
    """Whether the layer is one that `FP8_EXPERTS` takes."""
    return is_fp8(problem) and not problem.has_bias and problem.fusion in GLUS


def grouped_problem(m: int, n: int, k: int, dtype: str, groups: int, layout: str) -> Problem:
    return problem_of("grouped_matmul", (m, n, k), dtype, canonical_layout(layout, m, n, k), experts=groups)


def slots(problem: Problem) -> int:
    """Counts the pairs of a token and one of its experts."""
    return problem.m * (problem.top_k or 1)


def share_in_use(experts: int, top_k: int, tokens: int) -> float:
    """Returns the share of the experts that have a token on average, under even routing."""
    return 1 - (1 - min(1, top_k / experts)) ** tokens


def experts_in_use(problem: Problem) -> float:
    return problem.experts * share_in_use(problem.experts, problem.top_k or 1, problem.m)


def expert_size(problem: Problem) -> int:
    """Counts one expert's weights. A layer's down is half as large as its gate_up."""
    return problem.n * problem.k * (3 if problem.top_k else 2) // 2


def objection(problem: Problem) -> str | None:
    """Returns why no plan computes the problem, if none does."""
    if problem.experts > MAX_EXPERTS or problem.top_k > MAX_TOP_K:
        return f"the limits are {MAX_EXPERTS:,} experts, and {MAX_TOP_K} for a token"
    if max(slots(problem), problem.n, problem.k) > MAX_GROUPED_SIZE:
        return f"N, K and the tokens times their experts may each be at most {MAX_GROUPED_SIZE:,}"
    if problem.layout[0] != "n":
        return "a must be row-major"
    if not problem.top_k:
        return None
    fusion = fusion_of(problem)
    if not fusion.glu or problem.fusion != str(Fusion((), glu=fusion.glu, modes=fusion.modes)):
        return (
            "its fusion is an activation alone, or after its stacks' scale modes, as in q4_k+q4_k+q6_k silu"
        )
    if len(fusion.modes) > 3:
        return "it has scale modes for gate_up and down, or for gate, up and down"
    if problem.op == FP8_EXPERTS and not may_round(problem):
        return f"it takes the scale modes {', '.join(_FP8_MODES)}, and no bias or clamp"
    if problem.n % 2:
        return "N counts the rows of gate and up together, so it must be even"
    if problem.scale_mode == "128x128" and problem.n // 2 % BLOCK_ROWS:
        return f"with scales for blocks, gate and up must each have a multiple of {BLOCK_ROWS} rows"
    for _, mode, _, k in stacks_of(problem):
        if (spec := SPEC_OF_SCALE_MODE.get(mode)) and k % spec.block:
            return f"{spec.title} has blocks of {spec.block} values, so no projection can have {k} inputs"
        if reason := type_objection(mode, problem.dtype):
            return reason
    return None
