"""Chooses a call's route on first sight, and again where that choice may not last."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from lt_tuner.adapters.pytorch import autocast_dtype, is_observed, is_wrapper, needs_grad, precision_switches
from lt_tuner.dispatcher import end_of_k
from lt_tuner.dispatcher.counts import Count
from lt_tuner.dispatcher.fast_path import FastPath, Matches, while_unchanged
from lt_tuner.dispatcher.plans import LoadedPlan, NotLoadedError, Plans, warn_once
from lt_tuner.dispatcher.routes import CallContext, GraphOrEagerRoute, PlanRoute, Route, TorchRoute
from lt_tuner.errors import CudaError
from lt_tuner.ops.call import Miss, Tensors
from lt_tuner.ops.geometry import has_far_rows

Dispatch = Callable[[Tensors], torch.Tensor]


def choose_route(context: CallContext, plans: Plans | None, tensors: Tensors, dispatch: Dispatch) -> Route:
    """Returns the route for a call. `dispatch` makes the same call on other tensors."""
    call, problem = context.call, context.call.problem
    if plans is None:
        return context.miss(Miss.NOT_GPU)
    if problem is None:
        return context.miss(call.untunable or Miss.UNSUPPORTED)
    if not is_observed() and any(map(is_wrapper, tensors)):  # its values are its own class's affair
        return context.miss(Miss.OBSERVED)
    if any(each.record.promises_bits for part in call.parts for each in plans.catalog.serving(part)):
        return TorchRoute(call, context.device, Count())
    on_record = plans.catalog.dtypes_torch_gets_wrong(problem)
    context = replace(context, torch_is_wrong=problem.dtype in on_record)

    def route(found_wrong: bool) -> Route:
        own = replace(context, torch_is_wrong=True) if found_wrong else context
        choose = partial(_route, own, plans, found_wrong)
        try:
            chosen = choose()
        except NotLoadedError as error:
            chosen = _RetryingRoute(own.miss(error.reason), choose)
        casts = call.follows_autocast and (found_wrong or on_record)
        return _CastingRoute(chosen, dispatch) if casts else chosen

    if call.asks_cublas and end_of_k.is_exposed(context.device) and has_far_rows(*tensors[:2]):
        return route(True)
    probe = partial(end_of_k.Probe, call, tensors)
    if end_of_k.product_is_suspect(call, context.device):
        chosen: Route = _ProbingRoute(probe(), route, context)
    else:
        chosen = route(False)
    # A call that declines is below autograd, in a kernel through which the backward pass comes too.
    if not call.decline and end_of_k.gradients_are_suspect(call, context.device):
        checked = _ProbingRoute(probe(), lambda wrong: route(True) if wrong else chosen, context, True)
        return _GradientRoute(chosen, checked)
    return chosen


def _route(context: CallContext, plans: Plans, found_wrong: bool) -> Route:
    call = context.call
    if call.untunable or call.problem is None:
        return context.miss(call.untunable or Miss.UNSUPPORTED)
    loaded = plans.on_record(call.problem)
    if context.torch_is_wrong and isinstance(loaded, Miss):
        loaded = plans.in_any_layout(call.problem) or loaded
    if found_wrong and isinstance(loaded, LoadedPlan) and loaded.is_torch:
        loaded = Miss.STALE
    if isinstance(loaded, Miss):
        if context.suits_a_plan and not context.strict and (default := plans.default(call.problem, loaded)):
            return _plan_route(context, default, loaded)
        return _quicker_to_launch(context, plans, context.miss(loaded), loaded) or context.miss(loaded)
    if context.torch_is_wrong:
        return _plan_route(context, loaded)
    in_torch = TorchRoute(call, context.device, context.counts.hits)
    winner = in_torch if loaded.is_torch else _plan_route(context, loaded)
    if loaded.waits_for_host and (route := _quicker_to_launch(context, plans, winner)):
        return route
    return GraphOrEagerRoute(winner, in_torch) if loaded.graphs_only else winner


def _quicker_to_launch(
    context: CallContext, plans: Plans, in_graph: Route, missed: Miss | None = None
) -> Route | None:
    """Wins back the host time that `route_torch` costs an eager program, where a kernel of ours can."""
    call = context.call
    if call.is_routed and call.problem and call.ready and not context.strict:
        with suppress(NotLoadedError):
            if own := plans.default(call.problem, Miss.REFUSED, eager=True):
                return GraphOrEagerRoute(in_graph, _plan_route(context, own, missed))
    return None


def _plan_route(context: CallContext, loaded: LoadedPlan, missed: Miss | None = None) -> Route:
    count = context.counts.miss(missed, context.call.problem, True) if missed else None
    try:
        return PlanRoute(context, loaded, count)
    except CudaError as error:  # the call's strides may need another variant of the kernel
        warn_once(f"a kernel cannot run, and will be tried again: {error}")
        raise NotLoadedError(missed or Miss.REFUSED) from None


class _ProbingRoute(Route):
    """Probes a K that torch may cut short, and keeps the verdict until torch's settings change."""

    def __init__(
        self,
        probe: end_of_k.Probe,
        route: Callable[[bool], Route],
        context: CallContext,
        in_backward: bool = False,
    ) -> None:
        self._probe, self._route, self._in_backward = probe, route, in_backward
        self._autocast_type = context.device.type if context.call.follows_autocast else ""
        self._routes: dict[object, Route] = {}

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        return (self._probed(tensors, out) or self._route(True)).run(tensors, out)

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        if route := self._probed(tensors, None):
            switches = precision_switches(autocast_dtype(self._autocast_type) or tensors[0].dtype)
            return route.fast_path(tensors, while_unchanged(switches, matches))
        return super().fast_path(tensors, matches)

    def _probed(self, tensors: Tensors, out: torch.Tensor | None) -> Route | None:
        """Returns the route that the probe allows, or None if it cannot run, as for lack of memory."""
        autocast = autocast_dtype(self._autocast_type) if out is None else None
        if (key := (autocast, precision_switches(autocast or tensors[0].dtype)())) not in self._routes:
            try:
                found_wrong = self._probe.finds_fault(autocast, self._in_backward)
            except RuntimeError:
                return None
            self._routes[key] = self._route(found_wrong)
        return self._routes[key]


