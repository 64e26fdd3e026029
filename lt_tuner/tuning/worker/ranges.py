"""Carries the leaders at a range's last M through all of its others, and cuts it into intervals."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from statistics import median

from lt_tuner.errors import UnsupportedError
from lt_tuner.problems.problem import Problem, ceil_div
from lt_tuner.store.record import TORCH, IntervalEvidence, Reason, Record, Rejection
from lt_tuner.tuning.messages import TORCH_CANDIDATE, Candidate
from lt_tuner.tuning.worker import race, summary
from lt_tuner.tuning.worker.evaluate import Case, Evaluator

# Each M has a short race, so a plan must lead torch by more than in a search's last one.
_GAIN_OVER_TORCH, _GAIN_OVER_IMPRECISE_TORCH = 1.02, 0.99
_GAIN_WORTH_AN_INTERVAL = 1.03
_LEADERS = 2
_ROUNDS = 5
_MOST_ALL_TIMED, _SAMPLES = 32, 16
_MOST_THROUGH_ALL_GATES = 128  # in a longer stretch, an M that is not timed takes only the exact one


def _untuned_picks(evaluator: Evaluator, problem: Problem) -> Iterator[Candidate]:
    """The candidates that would run untuned at a lower M, which the range must not be slower than."""
    rows = problem.rows
    for name, solver in evaluator.operation.solvers_for(evaluator.problem).items():
        with suppress(UnsupportedError):
            if config := solver.default(problem.at(rows[0]), evaluator.device):
                yield Candidate(name, config)
            # Where torch may not run, the heuristic's picks stand in for it.
            if solver.has_heuristic and not evaluator.torch_competes:
                for m in (rows[0], rows[len(rows) // 2]):
                    picks = solver.space(problem.at(m), evaluator.device).first_picks()
                    yield from (Candidate(name, pick) for pick in picks[:1])


class RangeSearch:
    def __init__(self, evaluator: Evaluator, problem: Problem, leaders: Sequence[Candidate]) -> None:
        self._evaluator, self._problem = evaluator, problem
        challengers = [*leaders[:_LEADERS], *_untuned_picks(evaluator, problem)]
        self._candidates = {each.key: each for each in (TORCH_CANDIDATE, *challengers)}
        self._rejections: dict[tuple[str, int], Rejection] = {}
        self._inexact: set[tuple[str, int]] = set()
        rows = problem.rows
        # An odd step meets every alignment of M.
        step = 1 if len(rows) <= _MOST_ALL_TIMED else ceil_div(len(rows), _SAMPLES) | 1
        self._timed = sorted({rows[0], *rows[::-step]})
        self._takes_all_gates = len(rows) <= _MOST_THROUGH_ALL_GATES or evaluator.requires_bits
        self._verified: set[tuple[str, int]] = set()
        self._times: dict[int, dict[str, float]] = {}

    def records(self, searched: Record, invariance_cost: float | None) -> list[Record]:
        """One record for each interval, made from the last M's. An M with no right candidate has none."""
        self._verify_rivals()
        for m in self._timed:
            runners = [each for key, each in self._candidates.items() if (key, m) not in self._inexact]
            times = race.race(self._evaluator.samplers(runners, m=m), _ROUNDS, _ROUNDS)
            self._times[m] = {key: median(samples) for key, samples in times.items()}
        decisions = self._decisions()
        while chosen := [
            (key, m) for m, (key, _) in decisions.items() if key and (key, m) not in self._verified
        ]:
            self._verify(chosen, self._takes_all_gates)
            decisions = self._decisions()
        return [
            self._record(searched, self._candidates[key], list(rows), invariance_cost)
            for (key, _), rows in groupby(self._problem.rows, decisions.__getitem__)
            if key
        ]

    def _verify_rivals(self) -> None:
        """Verifies every candidate wherever it is to be timed, and torch wherever that is cheap."""
        rows, rival = self._problem.rows, TORCH_CANDIDATE.key
        for key in self._candidates:
            # It has cost a worker, here or at some other M.
            if (trial := self._evaluator.known.get(key)) and trial.rejection and trial.rejection.is_fatal:
                self._rejections |= {(key, m): trial.rejection for m in rows}
                self._inexact |= {(key, m) for m in rows}
        cases = [(key, m) for m in self._timed for key in self._candidates]
        self._verify(cases + [(rival, m) for m in rows if len(rows) <= _MOST_THROUGH_ALL_GATES], True)
        # torch takes block scales at every fourth M, and would cut the range into as many intervals.
        refusals = [self._rejections.get((rival, m)) for m in rows]
        if refusal := next((each for each in refusals if each and each.reason == Reason.FAILED), None):
            self._rejections |= {(rival, m): refusal for m in rows if (rival, m) not in self._inexact}
            self._inexact |= {(rival, m) for m in rows}

    def _verify(self, cases: Sequence[tuple[str, int]], all_gates: bool) -> None:
        def standing() -> list[Case]:
            return [
                (self._candidates[key], m)
                for key, m in dict.fromkeys(cases)
                if (key, m) not in self._rejections
            ]

        self._inexact |= self._reject(self._evaluator.exact_gate(standing()))
        if all_gates:
            self._reject(self._evaluator.later_gates(standing()))
        self._verified.update(cases)

    def _reject(self, failures: Iterable[tuple[Case, Rejection]]) -> set[tuple[str, int]]:
        found = {(candidate.key, m): rejection for (candidate, m), rejection in failures}
        self._rejections |= found
        return set(found)

    def _decisions(self) -> Mapping[int, tuple[str | None, str]]:
        """Returns the winner at each M, and the verdict on torch."""
        decisions, holder = {}, None
        for m in reversed(self._problem.rows):
            holder = self._choose(m, holder)
            decisions[m] = holder, summary.verdict(self._rejection(TORCH_CANDIDATE.key, m))
        return decisions

    def _rejection(self, key: str, m: int) -> Rejection | None:
        """Returns why the candidate failed at `m`. Where not all gates ran, one that failed nearby counts."""
        nearby = () if self._takes_all_gates else self._neighbours(m)
        return next(filter(None, (self._rejections.get((key, each)) for each in (m, *nearby))), None)

    def _neighbours(self, m: int) -> list[int]:
        """Returns `m` if it was timed, or else the nearest timed M on each side. The higher comes last."""
        at = bisect_left(self._timed, m)
        return self._timed[at - (self._timed[at] != m) : at + 1]

    def _around(self, m: int) -> list[dict[str, float]]:
        return [self._times[each] for each in self._neighbours(m)]

    def _choose(self, m: int, holder: str | None) -> str | None:
        around, rival = self._around(m), TORCH_CANDIDATE.key
        timed = {key: time for key, time in around[-1].items() if all(key in each for each in around)}
        allowed = {key: time for key, time in timed.items() if key != rival and not self._rejection(key, m)}
        if rival in timed and (rival, m) not in self._inexact and self._evaluator.torch_competes:
            needed = _GAIN_OVER_IMPRECISE_TORCH if self._rejection(rival, m) else _GAIN_OVER_TORCH
            allowed = {
                key: time
                for key, time in allowed.items()
                if all(each[rival] > needed * each[key] for each in around)
            }
            if not allowed or not self._rejection(rival, m):
                allowed[rival] = timed[rival]
        if holder in allowed and allowed[holder] <= _GAIN_WORTH_AN_INTERVAL * min(allowed.values()):
            return holder
        return min(allowed, key=allowed.__getitem__, default=None)

    def _record(
        self, searched: Record, winner: Candidate, rows: Sequence[int], invariance_cost: float | None
    ) -> Record:
        last, rival = self._problem.at(rows[-1]), TORCH_CANDIDATE.key
        rejection, times = self._rejection(rival, last.m), self._around(last.m)[-1]
        torch_us = times.get(rival) if (rival, last.m) not in self._inexact else None
        gains = [each[rival] / each[winner.key] for m in rows for each in self._around(m) if rival in each]
        host_us = self._evaluator.host_costs([winner, TORCH_CANDIDATE] if torch_us else [winner], 0.0, last.m)
        precise = not self._rejection(winner.key, last.m)
        return searched.model_copy(
            update={
                "problem": self._problem.between(rows[0], last.m),
                "solver": winner.solver,
                "solver_version": searched.effort.solvers[winner.solver],
                "config": winner.config,
                "summary": self._evaluator.plan(winner, last.m).summary,
                "time_us": summary.rounded(times[winner.key]),
                "host_us": host_us[winner.solver],
                "gain": torch_us and summary.rounded(torch_us / times[winner.key]),
                "workspace_bytes": max(self._evaluator.plan(winner, m).workspace_bytes for m in rows),
                "flop": self._evaluator.operation.flop(last),
                "bytes_moved": self._evaluator.operation.bytes_moved(last),
                "gates": self._evaluator.gate_names[: None if precise else 1],
                "matches_torch": winner.solver == TORCH or searched.effort.match_torch,
                "torch": summary.rival(rejection, torch_us, host_us.get(TORCH)),
                "heuristic": None,
                "interval": IntervalEvidence(
                    searched_at=searched.problem.m,
                    timed=sum(m in self._times for m in rows),
                    lowest_gain=summary.rounded(min(gains)) if gains else None,
                    invariance_cost=invariance_cost,
                ),
            }
        )
