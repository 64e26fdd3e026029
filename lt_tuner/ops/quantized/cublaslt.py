"""cuBLASLt's own NVFP4 product, which needs compute capability 10.0, as a solver of `nvfp4_matmul`."""

import threading
from ctypes import byref, c_float, c_void_p
from dataclasses import replace

import torch

from lt_tuner.cuda import driver
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Bindings, Launch, Plan, Solver, Space
from lt_tuner.solvers.cublaslt.product import Product
from lt_tuner.solvers.cublaslt.solver import from_fields, plan_of
from lt_tuner.solvers.cublaslt.space import AlgorithmSpace
from lt_tuner.store.record import Config

_BETA_BYTES = 256  # so that what follows stays aligned


class CublasLtNvfp4Solver(Solver):
    name = "cublaslt"
    has_heuristic = True

    def takes(self, problem: Problem) -> bool:
        return problem.scale_layout == "tiled"

    def space(self, problem: Problem, device: torch.device) -> Space:
        return AlgorithmSpace(Product(_single(problem), device, device_scalars=True))

    def carried_over(self, problem: Problem, config: Config, device: torch.device) -> Config:
        return from_fields(Product(_single(problem), device, device_scalars=True), config)

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        def bind(bindings: Bindings) -> Plan:
            plan = plan_with_alpha(_single(problem), config, device, bindings.numbers.get("alpha_b"))
            strides = Arguments(problem, bindings).strides("a", "b", "scale_a", "scale_b")
            launch = _for_each(problem.batch, (2 * problem.m * problem.n, *strides), plan.launch_on_parts())
            return Plan.of_launch(launch, device, plan.summary, plan.workspace_bytes)

        return replace(bind(Bindings()), bind=bind)


def plan_with_alpha(problem: Problem, config: Config, device: torch.device, alpha: float | None) -> Plan:
    """With no number for it, alpha is one more operand."""
    if alpha is not None:
        return plan_of(Product(problem, device), config, (byref(c_float(alpha)), byref(c_float(0))))
    scalars, lock = (c_void_p(), c_void_p()), threading.Lock()
    plan = plan_of(Product(problem, device, device_scalars=True), config, scalars)
    multiply = plan.launch
    assert multiply is not None

    def launch(stream: int, workspace: int, *addresses: int) -> None:
        driver.call("cuMemsetD32Async", workspace, 0, 1, stream)  # beta must lie where alpha does
        with lock:
            scalars[0].value, scalars[1].value = addresses[-1], workspace
            multiply(stream, workspace + _BETA_BYTES, *addresses[:-1])

    return Plan.of_launch(launch, device, plan.summary, _BETA_BYTES + plan.workspace_bytes, plan.alignment)


def _single(problem: Problem) -> Problem:
    return replace(problem, op="scaled_matmul", batch=1, scale_layout="plain")


def _for_each(batch: int, strides: tuple[int, ...], launch: Launch) -> Launch:
    """The strides, in bytes, are of the output and then of the operands before alpha."""

    def each(stream: int, workspace: int, *addresses: int) -> None:
        for index in range(batch):
            moved = (first + index * stride for first, stride in zip(addresses, strides, strict=False))
            launch(stream, workspace, *moved, *addresses[len(strides) :])

    return each