class _GradientRoute(Route):
    """Takes another route for the calls that need gradients."""

    def __init__(self, usual: Route, with_gradients: Route) -> None:
        self._usual, self._with_gradients = usual, with_gradients

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        return self._route_for(tensors).run(tensors, out)

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        if any(each.requires_grad for each in tensors):
            matches = while_unchanged(torch.is_grad_enabled, matches)
        return self._route_for(tensors).fast_path(tensors, matches)

    def _route_for(self, tensors: Tensors) -> Route:
        return self._with_gradients if needs_grad(tensors) else self._usual


class _RetryingRoute(Route):
    """Falls back while a plan cannot be loaded, and tries again after ever more calls."""

    def __init__(self, meanwhile: Route, choose: Callable[[], Route]) -> None:
        self._route, self._choose = meanwhile, choose
        self._calls, self._loaded = 0, False

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        self._retry()
        return self._route.run(tensors, out)

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        meanwhile = self._route.fast_path(tensors, matches).run

        def run(*others: torch.Tensor) -> torch.Tensor:
            if self._retry():
                fast_path.run = self._route.fast_path(others, matches).run
                return fast_path.run(*others)
            return meanwhile(*others)

        return (fast_path := FastPath(matches, run))

    def _retry(self) -> bool:
        self._calls += 1
        if not self._loaded and self._calls > 1 and self._calls.bit_count() == 1:
            try:
                self._route, self._loaded = self._choose(), True
            except NotLoadedError:
                return False
        return self._loaded


class _CastingRoute(Route):
    """Does autocast's conversion itself, where torch is wrong in a type that autocast may convert to."""

    def __init__(self, route: Route, dispatch: Dispatch) -> None:
        self._route, self._dispatch = route, dispatch

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        if out is None and (dtype := _converts_to(tensors)):
            return self._dispatch([tensor.to(dtype) for tensor in tensors])
        return self._route.run(tensors, out)

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        if _converts_to(tensors):
            return super().fast_path(tensors, matches)
        return self._route.fast_path(tensors, matches)


def _converts_to(tensors: Tensors) -> torch.dtype | None:
    dtype = autocast_dtype(tensors[0].device.type)
    return None if all(tensor.dtype in (dtype, torch.float64) for tensor in tensors) else dtype
