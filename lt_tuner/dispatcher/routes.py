"""The ways that a call can go. One is chosen on first sight of its shapes, and then reused."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch.autograd.graph import increment_version

from lt_tuner.adapters.pytorch import (
    FORWARD_AD,
    LEVEL,
    allocate,
    autocast_dtype,
    current_device,
    current_stream,
    empty_cuda,
    is_capturing,
    is_observed,
    is_plain,
    release,
)
from lt_tuner.cuda.driver import bind_context, current_context, make_blas_handle, this_thread
from lt_tuner.dispatcher import bypass
from lt_tuner.dispatcher.counts import Cell, Count, Counts
from lt_tuner.dispatcher.fast_path import FastPath, Matches
from lt_tuner.dispatcher.outputs import deliver, takes_directly
from lt_tuner.dispatcher.plans import LoadedPlan, warn_once
from lt_tuner.errors import CudaError, LtTunerError, MissError
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.call import Call, Miss, Tensors
from lt_tuner.solvers.base import Bindings, Plan


class Route(ABC):
    @abstractmethod
    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor: ...

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        """Returns a fast path for later calls without `out` that `matches` finds to be like this one."""
        return FastPath(matches, lambda *others: self.run(others, None))


class TorchRoute(Route):
    """Gives the call to torch, which looks after autograd, autocast and the rest itself."""

    def __init__(
        self,
        call: Call,
        device: torch.device,
        count: Cell,
        instead: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        index = device.index if device.type == "cuda" else None

        def counted(compute: Callable[..., Any]) -> Callable[..., torch.Tensor]:
            def body(*tensors: torch.Tensor) -> Any:
                count.value += 1
                if index not in this_thread.blas_handles and index is not None:
                    make_blas_handle(index)
                return compute(*tensors)

            return body

        instead = instead or call.decline
        self._call, self._compute = call, counted(instead or call.through_torch)
        self._count, self._may_bypass = count, not instead
        into = call.through_torch_into if call.ready and not instead else None
        self._into = into and counted(into)

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        if out is None:
            return self._way_for(tensors)(*tensors)
        if self._into and takes_directly(out, self._call, tensors):
            self._into(out, *tensors)
            return out
        return deliver(partial(self._compute, *tensors), out, tensors)

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        return FastPath(matches, self._way_for(tensors))

    def _way_for(self, tensors: Tensors) -> Callable[..., torch.Tensor]:
        direct = bypass.linear_in_torch(self._call, tensors, self._count) if self._may_bypass else None
        return direct or self._compute


@dataclass(frozen=True)
class CallContext:
    """A call, and what all of its routes need to know."""

    call: Call
    device: torch.device
    counts: Counts
    strict: bool
    torch_is_wrong: bool = False
    _routes: dict[Miss, Route] = field(default_factory=dict, init=False)

    @property
    def suits_a_plan(self) -> bool:
        """Whether a plan would read the operands in place, or be worth copies of them."""
        return bool(
            self.call.ready or self.call.row_strides or self.call.worth_copying or self.torch_is_wrong
        )

    def miss(self, reason: Miss) -> Route:
        """Returns the route for when the call cannot run a plan."""
        if reason not in self._routes:
            self._routes[reason] = self._new_route(reason)
        return self._routes[reason]

    def _new_route(self, reason: Miss) -> Route:
        problem = self.call.problem
        instead = self.call.in_float64 if self.torch_is_wrong else None
        if not self.call.is_counted:
            return TorchRoute(self.call, self.device, Count(), instead)
        count = self.counts.miss(Miss.FLOAT64 if instead else reason, problem, False, self.suits_a_plan)
        if self.strict:
            return _Refusal(
                count, f"no tuned plan for {repr(problem.key) if problem else 'this call'}: {reason.value}"
            )
        return TorchRoute(self.call, self.device, count, instead)


class _Refusal(Route):
    def __init__(self, count: Cell, message: str) -> None:
        self._count, self._message = count, message

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        self._count.value += 1
        raise MissError(self._message)


class GraphOrEagerRoute(Route):
    """Takes the route that is quicker to launch, except in a CUDA graph, where launches cost nothing."""

    def __init__(self, in_graph: Route, eager: Route) -> None:
        self._in_graph, self._eager = in_graph, eager

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        return (self._in_graph if is_capturing() else self._eager).run(tensors, out)

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        in_graph, eager = (each.fast_path(tensors, matches).run for each in (self._in_graph, self._eager))
        return FastPath(matches, lambda *others: (in_graph if is_capturing() else eager)(*others))


class PlanRoute(Route):
    def __init__(self, context: CallContext, loaded: LoadedPlan, count: Cell | None = None) -> None:
        call, device = context.call, context.device
        self._call, self._context = call, context
        self._count = context.counts.hits if count is None else count
        self._loaded_plan = loaded
        self._plan = self._plan_for_copies = loaded.bound(call.bindings and Bindings(call.bindings.numbers))
        if call.ready and call.bindings and (call.bindings.batch_strides or call.bindings.specs):
            self._plan = loaded.bound(call.bindings)
        self._index = device.index if device.type == "cuda" else None
        is_its_own = loaded.problem == call.problem and not loaded.is_torch
        self._ready = call.ready and is_its_own
        self._may_copy = call.worth_copying or context.torch_is_wrong or loaded.batch_invariant
        if call.row_strides and is_its_own:
            if padded := loaded.padded(call.row_strides, device):
                self._plan, self._ready = padded, True
            elif call.row_strides.keys() == {"a"} and not loaded.matches_torch:
                self._may_copy = True
        self._output_shape = loaded.operation.output_spec(loaded.problem).shape
        self._new_output = self._output_of(call.shape)
        self._refusing: set[tuple[int, int]] = set()  # streams, each with its context
        self._fallback: Route = self

    @property
    def serves_other_rows(self) -> bool:
        """Whether it runs, in place, a plan that could take fewer rows."""
        return self._ready and self._plan.takes_fewer_rows

    @cached_property
    def _specs(self) -> Mapping[str, Spec]:
        return self._loaded_plan.operation.operand_specs(self._loaded_plan.problem)

    def run(self, tensors: Tensors, out: torch.Tensor | None) -> torch.Tensor:
        if is_observed():
            return self._miss(Miss.OBSERVED).run(tensors, out)
        bits = 0
        for tensor in tensors:
            if not is_plain(tensor) or tensor.is_neg():
                return self._miss(Miss.OBSERVED).run(tensors, out)
            if tensor.requires_grad and torch.is_grad_enabled():
                return self._miss(Miss.GRAD).run(tensors, out)
            bits |= tensor.data_ptr()
        if out is None and self._autocast_converts():
            return self._miss(Miss.AUTOCAST).run(tensors, out)
        index, plan = self._index, self._plan
        if index is not None and index != current_device():
            with torch.cuda.device(index):
                return self.run(tensors, out)
        if index is not None and not this_thread.has_context:
            bind_context(index)
        if out is not None and (
            not takes_directly(out, self._call, tensors)
            or out.data_ptr() % plan.alignment
            or plan.spare_bytes
        ):
            return deliver(partial(self.run, tensors, None), out, tensors)

        operands = tensors
        if bits % plan.alignment or not self._ready:
            if not self._may_copy:
                return self._miss(Miss.MISALIGNED if self._ready else Miss.VIEW).run(tensors, out)
            plan = self._plan_for_copies
            arranged = self._call.arrange(*tensors)
            operands = [self._specs[name].conform(each, plan.alignment) for name, each in arranged.items()]
        result = self._new_output() if out is None else out
        target = result if self._ready else result.view(self._output_shape)
        if instead := self._launch(plan, target, operands, [each.data_ptr() for each in operands]):
            return instead.run(tensors, out)
        for at in range(self._call.written):
            if operands[at] is not tensors[at]:
                tensors[at].copy_(operands[at])
        if out is not None:
            increment_version(out)
        return result

    def fast_path(self, tensors: Tensors, matches: Matches) -> FastPath:
        plan, index = self._plan, self._index
        if not self._ready or self._autocast_converts() or any(map(torch.is_neg, tensors)):
            return super().fast_path(tensors, matches)
        alignment, launch, new_output = plan.alignment, self._launch, self._new_output
        wants_grad = any(tensor.requires_grad for tensor in tensors)
        on_gpu = index is not None
        many_devices = on_gpu and torch.cuda.device_count() > 1

        def hit(*others: torch.Tensor) -> torch.Tensor:
            # A plain loop: inside a model, `map` and other rare builtins have left the CPU's caches.
            addresses, bits = [], 0
            for each in others:
                addresses.append(address := each.data_ptr())
                bits |= address
            if (
                bits % alignment
                or FORWARD_AD[LEVEL] >= 0
                or (on_gpu and not this_thread.has_context)
                or (wants_grad and torch.is_grad_enabled())
                or (many_devices and current_device() != index)
            ):
                return self.run(others, None)
            out = new_output()
            instead = launch(plan, out, others, addresses)
            return out if instead is None else instead.run(others, None)

        return FastPath(matches, hit)

    def _output_of(self, shape: tuple[int, ...]) -> Callable[[], torch.Tensor]:
        device, dtype, spare = self._context.device, self._call.dtype, self._loaded_plan.plan.spare_bytes
        empty = empty_cuda if device.type == "cuda" else partial(_empty_on, device)
        if not spare:
            return partial(empty, *Spec.dense(shape, dtype))
        roomy = Spec.dense((prod(shape) + spare // dtype.itemsize,), dtype)
        return lambda: empty(*roomy).resize_(shape)

    def _miss(self, reason: Miss) -> Route:
        return self._context.miss(reason)

    def _launch(self, plan: Plan, out: torch.Tensor, operands: Tensors, addresses: list[int]) -> Route | None:
        """Launches the plan, or returns the route to take if it cannot, as in a green context."""
        index = self._index
        stream = 0 if index is None else current_stream(index)
        if self._refusing and self._place(stream) in self._refusing:
            return self._fallback
        try:
            # From torch's allocator for each call: no two streams, threads or graphs can then share it.
            workspace = (
                allocate(plan.workspace_bytes, stream) if plan.workspace_bytes and index is not None else 0
            )
        except torch.OutOfMemoryError:
            if self._loaded_plan.batch_invariant or not self._call.asks_cublas:
                raise
            return self._miss(Miss.NO_MEMORY)  # a program that fitted under torch must still fit
        try:
            if plan.launch:
                plan.launch(stream, workspace, out.data_ptr(), *addresses)
            else:
                plan.run(out, dict(zip(self._specs, operands, strict=True)), workspace)
        except CudaError as error:
            self._give_way(stream, error)
            return self._fallback
        finally:
            if workspace:
                release(workspace)
        self._count.value += 1
        return None

    def _give_way(self, stream: int, error: CudaError) -> None:
        context = self._context
        if self._fallback is self:
            try:
                simpler = None if context.strict else self._loaded_plan.without_clusters(context.device)
            except LtTunerError:
                simpler = None
            if simpler:
                count = context.counts.miss(Miss.NOT_LAUNCHED, self._call.problem, True)
                self._fallback = PlanRoute(context, simpler, count)
            else:
                self._fallback = context.miss(Miss.NOT_LAUNCHED)
        self._refusing.add(self._place(stream))
        warn_once(
            "the device refuses to launch some plans, as a green context or a small share of a card does, "
            "and slower ways take their place there",
            f" ({error})",
        )

    def _place(self, stream: int) -> tuple[int, int]:
        return stream, 0 if self._index is None else current_context()

    def _autocast_converts(self) -> bool:
        if not self._call.follows_autocast:
            return False
        return autocast_dtype(self._context.device.type) not in (None, self._call.dtype)


def _empty_on(device: torch.device, shape: tuple[int, ...], _: object, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
