"""What a call costs the host, on the routes that the dispatcher would take."""

from collections.abc import Mapping
from functools import partial
from math import ceil
from statistics import median

from lt_tuner.adapters import pytorch
from lt_tuner.dispatcher.counts import Counts
from lt_tuner.dispatcher.plans import LoadedPlan
from lt_tuner.dispatcher.routes import CallContext, PlanRoute
from lt_tuner.ops.call import Miss
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Operands, Plan
from lt_tuner.store.record import TORCH
from lt_tuner.tuning.worker import race
from lt_tuner.tuning.worker.device import Device
from lt_tuner.tuning.worker.summary import rounded

_BURST_US = 2000
_MOST_CALLS = 16
_ROUNDS = (3, 21)


def host_us(
    device: Device,
    problem: Problem,
    operands: Operands,
    plans: Mapping[str, Plan],
    gpu_us: float,
    deadline: float,
) -> dict[str, float]:
    """Microseconds for a call to each solver's plan, less the dispatcher's lookup, which all pay alike."""
    operation, count = device.operations[problem.op], min(_MOST_CALLS, ceil(_BURST_US / gpu_us))
    function, options, tensors = operation.example(problem, operands)
    samplers = {}
    with pytorch.tf32(problem.dtype == "tf32"):
        call = function.describe(tensors, *options)
        context = CallContext(call, device.torch_device, Counts(), strict=False)
        for solver, plan in plans.items():
            loaded = LoadedPlan(problem, operation, plan)
            route = context.miss(Miss.NO_RECORD) if solver == TORCH else PlanRoute(context, loaded)
            run = route.fast_path(tensors, lambda *_: True).run
            samplers[solver] = partial(device.timer.host_us, partial(run, *tensors), count)
        times = race.race(samplers, *_ROUNDS, deadline)
    return {solver: rounded(median(each)) for solver, each in times.items()}
