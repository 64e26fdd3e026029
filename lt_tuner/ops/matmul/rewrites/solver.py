"""Searches and runs a recipe, with another solver's plans for its products."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import torch

from lt_tuner.cuda import nvrtc
from lt_tuner.cuda.device import card
from lt_tuner.errors import CacheError, UnsupportedError
from lt_tuner.ops.matmul.rewrites import recipes
from lt_tuner.ops.matmul.rewrites.recipes import Move, Place, Recipe, copy_kernel
from lt_tuner.problems.alignment import FAST_ROW_BYTES, padded, unaligned_sizes
from lt_tuner.problems.problem import Problem, itemsize
from lt_tuner.solvers.base import Launch, Plan, Solver, Space
from lt_tuner.solvers.parts import PartsSpace, parts_in
from lt_tuner.store.record import Config

_RECIPES = {"tail": recipes.body_and_tail, "pad": recipes.padding}
_ROW_BYTES = (128, FAST_ROW_BYTES)  # whole cache lines are faster to multiply, and more to copy
_COUNTER_BYTES = 4096

# A function of (stream, *addresses), and where those addresses are.
_Step = tuple[Callable[..., None], Sequence[Place]]


class RewriteSolver(Solver):
    """A config is a recipe's name, its `row_bytes`, and the inner solver's config for each of its `parts`."""

    name = "rewrite"

    def __init__(self, inner: Solver) -> None:
        self._inner = inner

    @cached_property
    def version(self) -> str:
        return f"1-{self._inner.version}-{nvrtc.fingerprint(nvrtc.source_files()['copy_rows.cu'])}"

    def takes(self, problem: Problem) -> bool:
        return bool(unaligned_sizes(problem))

    def space(self, problem: Problem, device: torch.device) -> Space:
        nvrtc.check_capability(card(device.index).capability)
        spaces: list[tuple[Config, list[Space]]] = []
        for name, make in _RECIPES.items():
            for row_bytes in _ROW_BYTES:
                with suppress(UnsupportedError):
                    parts = make(problem, row_bytes).parts
                    inner = [self._inner.space(part.problem, device) for part in parts]
                    spaces.append(({"recipe": name, "row_bytes": row_bytes}, inner))
        if not spaces:
            raise UnsupportedError("no aligned form of this product has an algorithm")
        return PartsSpace(spaces)

    def carried_over(self, problem: Problem, config: Config, device: torch.device) -> Config:
        recipe, configs = recipe_of(problem, config)
        pairs = zip(recipe.parts, configs, strict=True)
        return {
            **config,
            "parts": [self._inner.carried_over(part.problem, old, device) for part, old in pairs],
        }

    def build(self, problem: Problem, config: Config, device: torch.device) -> Plan:
        recipe, configs = recipe_of(problem, config)
        plans = [
            self._inner.build(part.problem, inner, device)
            for part, inner in zip(recipe.parts, configs, strict=True)
        ]
        inner_bytes = max(plan.workspace_bytes for plan in plans)
        inner_workspace = recipe.reserve(inner_bytes)
        if recipe.workspace_bytes > scratch_limit(problem):
            raise UnsupportedError(
                "the plan needs more memory than one padded copy of the operands and output"
            )
        products: list[_Step] = [
            (plan.launch_on_parts(), (inner_workspace, *part.places))
            for part, plan in zip(recipe.parts, plans, strict=True)
        ]
        steps = [*_copies(recipe.before, problem, device), *products, *_copies(recipe.after, problem, device)]
        summary = f"{config['recipe']} to {config['row_bytes']} bytes: {plans[0].summary}"
        return Plan.of_launch(_in_turn(steps), device, summary, recipe.workspace_bytes)


def scratch_limit(problem: Problem) -> int:
    """Returns the bytes of one padded copy of everything, and of the counters that any plan may need."""
    return recipes.bytes_of_one_copy(padded(problem, max(_ROW_BYTES))) + _COUNTER_BYTES


def recipe_of(problem: Problem, config: Config) -> tuple[Recipe, list[Config]]:
    name, row_bytes = config.get("recipe"), config.get("row_bytes")
    if isinstance(name, str) and name in _RECIPES and type(row_bytes) is int and row_bytes in _ROW_BYTES:
        recipe = _RECIPES[name](problem, row_bytes)
        if configs := parts_in(config, len(recipe.parts)):
            return recipe, configs
    raise CacheError("the rewrite solver has no such config for this problem")


def _copies(moves: Sequence[Move], problem: Problem, device: torch.device) -> list[_Step]:
    if not moves:
        return []
    kernel = copy_kernel([move.copy for move in moves], itemsize(problem.dtype))
    fields = (f"{side}[{job}]" for job in range(len(moves)) for side in ("to", "from"))
    return [(kernel.launcher(device, *fields), [place for move in moves for place in (move.to, move.source)])]


def _in_turn(steps: Sequence[_Step]) -> Launch:
    def launch(stream: int, *addresses: int) -> None:
        for enqueue, places in steps:
            enqueue(stream, *[addresses[base] + offset for base, offset in places])

    return launch
