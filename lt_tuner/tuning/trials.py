"""Builds, verifies and times one problem's candidates, and keeps the parent told of each."""

import json
import time
from bisect import insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, groupby
from math import ceil
from operator import itemgetter
from statistics import median
from typing import TypeVar

import torch

from lt_tuner.cuda.driver import setting_up
from lt_tuner.errors import first_line
from lt_tuner.problems.problem import ceil_div, round_up
from lt_tuner.solvers.base import Operands, Plan
from lt_tuner.store.record import TORCH
from lt_tuner.tuning.bench import Bench
from lt_tuner.tuning.bits import among_other_rows
from lt_tuner.tuning.host_cost import host_costs
from lt_tuner.tuning.messages import Anchor, Candidate, Job, Message, Reason, Rejection, Running, Trial
from lt_tuner.tuning.rig import Rig
from lt_tuner.tuning.summary import rounded
from lt_tuner.tuning.timing import Sampler
from lt_tuner.tuning.verify import Verifier

TORCH_CANDIDATE = Candidate(TORCH, {})

_SCREEN_US = 100
_MOST_SCREEN_LAUNCHES = 12
_PROMISING = 1.06
_SAMPLE_US = 500
_MOST_SAMPLE_LAUNCHES = 128
_OUTCLASSED = 8  # times the leader's time, beyond which a rough figure will do
_LONG_US = 10_000
_IDLE_LIMIT_S = 600.0
_SLOWEST_FLOP_PER_S = 1e11
# Another order of summation changes about one 16-bit output in a thousand.
_OUTPUTS_TO_MATCH = 2**17
_MOST_MATCH_DRAWS = 32

Result = TypeVar("Result")

# (operands, M) -> the output that a plan must give, bit for bit.
Bits = Callable[[Operands, int], torch.Tensor]


