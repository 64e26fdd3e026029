"""Routes an untuned product at a new M without planning it, since most prompts have a new length."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch

from lt_tuner.dispatcher.counts import Cell
from lt_tuner.dispatcher.plans import NotLoadedError, Plans
from lt_tuner.dispatcher.routes import CallContext, PlanRoute, Route
from lt_tuner.errors import CudaError
from lt_tuner.ops.call import Function, Miss, Tensors
from lt_tuner.problems import Problem
from lt_tuner.problems.fusion import MOST_SKINNY_TOKENS, TOKEN_MULTIPLE
from lt_tuner.problems.problem import round_up
from lt_tuner.solvers.base import Plan

_MOST_PLANS = 1024  # of a family, which cover 16,384 rows

Routed = tuple[Route, Problem | None]
Choose = Callable[[Tensors], Routed]


def family_key(function: Function, options: tuple[Any, ...], tensors: Tensors) -> tuple[Any, ...] | None:
    """Returns what a call shares with those that differ only in M, if it has many dense rows."""
    places = function.row_places(tensors, *options)
    if not places or prod(rows := tensors[0].shape[:-1]) <= MOST_SKINNY_TOKENS:
        return None
    key: tuple[Any, ...] = (function, options)
    for at, each in enumerate(tensors):
        if at in places and not (each.shape[:-1] == rows and each.is_contiguous()):
            return None
        sizes = each.shape[-1] if at in places else (each.shape, each.stride())
        key += (type(each), sizes, each.dtype, each.layout, each.device)
    return key


class Family:
    """Calls that differ only in M. Each takes the plan for its next multiple of rows, which has its tiles."""

    def __init__(self, problem: Problem, context: CallContext, plans: Plans, first: PlanRoute) -> None:
        self.problem, self._context, self._plans, self._first = problem, context, plans, first
        self._on_record = [
            rows for each in (problem, *context.call.parts) for rows in plans.catalog.rows_on_record(each)
        ]
        self._plan_at = lru_cache(_MOST_PLANS)(self._new_plan)

    @classmethod
    def of(cls, context: CallContext, plans: Plans, route: Route) -> "Family | None":
        """Returns the family that a first call stands for, if its route is one that the others may copy."""
        problem = context.call.problem
        if problem and not context.strict and type(route) is PlanRoute and route.serves_other_rows:
            return cls(problem, context, plans, route)
        return None

    def plan(self, m: int) -> Plan | None:
        """Returns the untuned plan for M, unless M needs one of its own."""
        whole = round_up(m, TOKEN_MULTIPLE)
        try:
            plan = None if any(m in rows for rows in self._on_record) else self._plan_at(whole)
        except (CudaError, NotLoadedError):  # which the call's own route reports, and tries again
            return None
        return plan and replace(plan, launch=partial(plan.launch_on_parts(), missing=whole - m))

    def route(self, x: torch.Tensor, choose: Choose) -> Routed | None:
        """Returns the route for a call on `x`. `choose` gives the full one, should that be needed."""
        rows, like = x.shape[:-1], self._context.call.shape
        if (plan := self.plan(m := prod(rows))) is None:
            return None
        shape = (*rows, like[-1]) if len(like) > 1 else (m * like[0] // self.problem.m,)
        count = self._context.counts.miss(Miss.NO_RECORD, problem := self.problem.at(m), True)
        return _SharedPlanRoute(self._first, plan, shape, count, _ChosenLater(choose)), problem

    def _new_plan(self, m: int) -> Plan | None:
        loaded = self._plans.default(self.problem.at(m), Miss.NO_RECORD)
        if loaded is None or not loaded.plan.takes_fewer_rows:
            return None
        return loaded.bound(self._context.call.bindings)


class _SharedPlanRoute(PlanRoute):
    """Runs the usual call as `like` does. The others need a description at their own M, which `full` has."""

    def __init__(self, like: PlanRoute, plan: Plan, shape: tuple[int, ...], count: Cell, full: Route) -> None:
        vars(self).update(vars(like))
        self._plan, self._count, self._new_output = plan, count, self._output_of(shape)
        self._fallback, self._refusing, self._may_copy = full, set(), False

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        return super().run(tensors, None) if out is None else self._fallback.run(tensors, out)

    def _miss(self, reason: Miss) -> Route:
        return self._fallback

    def _give_way(self, stream: int, error: CudaError) -> None:
        self._refusing.add(self._place(stream))


class _ChosenLater(Route):
    def __init__(self, choose: Choose) -> None:
        self._choose = choose
        self._route: Route | None = None

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        self._route = self._route or self._choose(tensors)[0]
        return self._route.run(tensors, out)
