"""A trace from torch's profiler, recorded with record_shapes=True."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import isfinite
from typing import Any, NamedTuple

from lt_tuner.errors import InputError
from lt_tuner.problems import Problem, ProblemOptions
from lt_tuner.problems.spelling import parse_dtype
from lt_tuner.workloads.aten_calls import PRODUCTS, RECORDED, aten_problem
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.trace_events import trace_events

IF_EMPTY = "the trace has no product that can be tuned; profile CPU activity too, with record_shapes=True"
MAX_EVENTS = 5_000_000  # products and kernels, of which a little is kept

# CUTLASS names the operands' type after "gemm", unless it is fp32.
_TF32_KERNEL = re.compile(r"tf32|tensorop_s1688gemm_\d")


class _Call(NamedTuple):
    thread: str
    start: float
    end: float
    name: str
    inputs: str  # as JSON, so that equal calls share them
    external_id: object


def is_in(text: bytes) -> bool:
    """Whether the text starts a trace, whose events are a member of an object or a bare list."""
    return bool(re.search(rb'"traceevents"\s*:\s*\[', text) or re.match(rb'\s*\[\s*\{[^]]*"ph"\s*:', text))


def read(blocks: Iterable[bytes], options: ProblemOptions, findings: Findings) -> None:
    calls, kernels = _gather(blocks, findings)
    findings.note(kernels.remark_on_graphs())
    if calls and not any('"Input Dims"' in call.inputs for call in calls):
        raise InputError(f"{findings.name} was recorded without shapes: profile with record_shapes=True")
    # TF32 is a setting of the whole program, which shows only in the names of some kernels.
    tf32 = any(call.external_id in kernels.on_tf32 for call in calls) or (
        options.dtype is not None and parse_dtype(options.dtype) == "tf32"
    )
    alike: defaultdict[tuple[str, str], list[float | None]] = defaultdict(list)
    for call in _distinct_products(calls):
        alike[call.name, call.inputs].append(kernels.us_of_call.get(call.external_id))
    times: defaultdict[Problem, list[float | None]] = defaultdict(list)
    for (name, inputs), each in alike.items():
        recorded = json.loads(inputs)
        try:
            problem = aten_problem(name, recorded, options, tf32)
        except InputError as error:
            findings.refuse("call", error, len(each))
        except (ValueError, TypeError, LookupError, ArithmeticError):
            findings.skip("call", "whose inputs are missing or damaged", len(each))
        else:
            times[problem] += each
            if "Input Strides" not in recorded and options.layout is None:
                findings.note("the trace has no strides, so layouts are a guess: pass --layout")
    for problem, each in times.items():
        # A trace that is cut short has lost the kernels of its last calls.
        known = [time for time in each if time is not None]
        findings.add(problem, len(each), round(sum(known) * len(each) / len(known), 3) if known else None)


class _Kernels:
    def __init__(self) -> None:
        self.us_of_call: dict[object, float] = {}  # by External id
        self.on_tf32: set[object] = set()
        self.us_of_launch: dict[object, float] = {}  # by correlation
        self.graph_launches: set[object] = set()

    def add(self, event: dict[str, Any]) -> None:
        call, launch, duration = _external_id(event), _correlation(event), float(event["dur"])
        if not (isfinite(duration) and duration > 0):
            return
        self.us_of_launch[launch] = self.us_of_launch.get(launch, 0) + duration
        if call is not None:
            self.us_of_call[call] = self.us_of_call.get(call, 0) + duration
            if _TF32_KERNEL.search(event.get("name", "")):
                self.on_tf32.add(call)

    def remark_on_graphs(self) -> str:
        if not self.graph_launches:
            return ""
        inside = sum(self.us_of_launch.get(each, 0) for each in self.graph_launches - {None})
        share = f"{inside:,.0f} of {sum(self.us_of_launch.values()):,.0f} µs" if inside else "some kernels"
        return (
            f"{share} ran inside CUDA graphs, which hide their shapes: profile eagerly, or use `lt-tuner run`"
        )


def _gather(blocks: Iterable[bytes], findings: Findings) -> tuple[list[_Call], _Kernels]:
    calls, kernels = list[_Call](), _Kernels()
    for event in trace_events(blocks, findings):
        try:
            category, name = str(event.get("cat")).lower(), str(event.get("name"))
            if category == "kernel":
                kernels.add(event)
            elif name.startswith(("cudaGraphLaunch", "cuGraphLaunch")):
                kernels.graph_launches.add(_correlation(event))
            elif category in ("cpu_op", "operator") and name in PRODUCTS:
                calls.append(_call(event))
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError):
            findings.skip_damaged("event")
        if len(calls) + max(len(kernels.us_of_call), len(kernels.us_of_launch)) > MAX_EVENTS:
            raise InputError(
                f"{findings.name} has more than the limit of {MAX_EVENTS:,} products and kernels"
            )
    return calls, kernels


def _correlation(event: dict[str, Any]) -> object:
    return event.get("args", {}).get("correlation")


def _external_id(event: dict[str, Any]) -> int | None:
    arguments = event.get("args", {})
    found = arguments.get("External id", arguments.get("external id"))
    return None if found is None else int(found)


def _call(event: dict[str, Any]) -> _Call:
    arguments, start = event.get("args", {}), float(event.get("ts", 0))
    return _Call(
        thread=sys.intern(f"{event.get('pid')} {event.get('tid')}"),
        start=start,
        end=start + float(event.get("dur", 0)),
        name=sys.intern(event["name"]),
        inputs=sys.intern(json.dumps({key: arguments[key] for key in RECORDED if key in arguments})),
        external_id=_external_id(event),
    )


def _distinct_products(calls: list[_Call]) -> Iterator[_Call]:
    """Each product once, in the order given.

    Autocast and tensor subclasses call an operation again inside itself, and the inner call is the real one.
    Another operation inside a product is only how torch computes it.
    """
    passed_over: set[int] = set()
    outer = None
    for call in sorted(calls, key=lambda call: (call.thread, call.start, -call.end)):
        if not (outer and call.thread == outer.thread and outer.start < call.start <= call.end <= outer.end):
            outer = call
        elif call.name == outer.name:
            passed_over.add(id(outer))
            outer = call
        else:
            passed_over.add(id(call))
    return (call for call in calls if id(call) not in passed_over)
