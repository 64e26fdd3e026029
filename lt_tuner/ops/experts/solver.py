"""Runs a mixture of experts on the skinny kernels or on the grouped GEMM."""

import torch

from lt_tuner.cuda.device import Card
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.kernels.arguments import decoder_header
from lt_tuner.kernels.grouped.launch import QUANTIZED_FORMAT
from lt_tuner.ops.experts import few_tokens, many_tokens
from lt_tuner.problems import Problem
from lt_tuner.problems.experts import expert_size, experts_in_use, slots
from lt_tuner.problems.problem import itemsize
from lt_tuner.solvers.base import Bindings, Plan
from lt_tuner.solvers.kernel import Choices, KernelSolver, Settings

# What could be read in the time that sorting and the tile kernel's slower start take, by a weight's bytes.
_SORTING_BYTES = {1: 56e6, 2: 32e6}


class ExpertsSolver(KernelSolver):
    name = "experts"
    files = (*few_tokens.FILES, *many_tokens.FILES)
    headers = (decoder_header(QUANTIZED_FORMAT),)

    def choices(self, problem: Problem, gpu: Card) -> list[Choices]:
        few = [few_tokens.choices(problem, gpu)] if few_tokens.takes(problem) else []
        return [*few, many_tokens.choices()]

    def guess(self, problem: Problem, gpu: Card) -> Settings:
        # The skinny kernels read an expert once for each of its tokens.
        size = itemsize(problem.dtype_b)
        read_again = (slots(problem) - experts_in_use(problem)) * expert_size(problem) * size
        if few_tokens.takes(problem) and read_again <= _SORTING_BYTES[size]:
            return few_tokens.guess(problem, gpu)
        return many_tokens.guess(problem, gpu)

    def kernel(self, problem: Problem, gpu: Card, settings: Settings) -> Kernel:
        return self.kernels(problem, gpu, settings)[0]

    def kernels(self, problem: Problem, gpu: Card, settings: Settings) -> list[Kernel]:
        make = few_tokens.kernels if settings["kernel"] == few_tokens.NAME else many_tokens.kernels
        return make(problem, gpu, settings, Bindings())

    def plan(self, problem: Problem, device: torch.device, settings: Settings, bindings: Bindings) -> Plan:
        make = few_tokens.plan if settings["kernel"] == few_tokens.NAME else many_tokens.plan
        return make(problem, device, settings, bindings)
