"""Problems whose weights are a stack of experts', of which each row of x meets only some."""

from dataclasses import replace

from lt_tuner.problems.fusion import GLUS
from lt_tuner.problems.limits import MAX_EXPERTS, MAX_GROUPED_SIZE, MAX_TOP_K
from lt_tuner.problems.problem import Problem, canonical_layout, problem_of

BLOCK_ROWS = 128  # of FP8's blocks of scales


def experts_problem(
    m: int, n: int, k: int, dtype: str, experts: int, top_k: int, glu: str, scale_mode: str
) -> Problem:
    """Returns the problem of a layer of experts, whose N and K are those of one expert's gate_up."""
    dtype_b = dtype if scale_mode == "none" else "fp8_e4m3"
    whole = problem_of("experts", (m, n, k), dtype, "nt", experts=experts)
    return replace(whole, dtype_b=dtype_b, scale_mode=scale_mode, top_k=top_k, fusion=glu)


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
    if problem.fusion not in GLUS[1:]:
        return f"its fusion is an activation alone: {', '.join(map(str, GLUS[1:]))}"
    if problem.n % 2:
        return "N counts the rows of gate and up together, so it must be even"
    if problem.scale_mode == "128x128" and problem.n // 2 % BLOCK_ROWS:
        return f"with scales for blocks, gate and up must each have a multiple of {BLOCK_ROWS} rows"
    return None
