"""Runs a mixture of experts on the skinny kernels, the grouped GEMM or the tiled decoding kernel."""

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.formats.table import FORMATS
from lt_tuner.kernels.arguments import UNQUANTISED, decoder_header
from lt_tuner.ops.experts import few_tokens, many_tokens, slots, staged
from lt_tuner.ops.experts.operands import matrix_specs
from lt_tuner.problems import Problem, experts
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings

_HOSTS = {
    few_tokens.NAME: few_tokens,
    many_tokens.NAME: many_tokens,
    many_tokens.ROUNDING: many_tokens,
    staged.NAME: staged,
}
# What could be read in the time that sorting and a tile kernel's slower start take.
_SORTING_BYTES, _16_BIT_SORTING_BYTES = 56e6, 32e6
_STAGED_TIME = 1.25  # of a byte, over the skinny kernel's
_MOST_DECODED_TOKENS = 8  # of an expert, on average, beyond which FP8's tensor cores are faster


class ExpertsSolver(KernelSolver):
    name = "experts"
    files = (*few_tokens.FILES, *many_tokens.FILES, *staged.FILES, *slots.FILES)
    headers = (UNQUANTISED, *map(decoder_header, FORMATS.values()))

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        few = [few_tokens.choices(problem, gpu)] if few_tokens.takes(problem) else []
        many = many_tokens.choices(many_tokens.NAME) if many_tokens.takes(problem) else staged.choices(gpu)
        return [*few, many, *[many_tokens.choices(many_tokens.ROUNDING)] * many_tokens.rounds(problem, gpu)]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        # The skinny kernels read an expert once for each of its tokens.
        size = sum(matrix_specs(each, problem.dtype)[0].nbytes for each in experts.stacks_of(problem))
        count, in_use = experts.slots(problem), experts.experts_in_use(problem)
        most = _16_BIT_SORTING_BYTES if problem.scale_mode == "none" else _SORTING_BYTES
        sorted_reads = in_use * (1 if many_tokens.takes(problem) else _STAGED_TIME)
        if few_tokens.takes(problem) and (count - sorted_reads) * size <= most:
            return few_tokens.guess(problem, gpu)
        if not many_tokens.takes(problem):
            return staged.guess(problem, gpu)
        rounds = many_tokens.rounds(problem, gpu) and count > _MOST_DECODED_TOKENS * in_use
        return many_tokens.guess(problem, gpu, many_tokens.ROUNDING if rounds else many_tokens.NAME)

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return self.kernels(problem, gpu, settings)[0]

    def kernels(self, problem: Problem, gpu: Card, settings: Settings) -> list[Kernel]:
        found: list[Kernel] = _HOSTS[settings["kernel"]].kernels(problem, gpu, settings, Bindings())
        return found

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        plan: Plan = _HOSTS[settings["kernel"]].plan(problem, device, settings, bindings)
        return plan
