"""Runs sibling GEMMs, such as QKV, or a GEMM with a residual, on cuBLASLt when x has many rows."""

from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_float
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from lt_tuner.cuda import faults
from lt_tuner.cuda.device import card
from lt_tuner.cuda.library import cublaslt
from lt_tuner.cuda.streams import side_by_side
from lt_tuner.errors import CacheError, UnsupportedError
from lt_tuner.formats.spec import WORKSPACE_ALIGNMENT
from lt_tuner.ops.fused.operands import singles_of
from lt_tuner.problems.fusion import (
    MOST_SIBLING_ROWS,
    MOST_TOKENS,
    fusion_of,
    gains_on_many_rows,
    suits_cublaslt,
)
from lt_tuner.problems.problem import Problem, itemsize, round_up
from lt_tuner.solvers.base import Launch, Plan, Solver, Space
from lt_tuner.solvers.cublaslt.descriptors import Strides
from lt_tuner.solvers.cublaslt.product import WORKSPACE_LIMIT, Product
from lt_tuner.solvers.cublaslt.solver import from_fields, plan_of, untuned_pick
from lt_tuner.solvers.cublaslt.space import AlgorithmSpace
from lt_tuner.solvers.parts import PartsSpace, parts_in
from lt_tuner.store.record import Config

_FARTHEST_BYTES = 2**31  # between a batch's weights: no gate would see a kernel's offsets overflow
_MOST_DISTANCES = 1024  # a model has one for each layer


class ManyRowsSolver(Solver):
    """A config is a `way` to launch the products, and an algorithm for each size among them as `parts`."""

    name = "many_rows"

    def takes(self, problem: Problem) -> bool:
        return suits_cublaslt(problem)

    def default(self, problem: Problem, device: torch.device) -> Config | None:
        way = "residual_as_c" if fusion_of(problem).residual else "concurrent"
        gains = way == "residual_as_c" or problem.m <= MOST_SIBLING_ROWS or gains_on_many_rows(problem)
        if not gains or way not in _ways(problem, device):
            return None
        picks = [untuned_pick(each, device) for each in _sizes(singles_of(problem))]
        return {"way": way, "parts": [*picks]} if all(picks) else None

    def space(self, problem: Problem, device: torch.device) -> Space:
        spaces: list[tuple[Config, Sequence[Space]]] = []
        for way in _ways(problem, device):
            with suppress(UnsupportedError):
                sizes = _sizes(_parts(problem, way))
                inner = [AlgorithmSpace(_product(each, device)) for each in sizes]
                spaces.append(({"way": way}, inner))
        if not spaces:
            raise UnsupportedError("cuBLASLt has no algorithm for one of the products")
        return PartsSpace(spaces)

    def carried_over(self, problem: Problem, config: Config, device: torch.device) -> Config:
        _, algorithms = _parse_config(problem, config, device)
        return {
            **config,
            "parts": [from_fields(_product(each, device), old) for each, old in algorithms.items()],
        }

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        parts, algorithms = _parse_config(problem, config, device)
        if fusion_of(problem).residual:
            return _with_residual(parts[0], algorithms[parts[0]], device)
        plans = [(_pair if each.batch > 1 else _one_call)(each, algorithms[each], device) for each in parts]
        plan = _joined(parts, plans, device, concurrent=config["way"] == "concurrent")
        if plan.workspace_bytes > WORKSPACE_LIMIT:
            raise UnsupportedError("together, its algorithms need too much workspace")
        return replace(plan, summary=f"{config['way']}: {plan.summary}")


def _ways(problem: Problem, device: torch.device) -> list[str]:
    if fusion_of(problem).residual:
        return ["residual_as_c"]
    if faults.TENSOR_MEMORY.applies(cublaslt().version, card(device.index).capability):
        return ["in_turn"]
    has_pairs = any(each.batch > 1 for each in _parts(problem, "batch"))
    return ["in_turn", "concurrent", *["batch"] * (has_pairs and not problem.has_bias)]


def _parts(problem: Problem, way: object) -> list[Problem]:
    """Returns a problem for each cuBLASLt call. A batch is two, as three may be unevenly spaced."""
    parts: list[Problem] = []
    for single in singles_of(problem):
        if way == "batch" and parts[-1:] == [single]:
            parts[-1] = replace(single, batch=2)
        else:
            parts.append(single)
    return parts


