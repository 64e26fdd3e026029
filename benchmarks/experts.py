"""Times a layer of experts beside transformers and a read: `python -m benchmarks.experts`."""

from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from benchmarks import harness, limits
from benchmarks.harness import Rival
from benchmarks.kernels import no_records, tune_as_asked
from lt_tuner import Problem
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.routings import even
from lt_tuner.problems.experts import FP8_EXPERTS, expert_size, experts_problem, may_round, slots, stacks_of
from lt_tuner.solvers.base import Operands

# Experts, those of a token, H and I; and the scale modes of the layer's usual 4-bit checkpoint.
LAYERS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768, ("q4_k",) * 3),
    "Mixtral-8x7B": (8, 2, 4096, 14336, ("g128",) * 3),
    "gpt-oss-20b": (32, 4, 2880, 2880, ("mxfp4",) * 2),
}
FEW, MANY = (1, 16, 128), 2048
KINDS = {"bf16": "none", "4 bits": None, "FP8, row": "row", "FP8, blocks": "128x128"}
_FILE_BITS = {"none": 16, "row": 8, "128x128": 8, "q4_k": 4.5, "g128": 4.15625, "mxfp4": 4.25}
_MOST_COPIED_BYTES = 16 * 2**30  # by batched_mm, which copies an expert for each slot
_COLUMNS = ("read", "grouped_mm", "batched_mm", "untuned", "tuned")


def main() -> None:
    tuned = tune_as_asked(__doc__, [problem_of(name, MANY, "bf16") for name in LAYERS])
    times = {}
    for name, kind in product(LAYERS, KINDS):
        if name == "gpt-oss-20b" and kind.startswith("FP8"):
            continue
        stacks = weights_of(problem_of(name, 1, kind))
        for m in (*FEW, MANY):
            problem = problem_of(name, m, kind)
            times[name, kind, m] = measure(problem, stacks, problem in tuned)
            print(
                f"{problem}:",
                *(f"{rival} {us:.1f}" for rival, us in times[name, kind, m].items()),
                flush=True,
            )
    report(times)


def problem_of(name: str, m: int, kind: str) -> Problem:
    experts, top_k, hidden, inner, modes = LAYERS[name]
    is_gpt_oss, modes = name == "gpt-oss-20b", (KINDS[kind],) * 2 if KINDS[kind] else modes
    glu = "swiglu_oai" if is_gpt_oss else "silu"
    problem = experts_problem((m, 2 * inner, hidden), "bf16", experts, top_k, glu, modes, is_gpt_oss)
    return replace(problem, op=FP8_EXPERTS) if may_round(problem) else problem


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

    routed = {"a": x[None], "ids": ids, "weights": weights}
    calls = [OPERATIONS[problem.op].example(problem, {**each, **routed}) for each in stacks]

    def ours(launch: int) -> torch.Tensor:
        return DISPATCHER.dispatch(*calls[launch % len(calls)], None)

    def theirs(name: str, launch: int) -> torch.Tensor:
        return ALL_EXPERTS_FUNCTIONS[name](as_module(stacks[launch % len(stacks)]), x, ids, weights)

    expert_bytes = int(expert_size(problem) * _FILE_BITS[stacks_of(problem)[0].scale_mode]) // 8
    size = len(ids.unique()) * expert_bytes
    same_bytes = [torch.randint(256, (size,), dtype=torch.uint8, device="cuda") for _ in stacks]
    rivals: dict[str, Rival] = {"read": limits.read(same_bytes), "untuned": ours}
    if is_tuned:
        rivals["tuned"] = ours
    if problem.scale_mode == "none" and not problem.has_bias:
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
    def row(name: str, kind: str, m: int) -> list[object]:
        each = times[name, kind, m]
        theirs = min((each[rival] for rival in ("grouped_mm", "batched_mm") if rival in each), default=None)
        ratios = (each["untuned"] / other for other in (each["read"], times[name, "bf16", m]["untuned"]))
        return [
            name,
            kind,
            m,
            *map(each.get, _COLUMNS),
            *ratios,
            theirs and theirs / each.get("tuned", each["untuned"]),
        ]

    print(f"\n{harness.machine()}; times in microseconds\n")
    headings = ["layer", "weights", "tokens", *_COLUMNS, "untuned / read", "/ bf16", "over transformers"]
    harness.print_table(headings, (row(*key) for key in times))
    print()
    for kind in KINDS:
        few = [each for (_, own, m), each in times.items() if own == kind and m in FEW]
        harness.summarise(f"{kind}, {FEW} tokens, over read", [t["untuned"] / t["read"] for t in few])


if __name__ == "__main__":
    main()
