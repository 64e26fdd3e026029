"""cuBLASLt's FP8 product at any M, on scales in any layout, and on 16-bit x that is quantised first."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch

from lt_tuner.cuda import cublaslt_shapes, nvrtc
from lt_tuner.cuda.aside import aside
from lt_tuner.cuda.device import Card
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.kernels.fp8_cublaslt import fp8_operands
from lt_tuner.kernels.fp8_cublaslt.fp8_operands import library_problem
from lt_tuner.kernels.skinny import quantized as skinny
from lt_tuner.problems import Problem
from lt_tuner.problems.problem import ceil_div, itemsize
from lt_tuner.problems.scale_modes import TILED
from lt_tuner.solvers.base import Bindings, Plan, Space
from lt_tuner.solvers.cublaslt.algorithm import Fields, first_safe, to_config
from lt_tuner.solvers.cublaslt.product import Product
from lt_tuner.solvers.cublaslt.solver import CublasLtSolver
from lt_tuner.store.record import Config

_SMALL_TILES = ((16, 64), (32, 64), (64, 64), (128, 64))  # along N and along M


class Fp8CublasLtSolver(CublasLtSolver):
    def space(self, problem: Problem, device: torch.device) -> Space:
        return super().space(library_problem(problem), device)

    def carried_over(self, problem: Problem, config: Config, device: torch.device) -> Config:
        return super().carried_over(library_problem(problem), config, device)

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        product = super().build(library_problem(problem), config, device)
        if problem.scale_mode in TILED:
            return product
        bind = partial(fp8_operands.plan_around, product, problem, device)
        return replace(bind(Bindings()), bind=bind)

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        if problem.scale_mode in TILED or skinny.takes(problem):
            return None
        # The manual asks for aligned output rows. With N = 1 and a scale for each row, the heuristic offers
        # an algorithm all the same, which writes only the first row.
        if problem.n * itemsize(problem.out_dtype) % ALIGNMENT:
            return None
        # Some versions' heuristic spoils a capture on its own thread.
        return aside(device, partial(_untuned_pick, library_problem(problem), device))

    def without_clusters(self, problem: Problem, config: Config, device: torch.device) -> Config | None:
        fields = _without_cluster_or_split(Fields.of_config(config))
        algo = Product(library_problem(problem), device).checked(fields)
        return to_config(algo, fields) if algo and fields != Fields.of_config(config) else None


class QuantisingSolver(Fp8CublasLtSolver):
    """Quantises 16-bit x first, so its results' bits depend on our kernel too."""

    @cached_property
    def version(self) -> str:
        return f"1-{nvrtc.fingerprint(nvrtc.source_files()[f'{fp8_operands.FILE}.cu'])}"


def _untuned_pick(problem: Problem, device: torch.device) -> Config | None:
    product = Product(problem, device)
    picks = product.heuristic()
    for fields in _in_one_wave(problem, product.card, picks[0][1]) if picks else ():
        if algo := product.checked(fields):
            return to_config(algo, fields)
    return first_safe(picks, problem.k)


def _in_one_wave(problem: Problem, gpu: Card, pick: Fields) -> Iterator[Fields]:
    """Yields the smallest tiles that give no SM two. Hopper's heuristic keeps to 128x128, idling many."""
    numbers = {shape: number for number, shape in cublaslt_shapes.tiles().items()}
    for rows, tokens in _SMALL_TILES if gpu.capability == (9, 0) else ():
        if problem.batch * ceil_div(problem.n, rows) * ceil_div(problem.m, tokens) <= gpu.sm_count:
            yield _without_cluster_or_split(pick)._replace(tile=numbers[rows, tokens], custom=0)


def _without_cluster_or_split(fields: Fields) -> Fields:
    single = next(number for number, shape in cublaslt_shapes.clusters().items() if shape == (1, 1))
    return fields._replace(cluster=single, split_k=1, reduction=0)