def _sizes(parts: Sequence[Problem]) -> list[Problem]:
    """Returns the distinct parts, the largest first, which is the one that a search explores."""
    return sorted(dict.fromkeys(parts), key=lambda each: -each.n * each.batch)


def _parse_config(
    problem: Problem, config: Config, device: torch.device
) -> tuple[list[Problem], dict[Problem, Config]]:
    if not suits_cublaslt(problem):  # as a range's search asks
        raise UnsupportedError(
            f"the many_rows solver takes more than {MOST_TOKENS} rows, aligned plain weights, "
            "and no norm or GLU"
        )
    parts = _parts(problem, config.get("way"))
    configs = parts_in(config, len(sizes := _sizes(parts)))
    if configs is None or config.get("way") not in _ways(problem, device):
        raise CacheError("the many_rows solver has no such config for this problem")
    return parts, dict(zip(sizes, configs, strict=True))


def _product(problem: Problem, device: torch.device, distance: int | None = None) -> Product:
    """A batch shares x, and its weights lie `distance` elements apart."""
    return Product(problem, device, strides=Strides.dense(problem)._replace(a_batch=0, b_batch=distance))


def _one_call(problem: Problem, config: Config, device: torch.device, distance: int | None = None) -> Plan:
    return plan_of(_product(problem, device, distance), config)


def _with_residual(problem: Problem, config: Config, device: torch.device) -> Plan:
    one = byref(c_float(1))
    plan = plan_of(_product(problem, device), config, scalars=(one, one))
    multiply: Any = plan.launch

    def launch(*addresses: int) -> None:
        multiply(*addresses[:-1], c=addresses[-1])

    summary = f"residual_as_c: {plan.summary}"
    return Plan.of_launch(launch, device, summary, plan.workspace_bytes, plan.alignment)


def _pair(problem: Problem, config: Config, device: torch.device) -> Plan:
    """Where the weights lie is known only at a launch. If no stride joins them, they run side by side."""
    single, element_bytes = replace(problem, batch=1), itemsize(problem.dtype)
    dense = _one_call(problem, config, device)
    apart = _joined([single] * 2, [_one_call(single, config, device)] * 2, device, concurrent=True)
    workspace_bytes, launch_apart = max(dense.workspace_bytes, apart.workspace_bytes), apart.launch_on_parts()

    @lru_cache(_MOST_DISTANCES)
    def batch(distance: int) -> Launch | None:
        # A descriptor of the Tensor Memory Accelerator has no negative stride.
        if not 0 < distance < _FARTHEST_BYTES:
            return None
        try:
            plan = _one_call(problem, config, device, distance // element_bytes)
        except UnsupportedError:
            return None
        return plan.launch if plan.workspace_bytes <= workspace_bytes else None

    def launch(stream: int, workspace: int, out: int, a: int, first: int, second: int) -> None:
        if together := batch(second - first):
            together(stream, workspace, out, a, first)
        else:
            launch_apart(stream, workspace, out, a, first, second)

    return Plan.of_launch(launch, device, dense.summary, workspace_bytes, dense.alignment)


def _joined(parts: Sequence[Problem], plans: Sequence[Plan], device: torch.device, concurrent: bool) -> Plan:
    """Each part has its own stretch of the workspace, of the output, and of the operands after x."""
    launches: list[Launch] = []
    workspace_bytes, out_bytes, own = 0, 0, slice(0)
    for part, plan in zip(parts, plans, strict=True):
        own = slice(own.stop, own.stop + part.batch + part.has_bias)
        launches.append(_part(plan.launch_on_parts(), workspace_bytes, out_bytes, own))
        workspace_bytes += round_up(plan.workspace_bytes, WORKSPACE_ALIGNMENT)
        out_bytes += part.batch * part.m * part.n * itemsize(part.out_dtype)
    launch = side_by_side(launches, device) if concurrent else partial(_in_turn, launches)
    return Plan.of_launch(launch, device, plans[0].summary, workspace_bytes)


def _part(launch: Launch, workspace_at: int, out_at: int, own: slice) -> Launch:
    def part(stream: int, workspace: int, out: int, a: int, *others: int) -> None:
        launch(stream, workspace + workspace_at, out + out_at, a, *others[own])

    return part


def _in_turn(launches: Sequence[Launch], *addresses: int) -> None:
    for launch in launches:
        launch(*addresses)