class Trials:
    def __init__(self, job: Job, rig: Rig, send: Callable[[Message], None]) -> None:
        self._job, self._rig, self._send = job, rig, send
        self._operation = rig.operations[job.problem.op]
        self._bench = Bench(job.point, self._operation, rig)
        self.verifier = Verifier(self._bench)
        self._limit_s = job.ask.hang_s + self._operation.flop(job.problem) / _SLOWEST_FLOP_PER_S
        self._plans: dict[tuple[str, int], Plan] = {}
        self._promoted: set[str] = set()
        self.bits: Bits | None = None
        self._wanted_output: torch.Tensor | None = None
        self._screen_launches = 0
        self.known = job.trials
        self._ranked = sorted((trial.time_us, key) for key, trial in self.known.items() if trial.time_us)

    @property
    def gate_names(self) -> list[str]:
        return [*(gate.name for gate in self.verifier.gates), "repeat"]

    @property
    def torch_would_do(self) -> bool:
        """Which algorithm torch picks at each M is not ours to fix, so it is never batch-invariant."""
        return self.is_timed(TORCH_CANDIDATE) and not self._job.problem.batch_invariant

    def stands(self, candidate: Candidate) -> bool:
        trial = self.known.get(candidate.key)
        return trial is not None and trial.rejection is None

    def is_timed(self, candidate: Candidate) -> bool:
        """Whether it passed the exact gate and still runs, even if a later gate rejected it."""
        trial = self.known.get(candidate.key)
        return trial is not None and trial.time_us is not None

    def leaders(self, count: int) -> list[Trial]:
        """The fastest that stand, torch aside."""
        leaders = []
        for _, key in self._ranked:
            trial = self.known[key]
            if trial.rejection is None and trial.candidate.solver != TORCH:
                leaders.append(trial)
                if len(leaders) == count:
                    break
        return leaders

    def plan(self, candidate: Candidate, m: int | None = None) -> Plan:
        """For the job's own M, or another."""
        problem = self._job.problem.at(m or self._job.problem.m)
        if (key := (candidate.key, problem.m)) not in self._plans:
            # Through JSON, so that what is verified is what a cache file will rebuild.
            config = json.loads(json.dumps(candidate.config))
            with setting_up(self._rig.device):
                solver = self._operation.solvers[candidate.solver]
                self._plans[key] = solver.build(problem, config, self._rig.device)
        return self._plans[key]

    def screen(self, candidate: Candidate) -> Trial:
        """The exact gate, and then a cheap timing."""
        if candidate.key not in self.known:
            self.verifier.load(self.verifier.gates[0])
            result = self.watched(candidate, partial(self._gate_and_time, candidate))
            if isinstance(result, Rejection):
                self._note(Trial(candidate, rejection=result))
            else:
                self._note(Trial(candidate, result))
                insort(self._ranked, (result, candidate.key))
            self._plans.pop((candidate.key, self._job.problem.m), None)  # most are never needed again
        return self.known[candidate.key]

    def torch_bits(self, operands: Operands, m: int) -> torch.Tensor:
        return self.verifier.run(self._on_first_rows(TORCH_CANDIDATE, m), operands)[:, :m].clone()

    def bits_of(self, anchor: Anchor) -> Bits:
        plan, point = self.plan(anchor.candidate, anchor.m), self._job.point
        return lambda operands, m: among_other_rows(self._operation, point, operands, plan, anchor.m)[:, :m]

    def require(self, bits: Bits) -> None:
        """From now on, only what gives these on the timed operands passes the screen."""
        self.bits, self._wanted_output = bits, bits(self._bench.timed_operands, self._job.problem.m)

    def promote(self, candidates: Iterable[Candidate]) -> None:
        """Puts those that stand through every gate that finalists take."""
        fresh = {
            each.key: each for each in candidates if each.key not in self._promoted and self.stands(each)
        }
        if not fresh:
            return
        for gate in self.verifier.gates[1:]:
            self.verifier.load(gate)
            self._sift(fresh.values(), partial(self.verifier.check, gate=gate))
        self._sift(fresh.values(), self.verifier.check_repeats)
        if self._job.problem.batch_invariant and not self._job.anchor:
            self._sift((each for each in fresh.values() if each.solver != TORCH), self._check_places)
        if self.bits:
            standing = [each for each in fresh.values() if self.stands(each) and each.solver != TORCH]
            for candidate, _ in self.unlike(self.bits, [(each, self._job.problem.m) for each in standing]):
                self._reject(candidate, Rejection(Reason.DIFFERS))
        self._promoted.update(fresh)

    def finalists(self, count: int, deadline: float) -> list[Trial]:
        """Up to `count` leaders that passed every gate. Past the deadline, any answer is enough."""
        while True:
            leaders = self.leaders(count)
            self.promote(trial.candidate for trial in leaders)
            passed = [trial for trial in leaders if self.stands(trial.candidate)]
            answered = passed or self.torch_would_do
            if len(passed) == len(leaders) or (answered and time.monotonic() > deadline):
                return passed

    def unlike(self, bits: Bits, cases: Sequence[tuple[Candidate, int]]) -> list[tuple[Candidate, int]]:
        """Those candidates, each at its M, that give other bits on fresh random data."""
        verifier, alike = self.verifier, list(cases)
        fewest = min((m for _, m in cases), default=1) * self._bench.out.numel() // self._job.problem.m
        unlike: list[tuple[Candidate, int]] = []
        for _ in range(min(_MOST_MATCH_DRAWS, ceil_div(_OUTPUTS_TO_MATCH, fewest))):
            if not alike:
                break
            verifier.draw(verifier.gates[-1])
            tested, alike = alike, []
            for m, group in groupby(tested, itemgetter(1)):
                gives = partial(
                    verifier.gives, operands=verifier.operands, expected=bits(verifier.operands, m)
                )
                for case in group:
                    (alike if self.watched(case[0], gives, m) is True else unlike).append(case)
        return unlike

    def samplers(
        self, candidates: Iterable[Candidate], in_two_places: bool = False, m: int | None = None
    ) -> dict[str, Sampler]:
        """Precise timers, by key, for those that can be captured in a graph.

        With `in_two_places`, every other sample is taken on fresh operands that lie elsewhere in memory.
        """
        places = [self._bench.timed_operands]
        if in_two_places:
            self.verifier.draw(self.verifier.gates[-1])
            places.append(self.verifier.operands)
        rivals = {candidate.key: candidate for candidate in candidates}
        # A sampler keeps its workspace alive, so the workspace must not grow between them.
        self._bench.workspace(
            max((self.plan(each, m).workspace_bytes for each in rivals.values()), default=0)
        )
        samplers: dict[str, Sampler] = {}
        for key, candidate in rivals.items():
            sampler = self.watched(candidate, partial(self._sampler, places, self._screened_us(candidate)), m)
            if not isinstance(sampler, Rejection):
                samplers[key] = partial(self._sample, candidate, sampler, m)
            elif m is None:
                self._note(Trial(candidate, rejection=sampler))
        return samplers

    def host_costs(
        self, candidates: Sequence[Candidate], deadline: float, m: int | None = None
    ) -> dict[str, float]:
        """By solver."""
        plans = {each.solver: self.plan(each, m) for each in candidates}
        slowest_us = max(self._ranked[0][0], *map(self._screened_us, candidates))
        self.verifier.make_room()
        costs = host_costs(self._bench, self._rig.timer, plans, slowest_us, deadline, m)
        return {solver: rounded(cost) for solver, cost in costs.items()}

    def watched(
        self, candidate: Candidate, action: Callable[[Plan], Result], m: int | None = None
    ) -> Result | Rejection:
        """Runs `action` to its end on the device, with the blame for whatever happens on `candidate`.

        With `m`, the plan and the verifier take only so many of the operands' rows.
        """
        # torch may load more of itself on a first call, and to call it hung would be to call it wrong.
        self._send(Running(candidate, self._limit_s + (_IDLE_LIMIT_S if candidate.solver == TORCH else 0)))
        self.verifier.look_at(m)
        try:
            result: Result | Rejection = action(self._on_first_rows(candidate, m))
        except Exception as error:
            result = Rejection(Reason.FAILED, first_line(error))
        self.verifier.look_at(None)
        self._rig.finish()
        self._send(Running(None, _IDLE_LIMIT_S))
        return result

    def _on_first_rows(self, candidate: Candidate, m: int | None) -> Plan:
        plan = self.plan(candidate, m)
        if m in (None, self._job.problem.m) or plan.launch:  # which sees only addresses
            return plan
        views = partial(self._bench.first_rows, m or 0)
        return replace(plan, run=lambda out, operands, space: plan.run(out[:, :m], views(operands), space))

    def _screened_us(self, candidate: Candidate) -> float:
        return (self.known[candidate.key].time_us or 0) if candidate.key in self.known else 0

    def _gate_and_time(self, candidate: Candidate, plan: Plan) -> Rejection | float:
        if rejection := self.verifier.check(plan, self.verifier.gates[0]):
            return rejection
        expected = self._wanted_output
        if expected is not None and not self.verifier.gives(plan, self._bench.timed_operands, expected):
            return Rejection(Reason.DIFFERS)
        screen = partial(self._rig.timer.screen, self._bench.launcher(plan, self._bench.timed_operands))
        # One count for all, so that the timer's fixed cost weighs on all alike.
        launches = self._screen_launches or _launches_to_screen(screen(1))
        if candidate.solver != TORCH:  # which can be thousands of times slower than the rest
            self._screen_launches = launches
        first = screen(launches)
        if first > _LONG_US or any(first > _PROMISING * (best.time_us or 0) for best in self.leaders(1)):
            return first
        return median([first, screen(launches), screen(launches)])

    def _sampler(self, places: Sequence[Operands], time_us: float, plan: Plan) -> Sampler:
        bench = self._bench
        launches = round_up(min(_MOST_SAMPLE_LAUNCHES, ceil(_SAMPLE_US / self._ranked[0][0])), bench.copies)
        if time_us > _OUTCLASSED * self._ranked[0][0]:
            launches = min(launches, ceil(_LONG_US / time_us))
        turns = cycle([self._rig.timer.sampler(bench.launcher(plan, each), launches) for each in places])
        return lambda: next(turns)()

    def _sample(self, candidate: Candidate, sampler: Sampler, m: int | None) -> float:
        result = self.watched(candidate, lambda plan: sampler(), m)
        if isinstance(result, Rejection):
            self._note(Trial(candidate, rejection=result))
            return float("inf")
        return result

    def _check_places(self, plan: Plan) -> Rejection | None:
        point, operands = self._job.point, self._bench.timed_operands
        if self.verifier.gives(
            plan, operands, among_other_rows(self._operation, point, operands, plan, point.m)
        ):
            return None
        return Rejection(Reason.DIFFERS, "a row's bits depend on its place")

    def _sift(self, candidates: Iterable[Candidate], check: Callable[[Plan], Rejection | None]) -> None:
        for candidate in candidates:
            if self.stands(candidate) and (rejection := self.watched(candidate, check)):
                self._reject(candidate, rejection)

    def _reject(self, candidate: Candidate, rejection: Rejection) -> None:
        self._note(replace(self.known[candidate.key], rejection=rejection))

    def _note(self, trial: Trial) -> None:
        self.known[trial.candidate.key] = trial
        self._send(trial)


def _launches_to_screen(time_us: float) -> int:
    """Two where that is affordable, since kernels differ in how much of their start the last one hides."""
    return min(_MOST_SCREEN_LAUNCHES, max(ceil(_SCREEN_US / time_us), 2 if time_us < _SAMPLE_US else 1))
