"""The ways that a call can go. One is chosen on first sight of its shapes, and then reused."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from lt_tuner.cuda.driver import bind_context, setting_up, this_thread
from lt_tuner.cuda.torch_state import (
    allocate,
    autocast_dtype,
    current_device,
    current_stream,
    empty_cuda,
    is_capturing,
    is_observed,
    release,
)
from lt_tuner.dispatcher.call import PLAIN_TYPES, Call, Tensors
from lt_tuner.dispatcher.outputs import deliver, takes_directly
from lt_tuner.dispatcher.plans import Choice
from lt_tuner.dispatcher.shortcuts import Matches, Shortcut
from lt_tuner.dispatcher.tallies import Miss, Tallies, Tally
from lt_tuner.errors import MissError
from lt_tuner.formats.spec import Spec


class Route(ABC):
    @abstractmethod
    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor: ...

    def shortcut(self, tensors: Tensors, matches: Matches) -> Shortcut:
        """For later calls without `out` that `matches` finds to be like this one."""
        return Shortcut(matches, Tally(), lambda *others: self.run(others, None))


class TorchRoute(Route):
    """torch looks after autograd, autocast and the rest itself, so nothing needs checking."""

    def __init__(self, call: Call, tally: Tally, instead: Callable[..., torch.Tensor] | None = None) -> None:
        self._call, self._tally = call, tally
        self._compute = instead or call.through_torch
        self._into = call.through_torch_into if call.ready and instead is None else None

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        self._tally.count += 1
        if tensors[0].is_cuda and is_capturing():
            # torch cannot make a thread's cuBLAS handle inside a capture by itself.
            with setting_up(tensors[0].device):
                torch.cuda.current_blas_handle()
        if out is None:
            return self._compute(*tensors)
        if self._into and takes_directly(out, self._call, tensors):
            self._into(out, *tensors)
            return out
        return deliver(partial(self._compute, *tensors), out, tensors)

    def shortcut(self, tensors: Tensors, matches: Matches) -> Shortcut:
        return Shortcut(matches, self._tally, self._compute)


@dataclass(frozen=True)
class Misses:
    """Makes the route that a call takes when it cannot run a plan."""

    call: Call
    tallies: Tallies
    strict: bool
    torch_is_wrong: bool = False
    _routes: dict[str, Route] = field(default_factory=dict)

    def route(self, reason: str) -> Route:
        if reason not in self._routes:
            self._routes[reason] = self._new_route(reason)
        return self._routes[reason]

    def _new_route(self, reason: str) -> Route:
        problem = self.call.problem
        instead = self.call.in_float64 if self.torch_is_wrong else None
        tally = self.tallies.miss(Miss.FLOAT64 if instead else reason, problem)
        if self.strict:
            return _Refusal(
                tally, f"no tuned plan for {repr(problem.key) if problem else 'this call'}: {reason}"
            )
        return TorchRoute(self.call, tally, instead)


class _Refusal(Route):
    def __init__(self, tally: Tally, message: str) -> None:
        self._tally, self._message = tally, message

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        self._tally.count += 1
        raise MissError(self._message)


class PlanRoute(Route):
    def __init__(
        self, misses: Misses, choice: Choice, device: torch.device, tally: Tally | None = None
    ) -> None:
        call = misses.call
        self._call, self._misses, self._tally = call, misses, tally or misses.tallies.hits
        self._plan = self._plan_for_copies = choice.plan
        if call.extras and (given := choice.plan.given):
            self._plan = self._plan_for_copies = given(call.extras._replace(batch_strides=None))
            if call.ready and call.extras.batch_strides:
                self._plan = given(call.extras)
        self._device_type, self._index = device.type, device.index if device.type == "cuda" else None
        self._ready = call.ready and choice.problem == call.problem and not choice.is_torch
        self._may_copy = call.worth_copying or misses.torch_is_wrong or choice.batch_invariant
        self._eager = (
            TorchRoute(call, self._tally) if choice.graphs_only and not misses.torch_is_wrong else None
        )
        self._specs = choice.operation.operand_specs(choice.problem)
        self._output_shape = choice.operation.output_spec(choice.problem).shape
        empty = empty_cuda if device.type == "cuda" else partial(_empty_on, device)
        self._new_output = partial(empty, *Spec.dense(call.shape, call.dtype))

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        if is_observed():
            return self._misses.route(Miss.OBSERVED).run(tensors, out)
        addresses = 0
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
                return self._misses.route(Miss.OBSERVED).run(tensors, out)
            if tensor.requires_grad and torch.is_grad_enabled():
                return self._misses.route(Miss.GRAD).run(tensors, out)
            addresses |= tensor.data_ptr()
        if out is None and self._autocast_converts():
            return self._misses.route(Miss.AUTOCAST).run(tensors, out)
        if self._eager and not is_capturing():
            return self._eager.run(tensors, out)
        index, plan = self._index, self._plan
        if index is not None and index != current_device():
            with torch.cuda.device(index):
                return self.run(tensors, out)
        if index is not None and not this_thread.has_context:
            bind_context(index)
        if out is not None and (
            not takes_directly(out, self._call, tensors) or out.data_ptr() % plan.alignment
        ):
            return deliver(partial(self.run, tensors, None), out, tensors)

        operands = tensors
        if addresses % plan.alignment or not self._ready:
            if not self._may_copy:
                return self._misses.route(Miss.MISALIGNED if self._ready else Miss.VIEW).run(tensors, out)
            plan = self._plan_for_copies
            pairs = zip(self._specs, self._call.arrange(*tensors), strict=False)
            operands = [spec.conform(operand, plan.alignment) for spec, operand in pairs]
        if out is None:
            out = self._new_output()
        else:
            increment_version(out)
        target = out if self._ready else out.view(self._output_shape)
        if plan.workspace_bytes and index is not None:
            # From torch's allocator for each call: no two streams, threads or graphs can then share it.
            workspace = allocate(plan.workspace_bytes, current_stream(index))
            try:
                plan.run(target, operands, workspace)
            finally:
                release(workspace)
        else:
            plan.run(target, operands, 0)
        self._tally.count += 1
        return out

    def shortcut(self, tensors: Tensors, matches: Matches) -> Shortcut:
        plan, index = self._plan, self._index
        usual = self._ready and not (self._autocast_converts() or any(map(torch.is_neg, tensors)))
        if usual and self._eager:
            return Shortcut(matches, Tally(), self._only_in_graphs)
        if not usual or plan.launch is None or index is None:
            return super().shortcut(tensors, matches)
        launch, alignment, workspace_bytes = plan.launch, plan.alignment, plan.workspace_bytes
        tally, new_output = self._tally, self._new_output
        wants_grad = any(tensor.requires_grad for tensor in tensors)
        many_devices = torch.cuda.device_count() > 1

        def hit(*others: torch.Tensor) -> torch.Tensor:
            # A plain loop: inside a model, `map` and other rare builtins have left the CPU's caches.
            addresses, bits = [], 0
            for each in others:
                addresses.append(address := each.data_ptr())
                bits |= address
            if (
                bits % alignment
                or forward_ad._current_level >= 0
                or not this_thread.has_context
                or (wants_grad and torch.is_grad_enabled())
                or (many_devices and current_device() != index)
            ):
                return self.run(others, None)
            out, stream = new_output(), current_stream(index)
            if workspace_bytes:
                workspace = allocate(workspace_bytes, stream)
                try:
                    launch(stream, workspace, out.data_ptr(), *addresses)
                finally:
                    release(workspace)
            else:
                launch(stream, 0, out.data_ptr(), *addresses)
            tally.count += 1
            return out

        return Shortcut(matches, Tally(), hit)

    def _only_in_graphs(self, *tensors: torch.Tensor) -> torch.Tensor:
        if is_capturing():
            return self.run(tensors, None)
        self._tally.count += 1
        return self._call.through_torch(*tensors)

    def _autocast_converts(self) -> bool:
        return self._call.follows_autocast and autocast_dtype(self._device_type) not in (
            None,
            self._call.dtype,
        )


class CastingRoute(Route):
    """Does autocast's conversion itself, where torch is wrong in a type that autocast may convert to."""

    def __init__(self, route: Route, dispatch: Callable[[Tensors], torch.Tensor]) -> None:
        self._route, self._dispatch = route, dispatch

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        dtype = autocast_dtype(tensors[0].device.type) if out is None else None
        if dtype is None or all(tensor.dtype in (dtype, torch.float64) for tensor in tensors):
            return self._route.run(tensors, out)
        return self._dispatch([tensor.to(dtype) for tensor in tensors])


def _empty_on(device: torch.device, shape: tuple[int, ...], _: object, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
