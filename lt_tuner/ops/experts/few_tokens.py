"""Two launches of the skinny kernels: the GLU for each slot, and then down and the sum for each token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lt_tuner.cuda.device import Card, card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.errors import UnsupportedError
from lt_tuner.formats.base import STEP
from lt_tuner.formats.table import is_quantized
from lt_tuner.kernels.arguments import Arguments, ScaleGrid
from lt_tuner.kernels.grouped.launch import GroupScales
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.kernels.skinny.gemv import gemv_kernel, step_depth
from lt_tuner.kernels.skinny.schedule import has_clusters
from lt_tuner.ops.experts.operands import expert_scales, routing_defines
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import slots
from lt_tuner.problems.fusion import MOST_TOKENS
from lt_tuner.problems.problem import ceil_div
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, Settings, power_of_two_below, summary_of

NAME = "experts_skinny"
FILES = ("gemv_rows", skinny.FILE)
_MOST_WARPS = 16


def takes(problem: Problem) -> bool:
    whole_vectors = not is_quantized(problem) or problem.k % 16 == problem.n // 2 % 16 == 0
    return problem.m <= MOST_TOKENS and problem.top_k <= _MOST_WARPS and whole_vectors


def choices(problem: Problem, gpu: Card) -> Choices:
    """Warps are counted for each projection: gate, up, or a slot's down."""
    return {
        "kernel": (NAME,),
        "rows": (16, 32, 48, 64) if is_quantized(problem) else (2, 4, 8),
        "warps": (1, 2, 4, 8),
        "unroll": (1, 2),
        "down_rows": (16, 32, 64) if is_quantized(problem) else (2, 4, 8),
        "down_warps": (1, 2, 4, 8),
        "down_unroll": (1, 2),
        "prefetch": (0, 4, 16) if has_clusters(gpu) else (0,),
    }


def guess(problem: Problem, gpu: Card) -> Settings:
    inner, fp8 = problem.n // 2, is_quantized(problem)
    depth = STEP if fp8 else step_depth("gemv_rows", problem)
    steps, down_steps = ceil_div(problem.k, depth), ceil_div(inner, depth)
    if fp8:  # an SM needs many warps to hide the decoding
        has_few_blocks = slots(problem) * inner / 32 <= 2 * gpu.sm_count
        glu = 32, power_of_two_below(steps / 2, 4 if has_few_blocks else 2), 1
        rows = 32 if problem.m * problem.k / 32 >= 0.9 * gpu.sm_count else 16
        down = rows, power_of_two_below(min(down_steps / 2, _MOST_WARPS / problem.top_k), 8), 1
    else:
        glu = 4, 4 if steps >= 16 else power_of_two_below(steps / 2, 2), power_of_two_below(steps, 2)
        warps = power_of_two_below(min(down_steps / 4, 8 / problem.top_k), 8)
        down = 4, warps, power_of_two_below(down_steps / warps / 2, 2)
    values = NAME, *glu, *down, (4 if fp8 else 16) * has_clusters(gpu)
    return dict(zip(choices(problem, gpu), values, strict=True))


def kernels(problem: Problem, gpu: Card, settings: Settings, bindings: Bindings) -> list[Kernel]:
    glu = replace(problem, m=1, batch=slots(problem))
    down = replace(problem, m=1, n=problem.k, k=problem.n // 2, batch=problem.m, fusion="")
    found = []
    for name, prefix, product, sides in (("gate_up", "", glu, 2), ("down", "down_", down, problem.top_k)):
        own = {each: settings[prefix + each] for each in ("rows", "warps", "unroll")}
        own |= {"warps": sides * own["warps"], "split": 1, "late": product is down or is_quantized(problem)}
        own["prefetch"] = settings["prefetch"] if product is down else 0  # the GLU must wait for its ids
        if own["warps"] > _MOST_WARPS:
            raise UnsupportedError(f"a block may have {_MOST_WARPS} warps")
        if scales := expert_scales(problem, name):
            kernel = skinny.kernel(_ExpertArguments(product, scales=scales), gpu, own)
        else:
            kernel = gemv_kernel(product, {**own, "kernel": "gemv_rows"}, Bindings())
        found.append(
            replace(kernel, variant=kernel.variant.with_defines(**routing_defines(problem, bindings)))
        )
    return found


def plan(problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
    of_glu, of_down = kernels(problem, card(device.index), settings, bindings)
    scales = expert_scales(problem, "gate_up")
    fields = ("out", "x", "codes", "routing", "scales") if scales else ("out", "x", "weights", "routing")
    glu, down = of_glu.launcher(device, *fields), of_down.launcher(device, *fields)
    # The up projection is the second half of an expert's first matrix.
    up = problem.n // 2 * problem.k * (1 if scales else 2)
    up_scales = scales.stride // 2 if scales and problem.scale_mode != "tensor" else 0

    def launch(stream: int, hidden: int, out: int, x: int, first: int, second: int, *others: int) -> None:
        glu(stream, hidden, x, first, first + up, *others)
        down(stream, out, hidden, second, *others)

    def launch_scaled(
        stream: int, hidden: int, out: int, x: int, first: int, second: int, *others: int
    ) -> None:
        ids, weights, first_scales, second_scales = others
        glu(stream, hidden, x, first, first + up, ids, weights, first_scales, first_scales + up_scales)
        down(stream, out, hidden, second, ids, weights, second_scales)

    chosen = launch_scaled if scales else launch
    return Plan.of_launch(chosen, device, summary_of(settings), slots(problem) * problem.n)


@dataclass(frozen=True, kw_only=True)
class _ExpertArguments(Arguments):
    scales: GroupScales
    sides: int = 0

    @property
    def siblings(self) -> Sequence[Arguments]:
        if not self.problem.fusion:
            return [self]
        return [replace(self, problem=replace(self.problem, n=self.problem.n // 2, fusion=""), sides=2)] * 2

    def grid(self, name: str) -> ScaleGrid | None:
        return self.scales.grid if name == "scale_b" else None

    def strides(self, *names: str) -> list[int]:
        """Returns the bytes between rows of x, between experts' codes, and between their scales."""
        problem = self.problem
        return [2 * problem.k, (self.sides or 1) * problem.n * problem.k, self.scales.stride]
