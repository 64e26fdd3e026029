"""One problem's search, from its first candidates to the last race."""

import time
from statistics import median

from lt_tuner.errors import LtTunerError, UnsupportedError
from lt_tuner.problems import Problem
from lt_tuner.solvers.base import Space
from lt_tuner.store.record import TORCH, Reason, Record, Rejection, Rival
from lt_tuner.tuning.messages import (
    TORCH_CANDIDATE,
    Anchor,
    Candidate,
    Done,
    FreshnessQuery,
    Job,
    Send,
    Trial,
)
from lt_tuner.tuning.worker import race, summary
from lt_tuner.tuning.worker.calibration import calibrated, has_drifted
from lt_tuner.tuning.worker.device import Device
from lt_tuner.tuning.worker.evaluate import Evaluator
from lt_tuner.tuning.worker.explore import Explorer
from lt_tuner.tuning.worker.ranges import RangeSearch

# The gain that a challenger must be sure of, to replace torch and to replace a stored winner.
GAIN_OVER_TORCH = 1.01
GAIN_OVER_STORED = 1.03

_EXPLORING_ROUNDS = 3
_FINALS_SHARE = 0.15
_MOST_FINALS_S = 3.0
_OVERTIME_S = 10.0
_FINALISTS = 32
_FINALIST_LAG = 1.2
_HEATS = ((10, 3, 7), (3, 3, 15), (1, 5, 41))  # how many go through; the least and the most rounds
_LAST_RACE_ROUNDS = (9, 101)

Times = dict[str, list[float]]


def run_job(job: Job, device: Device, send: Send) -> Done:
    """Searches the job's problem, or raises an LtTunerError that says why it cannot be tuned."""
    # Now, while the memory that they take is free.
    device.probe.read_gb_s()
    device.probe.tflop_s(device.operations[job.problem.op].arithmetic(job.point))
    return _Search(job, device, send).run()


def answer_query(query: FreshnessQuery, device: Device) -> Done:
    def versions(record: Record) -> dict[str, str]:
        problem = record.problem
        return _versions(problem.at(record.interval.searched_at if record.interval else problem.m), device)

    records = () if query.options.force else query.records
    meeting = (record for record in records if summary.meets(record, query.options, versions(record)))
    return Done(tuple(meeting), "skipped")


def _versions(problem: Problem, device: Device) -> dict[str, str]:
    solvers = device.operations[problem.op].solvers_for(problem)
    return {name: solver.version for name, solver in solvers.items()}


