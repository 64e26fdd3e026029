"""Decides which candidate to try next."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from lt_tuner.solvers.base import Configs, Space
from lt_tuner.tuning.messages import Candidate
from lt_tuner.tuning.worker.evaluate import Evaluator

_LEADERS_TO_REFINE = 12
_REFINING_SHARE = 0.4
# A family whose best is 20% off the lead gets a third of the leader's time; one at twice, a sixty-fourth.
_NEGLECT = 6
_UNTIMED_LAG = 2.0
_LEAST_STEP_S = 1e-3
_GRACE_STEPS = 20  # in which a family may look for its first config, whatever they cost


@dataclass
class _Stream:
    solver: str
    configs: Configs
    spent_s: float = 0.0
    steps: int = 0
    best_us: float | None = None
    finished: bool = False


class Explorer:
    """Shares time between walking each family in its solver's order and refining around the leaders."""

    def __init__(self, evaluator: Evaluator, spaces: Mapping[str, Space]) -> None:
        self._evaluator, self._spaces = evaluator, spaces
        self._families = [
            _Stream(name, family) for name, space in spaces.items() for family in space.families()
        ]
        self._around: dict[str, _Stream] = {}
        self.exhausted = False
        self._walking_s = self._refining_s = 0.0

    def run_until(self, deadline: float) -> None:
        while not self.exhausted and time.monotonic() < deadline:
            family, around = self._next_family(), self._next_leader()
            refining_is_due = self._refining_s < _REFINING_SHARE * (self._refining_s + self._walking_s)
            if around and (refining_is_due or not family):
                self._refining_s += self._step(around)
            elif family:
                self._walking_s += self._step(family)
            else:
                self.exhausted = True

    def _step(self, stream: _Stream) -> float:
        started, starting = time.monotonic(), stream.best_us is None
        try:
            config = next(stream.configs)
        except StopIteration:
            stream.finished = True
        else:
            trial = None if config is None else self._evaluator.screen(Candidate(stream.solver, config))
            if trial and (time_us := trial.time_us):
                stream.best_us = min(time_us, stream.best_us or time_us)
                stream.spent_s = max(stream.spent_s, time_us * 1e-6, _LEAST_STEP_S)
        seconds = time.monotonic() - started
        stream.steps += 1
        if stream.steps > _GRACE_STEPS or not starting:
            stream.spent_s += seconds
        return seconds

    def _next_family(self) -> _Stream | None:
        lead_us = next((trial.time_us for trial in self._evaluator.leaders(1)), None)

        def claim(family: _Stream) -> float:
            lag = family.best_us / lead_us if family.best_us and lead_us else _UNTIMED_LAG
            return float(family.spent_s * lag**_NEGLECT)

        return min((family for family in self._families if not family.finished), key=claim, default=None)

    def _next_leader(self) -> _Stream | None:
        for trial in self._evaluator.leaders(_LEADERS_TO_REFINE):
            leader = trial.candidate
            if leader.key not in self._around:
                space = self._spaces.get(leader.solver, Space())
                self._around[leader.key] = _Stream(leader.solver, space.neighbours(leader.config))
            if not self._around[leader.key].finished:
                return self._around[leader.key]
        return None
