"""Times a layer of experts beside transformers and a read: `python -m benchmarks.experts`."""

from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from benchmarks import harness, limits
from benchmarks.harness import Rival
from benchmarks.kernels import no_records, tune_as_asked
from lt_tuner import Problem, dispatcher
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.routings import even
from lt_tuner.problems.experts import expert_size, experts_problem, slots
from lt_tuner.solvers.base import Operands

# Experts, those of a token, H and I.
LAYERS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral-8x7B": (8, 2, 4096, 14336)}
FEW, MANY = (1, 16, 128), 2048
MODES = ("none", "row", "128x128")
_MOST_COPIED_BYTES = 16 * 2**30  # by batched_mm, which copies an expert for each slot
_COLUMNS = ("read", "grouped_mm", "batched_mm", "untuned", "tuned")


def main() -> None:
    tuned = tune_as_asked(__doc__, [problem_of(name, MANY, "none") for name in LAYERS])
    times = {}
    for name, mode in product(LAYERS, MODES):
        stacks = weights_of(problem_of(name, 1, mode))
        for m in (*FEW, MANY):
            problem = problem_of(name, m, mode)
            times[name, mode, m] = measure(problem, stacks, problem in tuned)
    report(times)


def problem_of(name: str, m: int, mode: str) -> Problem:
    experts, top_k, hidden, inner = LAYERS[name]
    return experts_problem(m, 2 * inner, hidden, "bf16", experts, top_k, "silu", mode)


def weights_of(problem: Problem) -> list[Operands]:
    """Enough copies that the chosen experts have left L2 by their next turn."""
    operation, generator = OPERATIONS[problem.op], torch.Generator("cuda").manual_seed(0)
    first = operation.zeros(problem, torch.device("cuda"))
    operation.gates(problem)[-1].fill(first, generator)
    copies = harness.copies_past_l2(operation.rotated_bytes_read(problem))
    return [first, *({name: each.clone() for name, each in first.items()} for _ in range(copies - 1))]


def measure(problem: Problem, stacks: list[Operands], is_tuned: bool) -> dict[str, float]:
    generator = torch.Generator("cuda").manual_seed(0)
    x = torch.randn(problem.m, problem.k, generator=generator, device="cuda").bfloat16()
    ids = even(problem.m, problem.top_k, problem.experts, generator)
    weights = torch.randn(ids.shape, generator=generator, device="cuda").softmax(1).bfloat16()

    def ours(launch: int) -> torch.Tensor:
        own = stacks[launch % len(stacks)]
        gate_up, down = (
            dispatcher.FP8Weight(own[name], own[f"scale_{name}"]) if f"scale_{name}" in own else own[name]
            for name in ("gate_up", "down")
        )
        return dispatcher.experts(x, gate_up, down, ids, weights)

    def theirs(name: str, launch: int) -> torch.Tensor:
        return ALL_EXPERTS_FUNCTIONS[name](as_module(stacks[launch % len(stacks)]), x, ids, weights)

    expert_bytes = expert_size(problem) * stacks[0]["down"].element_size()
    size = len(ids.unique()) * expert_bytes
    same_bytes = [torch.randint(256, (size,), dtype=torch.uint8, device="cuda") for _ in stacks]
    rivals: dict[str, Rival] = {"read": limits.read(same_bytes), "untuned": ours}
    if is_tuned:
        rivals["tuned"] = ours
    if problem.scale_mode == "none":
        names = ["grouped_mm", *["batched_mm"] * (slots(problem) * expert_bytes <= _MOST_COPIED_BYTES)]
        rivals |= {name: partial(theirs, name) for name in names}
        expected = theirs("grouped_mm", 0).float()
        if not (ours(0) - expected).norm() < 0.01 * expected.norm():
            raise ArithmeticError(f"{problem} differs from transformers")
    times = harness.gpu_us(rivals, len(stacks), rounds=15, captured_under={"untuned": no_records})
    torch.cuda.empty_cache()
    return times


def as_module(operands: Operands) -> SimpleNamespace:
    """What transformers' functions read of a layer."""
    switches = ("has_bias", "is_transposed", "has_post_expert_norm", "_is_expert_parallel")
    return SimpleNamespace(
        gate_up_proj=operands["gate_up"],
        down_proj=operands["down"],
        num_experts=len(operands["down"]),
        has_gate=True,
        _apply_gate=lambda both: F.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
        **dict.fromkeys(switches, False),
    )


def report(times: dict[tuple[str, str, int], dict[str, float]]) -> None:
    def row(name: str, mode: str, m: int) -> list[object]:
        each = times[name, mode, m]
        theirs = min((each[rival] for rival in ("grouped_mm", "batched_mm") if rival in each), default=None)
        ratios = each["untuned"] / each["read"], theirs and theirs / each.get("tuned", each["untuned"])
        return [name, "bf16" if mode == "none" else f"FP8, {mode}", m, *map(each.get, _COLUMNS), *ratios]

    print(f"\n{harness.machine()}; times in microseconds\n")
    headings = ["layer", "weights", "tokens", *_COLUMNS, "untuned / read", "over transformers"]
    harness.print_table(headings, (row(*key) for key in times))
    print()
    for mode in MODES:
        few = [times[name, mode, m] for name in LAYERS for m in FEW]
        harness.summarise(f"scales {mode}, {FEW} tokens, over read", [t["untuned"] / t["read"] for t in few])


if __name__ == "__main__":
    main()
