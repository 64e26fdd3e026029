"""Builds, verifies and times one problem's candidates, so that the parent knows whom to blame for a fault."""

import json
import time
from bisect import insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, groupby, islice
from math import ceil
from operator import itemgetter
from statistics import median
from typing import TypeVar

import torch

from lt_tuner.cuda.driver import setting_up
from lt_tuner.errors import first_line
from lt_tuner.ops.base import Gate
from lt_tuner.ops.verify import Verifier
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Operands, Plan
from lt_tuner.store.record import TORCH, Reason, Rejection
from lt_tuner.tuning.messages import TORCH_CANDIDATE, Anchor, Candidate, Job, Running, Send, Trial
from lt_tuner.tuning.worker.buffers import Buffers, check_fits, planned_bytes
from lt_tuner.tuning.worker.device import Device
from lt_tuner.tuning.worker.host_time import host_us
from lt_tuner.tuning.worker.timing import Sampler

_SCREEN_US = 100
_MOST_SCREEN_LAUNCHES = 12
_PROMISING = 1.06
_SAMPLE_US = 500
_MOST_SAMPLE_LAUNCHES = 128
_OUTCLASSED = 8  # times the leader's time, beyond which a rough figure will do
_LONG_US = 10_000
_SLOWEST_FLOP_PER_S = 1e11
# Another order of summation changes about one 16-bit output in a thousand.
_OUTPUTS_TO_MATCH, _MOST_DRAWS = 2**17, 32

# (operands, M) -> the output that a plan must give.
Bits = Callable[[Operands, int], torch.Tensor]
Case = tuple[Candidate, int]  # at an M
Result = TypeVar("Result")