class _Search:
    def __init__(self, job: Job, device: Device, send: Send) -> None:
        self._job, self._device, self._started = job, device, time.monotonic() - job.spent_s
        self._versions = _versions(job.point, device)
        self._operation = device.operations[job.problem.op]
        self._deadline = self._started + job.options.budget_s
        self._evaluator = Evaluator(job, device, send)
        self._spaces: dict[str, Space] = {}
        self._refusals: dict[str, str] = {}
        for name, solver in self._operation.solvers_for(job.point).items():
            try:
                self._spaces[name] = solver.space(job.point, device.torch_device)
            except UnsupportedError as refusal:
                self._refusals[name] = str(refusal)
        stored = job.stored
        current = stored is not None and self._operation.solver_of(stored)
        self._incumbent = Candidate(stored.solver, stored.config) if stored and current else None
        self._heuristic: Candidate | None = None
        self._previous_winners = list(map(self._carried_over, job.older))
        nearest = self._previous_winners[:1]
        self._previous = next((each.candidate for each in nearest if not each.rejection), None)

    def run(self) -> Done:
        promotion_s = self._try_first_candidates()
        # The finals need two more passes through the gates, besides their races.
        finals_s = min(_FINALS_SHARE * self._job.options.budget_s, _MOST_FINALS_S) + 2 * promotion_s
        exhausted = self._explore(self._deadline - finals_s, promotion_s)
        leaders = self._heats(self._deadline_at_share(0.6))
        challenger = next(iter(leaders), None)
        times = self._last_race(challenger)
        winner = self._winner(challenger, times)
        record = self._record(winner, times, exhausted)
        if self._job.problem.first_m:
            return self._tune_range(record, winner, leaders, times)
        stored, (record,) = self._job.stored, self._finished([record])
        if (
            stored
            and summary.same_decision(stored, record)
            and not has_drifted(stored, record)
            and summary.meets(stored, self._job.options, self._versions)
        ):
            return Done((stored,), "kept")
        return Done((record,), "tuned", change=self._describe_old_winner(winner, times))

    def _tune_range(self, record: Record, winner: Candidate, leaders: list[Candidate], times: Times) -> Done:
        job, anchor, cost = self._job, self._job.anchor, None
        if job.problem.batch_invariant:
            anchor = anchor or Anchor(winner, job.problem.m)
            self._evaluator.require(anchor)
            cost = summary.rounded(max(race.gain(times[winner.key], each) for each in times.values()))
        records = RangeSearch(self._evaluator, job.problem, leaders).records(record, cost)
        return Done(self._finished(records), "tuned", anchor)

    def _finished(self, records: list[Record]) -> tuple[Record, ...]:
        """The records with their calibrations, and with the search's time and memory."""
        records = [calibrated(self._evaluator, self._device.probe, each) for each in records]
        spent = {
            "seconds": round(time.monotonic() - self._started, 2),
            "peak_bytes": self._device.peak_bytes(),
        }
        return tuple(
            each.model_copy(update={"effort": each.effort.model_copy(update=spent)}) for each in records
        )

    def _try_first_candidates(self) -> float:
        """Tries torch, earlier winners and first picks. Returns the seconds that their later gates took."""
        evaluator = self._evaluator
        evaluator.screen(TORCH_CANDIDATE)
        if self._job.options.match_torch:
            if not evaluator.is_timed(TORCH_CANDIDATE):
                raise UnsupportedError(f"no correct plan can match torch, which is {self._torch_failure()}")
            evaluator.require(None)
        first = [self._incumbent] if self._incumbent else []
        first += [each.candidate for each in self._previous_winners if not each.rejection]
        first += [seed for seed in self._job.seeds if seed.solver in self._spaces]
        for name, space in self._spaces.items():
            picks = [Candidate(name, config) for config in space.first_picks()]
            if picks and (solver := self._operation.solvers[name]).has_heuristic:
                self._heuristic = picks[0]
                # However short the budget, a search must not end below what runs untuned.
                if untuned := solver.default(self._job.point, evaluator.device):
                    picks.append(Candidate(name, untuned))
            first += picks
        for candidate in first:
            evaluator.screen(candidate)
        started = time.monotonic()
        if anchor := self._job.anchor:
            # Only now, so that the others have a time, from which invariance's cost is known.
            evaluator.screen(anchor.candidate)
            evaluator.require(anchor)
            evaluator.promote([*first, anchor.candidate])
        evaluator.promote(filter(None, (TORCH_CANDIDATE, self._incumbent, self._previous, self._heuristic)))
        return time.monotonic() - started

    def _explore(self, deadline: float, promotion_s: float) -> bool:
        """Tries configs until the deadline, and returns whether it tried them all."""
        if not self._job.explore:
            return False
        explorer = Explorer(self._evaluator, self._spaces)
        for rounds_left in range(_EXPLORING_ROUNDS, 0, -1):
            now = time.monotonic()
            explorer.run_until(now + (deadline - now) / rounds_left)
            # Weed out imprecise leaders, so that the next round does not refine around them.
            if rounds_left > 1 and time.monotonic() + 6 * promotion_s < deadline:
                self._evaluator.finalists(_FINALISTS // 2, time.monotonic() + 2 * promotion_s)
        overtime = time.monotonic() + _OVERTIME_S
        while not (explorer.exhausted or self._has_an_answer() or time.monotonic() > overtime):
            explorer.run_until(time.monotonic() + 0.1)
        return explorer.exhausted

    def _has_an_answer(self) -> bool:
        return self._evaluator.torch_would_do or bool(self._evaluator.finalists(1, 0.0))

    def _heats(self, deadline: float) -> list[Candidate]:
        """The fastest finalists in order, by races that narrow the field."""
        finalists = self._evaluator.finalists(_FINALISTS, self._deadline_at_share(0.3))
        cutoff = _FINALIST_LAG * min((trial.time_us or 0 for trial in finalists), default=0)
        samplers = self._evaluator.samplers(
            trial.candidate for trial in finalists if (trial.time_us or 0) <= cutoff
        )
        order = list(samplers)
        for heat, (through, least, most) in enumerate(_HEATS):
            if len(samplers) > through:
                now = time.monotonic()
                times = race.race(samplers, least, most, now + (deadline - now) / (len(_HEATS) - heat))
                order = race.ranking(times)
                samplers = {key: samplers[key] for key in order[:through]}
        return [self._evaluator.known[key].candidate for key in order]

    def _last_race(self, challenger: Candidate | None) -> Times:
        """Races the rivals in two places in memory, since the best of thousands may owe its lead to one."""
        rivals = [TORCH_CANDIDATE, challenger, self._incumbent, self._heuristic, self._fastest_variant()]
        rivals.append(self._previous)
        timed = [each for each in rivals if each and self._evaluator.is_timed(each)]
        samplers = self._evaluator.samplers(timed, in_two_places=True)
        return race.race(samplers, *_LAST_RACE_ROUNDS, self._deadline_at_share(0.6))

    def _fastest_variant(self) -> Candidate | None:
        """The fastest candidate that only batch invariance rules out."""
        trials = self._evaluator.known.values() if self._job.problem.batch_invariant else ()
        others = [t for t in trials if t.time_us and t.rejection and t.rejection.reason == Reason.DIFFERS]
        return min(others, key=lambda trial: trial.time_us or 0).candidate if others else None

    def _winner(self, challenger: Candidate | None, times: Times) -> Candidate:
        """The stored winner, or else torch, unless another candidate surely beats it."""
        holder: Candidate | None = None
        torch_competes = self._evaluator.torch_competes or (self._evaluator.torch_would_do and not challenger)
        for candidate in (self._incumbent, TORCH_CANDIDATE, self._previous, challenger):
            if candidate == TORCH_CANDIDATE and not torch_competes:
                continue
            if candidate and self._evaluator.stands(candidate):
                needed = GAIN_OVER_STORED if holder == self._incumbent else GAIN_OVER_TORCH
                if holder is None or race.assured_gain(times[holder.key], times[candidate.key]) > needed:
                    holder = candidate
        # A torch that is only less precise loses a tie, but nobody is made slower for the sake of it.
        imprecise = self._evaluator.is_timed(TORCH_CANDIDATE) and not self._evaluator.stands(TORCH_CANDIDATE)
        if (
            imprecise
            and torch_competes
            and (not holder or race.gain(times[holder.key], times[TORCH_CANDIDATE.key]) > GAIN_OVER_TORCH)
        ):
            return TORCH_CANDIDATE
        if holder:
            return holder
        if self._job.problem.batch_invariant and self._evaluator.is_timed(TORCH_CANDIDATE):
            raise UnsupportedError("no plan gives a row the same bits at every M and in every place")
        rejected = [f"all {len(self._evaluator.known)} candidates were rejected"]
        causes = rejected if len(self._spaces) > 1 or not self._refusals else self._refusals.values()
        raise UnsupportedError(f"{'; '.join(causes)}; torch is {self._torch_failure()}")

    def _record(self, winner: Candidate, times: Times, exhausted: bool) -> Record:
        evaluator, problem = self._evaluator, self._job.point
        raced = evaluator.is_timed(TORCH_CANDIDATE)
        rivals = [winner, TORCH_CANDIDATE] if raced else [winner]
        host_us = evaluator.host_costs(rivals, self._deadline_at_share(0.3))
        return Record(
            problem=problem,
            solver=winner.solver,
            solver_version=self._versions[winner.solver],
            config=winner.config,
            summary=evaluator.plan(winner).summary,
            time_us=summary.rounded(median(times[winner.key])),
            host_us=host_us[winner.solver],
            gain=summary.rounded(race.gain(times[TORCH_CANDIDATE.key], times[winner.key])) if raced else None,
            after_kernel=True,
            workspace_bytes=evaluator.plan(winner).workspace_bytes,
            flop=self._operation.flop(problem),
            bytes_moved=self._operation.bytes_moved(problem),
            gates=evaluator.gate_names if evaluator.stands(winner) else evaluator.gate_names[:1],
            matches_torch=raced and self._matches_torch(winner),
            torch=self._rival(TORCH_CANDIDATE, times, host_us.get(TORCH)),
            heuristic=self._heuristic_rival(times),
            effort=summary.effort(self._job, self._versions, exhausted),
        )

    def _matches_torch(self, winner: Candidate) -> bool:
        is_certain = self._job.options.match_torch or winner == TORCH_CANDIDATE
        return is_certain or self._evaluator.matches_torch(winner)

    def _carried_over(self, old: Candidate) -> Trial:
        """An earlier winner carried over to this library, or the reason that it cannot be."""
        try:
            if old.solver not in self._versions:
                raise UnsupportedError(f"there is no {old.solver} solver for it")
            solver = self._operation.solvers[old.solver]
            config = solver.carried_over(self._job.point, old.config, self._evaluator.device)
            return Trial(Candidate(old.solver, config))
        except LtTunerError as error:
            return Trial(old, rejection=Rejection(Reason.FAILED, str(error)))

    def _describe_old_winner(self, winner: Candidate, times: Times) -> str:
        if not self._previous_winners:
            return ""
        if gone := (old := self._previous_winners[0]).rejection:
            return f"the old plan is gone: {gone.detail}"
        if old.candidate == winner:
            return "same plan"
        if rejection := self._evaluator.known[old.candidate.key].rejection:
            return f"the old plan is rejected: {rejection}"
        return f"new plan; the old one now takes {median(times[old.candidate.key]):.1f}"

    def _heuristic_rival(self, times: Times) -> Rival | None:
        for name, refusal in self._refusals.items():
            if self._operation.solvers[name].has_heuristic:
                return Rival(verdict="unavailable", detail=refusal)
        return self._rival(self._heuristic, times) if self._heuristic else None

    def _rival(self, candidate: Candidate, times: Times, host_us: float | None = None) -> Rival:
        time_us = median(times[candidate.key]) if self._evaluator.is_timed(candidate) else None
        return summary.rival(self._evaluator.known[candidate.key].rejection, time_us, host_us)

    def _torch_failure(self) -> str:
        rejection = self._evaluator.known[TORCH_CANDIDATE.key].rejection
        assert rejection is not None
        return f"{summary.verdict(rejection)} here ({rejection.detail or rejection.reason})"

    def _deadline_at_share(self, share: float) -> float:
        now = time.monotonic()
        return now + share * (self._deadline - now)
