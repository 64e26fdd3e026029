"""Finds a call's route: by one guard if the call has a fast path, and else by its key."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lt_tuner.adapters import pytorch
from lt_tuner.adapters.pytorch import TorchDispatchMode, dispatch_modes, fp32_precision
from lt_tuner.dispatcher.choose import choose_route
from lt_tuner.dispatcher.counts import Counts
from lt_tuner.dispatcher.families import Family, Routed, family_key
from lt_tuner.dispatcher.fast_path import FastPath, guard_for
from lt_tuner.dispatcher.plans import Plans, warn_once
from lt_tuner.dispatcher.routes import CallContext, Route
from lt_tuner.errors import NoGpuError
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.base import Operation
from lt_tuner.ops.call import Function, Request, Tensors, torch_only
from lt_tuner.ops.matmul.call import AFFINE, LINEAR, MATMUL
from lt_tuner.problems import Problem
from lt_tuner.problems.spelling import parse_switch
from lt_tuner.solvers.base import target_of
from lt_tuner.store import locations
from lt_tuner.store.record import Target

STRICT_VARIABLE = "LT_TUNER_STRICT"
_MOST_ROUTES = 16_384  # a model's products at each M of a long range
_MOST_FAMILIES = 64  # a model has about six, each with up to 1,024 plans
_MOST_ALIKE = 6  # fast paths with the same shapes, which are tried in turn

Key = tuple[Any, ...]
# The functions and options of `F.linear` and of `x @ weight + bias`, for layers that keep their fast paths.
LINEAR_CALL, AFFINE_CALL = (LINEAR, (None, None)), (AFFINE, ())


class Observer(TorchDispatchMode):
    """A mode that is told of a call to the dispatcher, and does not see what torch does on its behalf."""

    def note(self, request: Request) -> None:
        raise NotImplementedError


@dataclass(slots=True)
class _Known:
    route: Route
    problem: Problem | None
    fast_paths: tuple[FastPath, ...] = ()


class Dispatcher:
    # What torch.compile sees in place of `dispatch`. The module that defines the operators sets it.
    trace: Callable[..., torch.Tensor]

    def __init__(
        self,
        operations: Mapping[str, Operation] = OPERATIONS,
        identify: Callable[[torch.device], Target | None] = target_of,
    ) -> None:
        self.counts = Counts()
        self.epoch = 0  # raised when routes are forgotten, after which a captured graph may have old plans
        self._operations, self._identify = operations, identify
        self.cache: Path | None = None
        self.warms_up = False  # while an engine's eager calls only prepare its CUDA graphs
        self._strict: bool | None = None
        self._known: dict[Key, _Known] = {}
        self._fast_paths: dict[Key, tuple[FastPath, ...]] = {}  # those of `_known`, by shapes alone
        self._families: dict[Key | None, Family] = {}
        self._plans: dict[torch.device, Plans | None] = {}
        self._directories: list[Path] = []
        self._lock = threading.RLock()

    def dispatch(
        self,
        function: Function,
        options: tuple[Any, ...],
        tensors: Tensors,
        out: torch.Tensor | None,
        keep: Callable[[FastPath], None] | None = None,
    ) -> torch.Tensor:
        """Runs a call. `keep` is given the fast path that it takes, if it takes one."""
        if is_dynamo_compiling():
            return self.trace(function, options, tensors, out)
        shapes: Key = ()
        if out is None:
            try:
                count = len(tensors)
                shapes = function, options, tensors[0].shape, tensors[count > 1].shape, count
                fast_paths = self._fast_paths[shapes]
            except (KeyError, AttributeError, RuntimeError, TypeError):
                pass
            else:
                for fast_path in fast_paths:
                    if fast_path.matches(*tensors):
                        if keep:
                            keep(fast_path)
                        return fast_path.run(*tensors)
        if dispatch_modes() and isinstance(observer := pytorch.current_dispatch_mode(), Observer):
            with pytorch.without_dispatch_mode():
                result = self.dispatch(function, options, tensors, out)
            observer.note((function, options, tensors))
            return result
        return self._route(function, options, tensors, shapes).run(tensors, out)

    def configure(self, cache: locations.PathLike | None = None, strict: bool | None = None) -> None:
        with self._lock:
            if cache is not None:
                self.cache = locations.user_cache(cache)
                locations.forget_searches()
            self._strict = self._strict if strict is None else strict
            self._plans.clear()
            self._families.clear()
            self._forget(list(self._known))

    def compile_ahead(self, problems: Iterable[Problem], device: torch.device) -> None:
        """Compiles the problems' kernels side by side, where their first calls would do it in turn."""
        with self._lock:
            if plans := self._plans_for(device):
                for problem in problems:
                    plans.compile_ahead(problem)

    def plan_ahead(self, problems: Sequence[Problem], device: torch.device) -> None:
        """Compiles the problems' kernels, and makes the plans of those whose family has been called."""
        self.compile_ahead(problems, device)
        with self._lock:
            wanted, sizes = set(problems), dict.fromkeys(each.m for each in problems)
            for family, m in product(self._families.values(), sizes):
                if family.problem.at(m) in wanted:
                    family.plan(m)

    def keeps_invariant(self, problem: Problem, device: torch.device) -> bool:
        """Whether a batch-invariant range that can be replayed covers every M of the problem."""
        with self._lock:
            plans = self._plans_for(device)
            return plans is not None and plans.keeps_invariant(problem)

    def close_fast_paths(self) -> None:
        """Closes every fast path. The routes stay, and make new ones."""
        with self._lock:
            self._fast_paths = {}
            for known in self._known.values():
                for fast_path in known.fast_paths:
                    fast_path.close()
                known.fast_paths = ()

    def _route(self, function: Function, options: tuple[Any, ...], tensors: Tensors, shapes: Key) -> Route:
        try:
            key: Key = (function, options, tensors[0].dtype is torch.float32 and fp32_precision())
            for each in tensors:
                key += (type(each), each.shape, each.stride(), each.dtype, each.layout, each.device)
            known = self._known.get(key)
        except (AttributeError, RuntimeError, TypeError):
            # Not tensors, or tensors with no strides or no fixed sizes.
            key, known = (), None
        if known is None:
            return self._learn(key, function, options, tensors)
        # Only on second sight, so that shapes which never return pay nothing for it.
        if shapes and len(self._fast_paths.get(shapes, ())) < _MOST_ALIKE and (matches := guard_for(tensors)):
            with self._lock:
                if self._known.get(key) is known:
                    fast_path = known.route.fast_path(tensors, matches)
                    known.fast_paths += (fast_path,)
                    self._fast_paths[shapes] = (*self._fast_paths.get(shapes, ()), fast_path)
        return known.route

    def _learn(self, key: Key, function: Function, options: tuple[Any, ...], tensors: Tensors) -> Route:
        kin = family_key(function, options, tensors) if key else None
        choose = partial(self._choose, function, options, kin)
        with self._lock:
            shared = self._families[kin].route(tensors[0], choose) if kin in self._families else None
            route, problem = shared or choose(tensors)
            if len(self._known) >= _MOST_ROUTES:
                self._forget(list(self._known))
            if key:
                self._known[key] = _Known(route, problem)
        return route

    def _choose(
        self, function: Function, options: tuple[Any, ...], kin: Key | None, tensors: Tensors
    ) -> Routed:
        """Describes a call and chooses its route. The first of its `kin` may found their family."""
        call = function.describe(tensors, *options)
        if call.composed:
            call = replace(call, through_torch=partial(call.composed, self.dispatch))
        elif call.from_matmuls:
            call = replace(call, through_torch=partial(call.from_matmuls, self._guarded_matmul))
        if self.warms_up:  # a kernel that only launches sooner would be compiled for nothing
            call = replace(call, is_routed=False)
        with self._lock:
            if self._strict is None:
                self._strict = parse_switch(STRICT_VARIABLE, os.environ.get(STRICT_VARIABLE) or "0")
            context = CallContext(call, tensors[0].device, self.counts, self._strict)
            plans = self._plans_for(context.device)
            route = choose_route(context, plans, tensors, partial(self.dispatch, function, options, out=None))
            if kin and kin not in self._families and plans and (family := Family.of(context, plans, route)):
                if len(self._families) >= _MOST_FAMILIES:
                    self._families.clear()
                self._families[kin] = family
        return route, call.problem

    def _guarded_matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.dispatch(torch_only(MATMUL), (None,), (a, b), None)

    def _plans_for(self, device: torch.device) -> Plans | None:
        if device not in self._plans:
            try:
                target = self._identify(device)
            except NoGpuError as error:
                warn_once(str(error))
                target = None
            locations.on_search(self._after_search)
            self._directories = locations.lookup_order(self.cache)
            self._plans[device] = (
                Plans(device, target, self._directories, self._operations) if target else None
            )
        return self._plans[device]

    def _after_search(self, searched: Sequence[Problem]) -> None:
        """Forgets the routes of the searched shapes in all layouts and types, which share a verdict."""
        with self._lock:
            if locations.lookup_order(self.cache) != self._directories:  # any record may now be hidden
                return self.configure()
            self._plans.clear()
            self._families.clear()
            return self._forget(
                [
                    key
                    for key, known in self._known.items()
                    if (own := known.problem)
                    for each in searched
                    if (own.op, own.n, own.k) == (each.op, each.n, each.k)
                    if each.batch_invariant or own.m in each.rows
                ]
            )

    def _forget(self, keys: Iterable[Key]) -> None:
        self.epoch += 1
        for key in set(keys):
            for fast_path in self._known.pop(key).fast_paths:
                fast_path.close()
        kept = (
            (shapes, tuple(each for each in alike if each.is_open))
            for shapes, alike in self._fast_paths.items()
        )
        self._fast_paths = {shapes: alike for shapes, alike in kept if alike}


DISPATCHER = Dispatcher()