class Evaluator:
    """Verifies and times candidates. Given an `m`, a plan is built for that M and takes the first rows."""

    def __init__(self, job: Job, device: Device, send: Send, after_kernel: bool = True) -> None:
        self._job, self._device, self._send = job, device, send
        self._new_sampler = device.timer.sampler_after_kernel if after_kernel else device.timer.sampler
        self.problem, self.device = job.point, device.torch_device
        self.operation = device.operations[job.problem.op]
        check_fits(planned_bytes(self.operation, self.problem, device.cache_bytes), device.reclaim())
        self._verifier = Verifier(self.problem, self.operation, self.device)
        self._buffers = Buffers(self._verifier, device.cache_bytes)
        self._limit_s = job.options.hang_s + self.operation.flop(self.problem) / _SLOWEST_FLOP_PER_S
        self._plans: dict[tuple[str, int], Plan] = {}
        self._promoted: set[str] = set()
        self._bits: Bits | None = None
        self._wanted_output: torch.Tensor | None = None
        self._screen_launches = 0
        self.known = job.trials
        self._ranked = sorted((trial.time_us, key) for key, trial in self.known.items() if trial.time_us)

    @property
    def gate_names(self) -> list[str]:
        return [*(gate.name for gate in self._verifier.gates), "repeat"]

    @property
    def torch_competes(self) -> bool:
        may_win = self.operation.torch_may_win and not self._job.problem.batch_invariant
        return may_win or self._job.options.match_torch

    @property
    def torch_would_do(self) -> bool:
        """Whether torch is a valid answer. It is never batch-invariant, since it picks an algorithm by M."""
        return self.is_timed(TORCH_CANDIDATE) and not self._job.problem.batch_invariant

    @property
    def requires_bits(self) -> bool:
        return self._bits is not None

    def stands(self, candidate: Candidate) -> bool:
        trial = self.known.get(candidate.key)
        return trial is not None and trial.rejection is None

    def is_timed(self, candidate: Candidate) -> bool:
        """Whether the candidate passed the exact gate and still runs, even if a later gate rejected it."""
        trial = self.known.get(candidate.key)
        return trial is not None and trial.time_us is not None

    def leaders(self, count: int) -> list[Trial]:
        """The fastest candidates that no gate has rejected, other than torch."""
        trials = (self.known[key] for _, key in self._ranked)
        standing = (trial for trial in trials if trial.rejection is None and trial.candidate.solver != TORCH)
        return list(islice(standing, count))

    def plan(self, candidate: Candidate, m: int | None = None) -> Plan:
        if (key := (candidate.key, m or self.problem.m)) not in self._plans:
            # Through JSON, so that what is verified is what a cache file will rebuild.
            config = json.loads(json.dumps(candidate.config))
            with setting_up(self.device):
                solver = self.operation.solvers[candidate.solver]
                self._plans[key] = solver.build(self.problem.at(key[1]), config, self.device)
        return self._plans[key]

    def _on_first_rows(self, candidate: Candidate, m: int | None, only_timed: bool = False) -> Plan:
        """The plan for `m` rows, made to take the whole tensors. For timing, scales may be out of place."""
        plan = self.plan(candidate, m)
        if m is None or m == self.problem.m or (plan.launch and only_timed):
            return plan
        views = partial(self._buffers.first_rows, m)
        return replace(plan, run=lambda out, operands, space: plan.run(out[:, :m], views(operands), space))

    def watched(
        self,
        candidate: Candidate,
        action: Callable[[Plan], Result],
        m: int | None = None,
        only_timed: bool = False,
    ) -> Result | Rejection:
        """Runs `action` to its end on the device, with the blame for whatever happens on `candidate`."""
        # torch may load more of itself on a first call, and to call it hung would be to call it wrong.
        self._send(Running(candidate, self._limit_s + (Running.limit_s if candidate.solver == TORCH else 0)))
        self._verifier.look_at(None if m == self.problem.m else m)
        try:
            result: Result | Rejection = action(self._on_first_rows(candidate, m, only_timed))
        except Exception as error:
            result = Rejection(Reason.FAILED, first_line(error))
        self._verifier.look_at(None)
        self._device.finish()
        self._send(Running(None))
        return result

    def screen(self, candidate: Candidate) -> Trial:
        """Puts the candidate through the exact gate, and then times it cheaply."""
        if candidate.key not in self.known:
            self._verifier.load(self._verifier.gates[0])
            result = self.watched(candidate, partial(self._gate_and_time, candidate))
            if isinstance(result, Rejection):
                self._note(Trial(candidate, rejection=result))
            else:
                self._note(Trial(candidate, result))
                insort(self._ranked, (result, candidate.key))
            self._plans.pop((candidate.key, self.problem.m), None)  # most are never needed again
        return self.known[candidate.key]

    def require(self, anchor: Anchor | None) -> None:
        """Rejects from now on any plan that lacks the anchor's bits, or with no anchor, torch's."""
        self._bits = self._torch_bits
        if anchor:
            plan, others = self.plan(anchor.candidate, anchor.m), self._verifier.among_other_rows
            self._bits = lambda operands, m: others(operands, plan, anchor.m)[:, :m]
        self._wanted_output = self._bits(self._buffers.operands, self.problem.m)

    def exact_gate(self, cases: Iterable[Case]) -> Iterator[tuple[Case, Rejection]]:
        return self._remove_failures(list(cases), self._gate(self._verifier.gates[0]))

    def later_gates(
        self, cases: Iterable[Case], in_any_place: bool = False
    ) -> Iterator[tuple[Case, Rejection]]:
        """Runs the gates after the exact one, and yields each case that fails with its first rejection."""
        standing = list(cases)
        for gate in self._verifier.gates[1:] if standing else ():
            yield from self._remove_failures(standing, self._gate(gate))
        repeats = partial(self._verifier.check_repeats, operands=self._buffers.operands)
        yield from self._remove_failures(standing, repeats)
        standing = [case for case in standing if case[0].solver != TORCH]
        if in_any_place:
            yield from self._remove_failures(standing, self._check_places)
        if self._bits:
            yield from (
                (case, Rejection(Reason.DIFFERS)) for case in self._with_other_bits(self._bits, standing)
            )

    def promote(self, candidates: Iterable[Candidate]) -> None:
        """Puts the candidates that are not yet rejected through the later gates."""
        fresh = {
            each.key: each for each in candidates if each.key not in self._promoted and self.stands(each)
        }
        sets_the_bits = self._job.problem.batch_invariant and not self._job.anchor
        cases = [(each, self.problem.m) for each in fresh.values()]
        for (candidate, _), rejection in self.later_gates(cases, sets_the_bits):
            self._note(replace(self.known[candidate.key], rejection=rejection))
        self._promoted.update(fresh)

    def matches_torch(self, candidate: Candidate) -> bool:
        return not self._with_other_bits(self._torch_bits, [(candidate, self.problem.m)])

    def finalists(self, count: int, deadline: float) -> list[Trial]:
        """Up to `count` leaders that passed every gate. Past the deadline, any answer is enough."""
        while True:
            leaders = self.leaders(count)
            self.promote(trial.candidate for trial in leaders)
            passed = [trial for trial in leaders if self.stands(trial.candidate)]
            answered = passed or self.torch_would_do
            if len(passed) == len(leaders) or (answered and time.monotonic() > deadline):
                return passed

    def samplers(
        self, candidates: Iterable[Candidate], in_two_places: bool = False, m: int | None = None
    ) -> dict[str, Sampler]:
        """Precise timers, by key, for those that can be captured in a graph.

        With `in_two_places`, every other sample is taken on fresh operands that lie elsewhere in memory.
        """
        places = [self._buffers.operands]
        if in_two_places:
            self._verifier.draw(self._verifier.gates[-1])
            places.append(self._verifier.operands)
        rivals = {candidate.key: candidate for candidate in candidates}
        # A sampler keeps its workspace alive, so the workspace must not grow between them.
        sizes = (self.plan(each, m).workspace_bytes for each in rivals.values())
        self._verifier.workspace(max(sizes, default=0))
        samplers: dict[str, Sampler] = {}
        for key, candidate in rivals.items():
            capture = partial(self._sampler, places, self._screened_us(candidate))
            sampler = self.watched(candidate, capture, m, only_timed=True)
            if not isinstance(sampler, Rejection):
                samplers[key] = partial(self._sample, candidate, sampler, m)
            elif m is None:
                self._note(Trial(candidate, rejection=sampler))
        return samplers

    def host_costs(
        self, candidates: Sequence[Candidate], deadline: float, m: int | None = None
    ) -> dict[str, float]:
        """The host's microseconds for a call to each candidate, by solver."""
        plans = {each.solver: self.plan(each, m) for each in candidates}
        slowest_us = max(self._ranked[0][0], *map(self._screened_us, candidates))
        problem = self.problem.at(m or self.problem.m)
        self._verifier.make_room()
        operands = self._buffers.first_rows(problem.m, self._buffers.operands)
        return host_us(self._device, problem, operands, plans, slowest_us, deadline)

    def _screened_us(self, candidate: Candidate) -> float:
        return (self.known[candidate.key].time_us or 0) if candidate.key in self.known else 0

    def _gate_and_time(self, candidate: Candidate, plan: Plan) -> Rejection | float:
        if rejection := self._verifier.check(plan, self._verifier.gates[0]):
            return rejection
        expected = self._wanted_output
        if expected is not None and not self._verifier.gives(plan, self._buffers.operands, expected):
            return Rejection(Reason.DIFFERS)
        screen = partial(self._device.timer.screen, self._buffers.launcher(plan, self._buffers.operands))
        # One count for all, so that the timer's fixed cost weighs on all alike.
        launches = self._screen_launches or _launches_to_screen(screen(1))
        if candidate.solver != TORCH:  # which can be thousands of times slower than the rest
            self._screen_launches = launches
        first = screen(launches)
        if first > _LONG_US or any(first > _PROMISING * (best.time_us or 0) for best in self.leaders(1)):
            return first
        return median([first, screen(launches), screen(launches)])

    def _sampler(self, places: Sequence[Operands], time_us: float, plan: Plan) -> Sampler:
        buffers = self._buffers
        launches = round_up(min(_MOST_SAMPLE_LAUNCHES, ceil(_SAMPLE_US / self._ranked[0][0])), buffers.copies)
        if time_us > _OUTCLASSED * self._ranked[0][0]:
            launches = min(launches, ceil(_LONG_US / time_us))
        turns = cycle([self._new_sampler(buffers.launcher(plan, each), launches) for each in places])
        return lambda: next(turns)()

    def _sample(self, candidate: Candidate, sampler: Sampler, m: int | None) -> float:
        result = self.watched(candidate, lambda plan: sampler(), m, only_timed=True)
        if isinstance(result, Rejection):
            self._note(Trial(candidate, rejection=result))
            return float("inf")
        return result

    def _gate(self, gate: Gate) -> Callable[[Plan], Rejection | None]:
        self._verifier.load(gate)  # now, so that no candidate is blamed for it
        return partial(self._verifier.check, gate=gate)

    def _remove_failures(
        self, cases: list[Case], check: Callable[[Plan], Rejection | None]
    ) -> Iterator[tuple[Case, Rejection]]:
        """Removes the cases that fail the check, and yields each with its rejection."""
        tested, cases[:] = cases[:], []
        for case in tested:
            if rejection := self.watched(case[0], check, case[1]):
                yield case, rejection
            else:
                cases.append(case)

    def _check_places(self, plan: Plan) -> Rejection | None:
        verifier, operands = self._verifier, self._buffers.operands
        if verifier.gives(plan, operands, verifier.among_other_rows(operands, plan, self.problem.m)):
            return None
        return Rejection(Reason.DIFFERS, "a row's bits depend on its place")

    def _torch_bits(self, operands: Operands, m: int) -> torch.Tensor:
        return self._verifier.run(self._on_first_rows(TORCH_CANDIDATE, m), operands)[:, :m].clone()

    def _with_other_bits(self, bits: Bits, cases: Sequence[Case]) -> list[Case]:
        """The cases that do not give these bits on fresh data."""
        verifier, alike, others = self._verifier, list(cases), list[Case]()
        fewest = min((m for _, m in cases), default=1) * verifier.out.numel() // self.problem.m
        for _ in range(min(_MOST_DRAWS, ceil_div(_OUTPUTS_TO_MATCH, fewest))):
            if not alike:
                break
            verifier.draw(verifier.gates[-1])
            tested, alike = alike, []
            for m, group in groupby(tested, itemgetter(1)):
                expected = bits(verifier.operands, m)
                gives = partial(verifier.gives, operands=verifier.operands, expected=expected)
                for case in group:
                    (alike if self.watched(case[0], gives, m) is True else others).append(case)
        return others

    def _note(self, trial: Trial) -> None:
        self.known[trial.candidate.key] = trial
        self._send(trial)


def _launches_to_screen(time_us: float) -> int:
    """The launches in a screening sample: two or more if cheap, since one may hide the next one's start."""
    return min(_MOST_SCREEN_LAUNCHES, max(ceil(_SCREEN_US / time_us), 2 if time_us < _SAMPLE_US else 1))
