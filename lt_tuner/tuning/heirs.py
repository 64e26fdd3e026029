"""An older cache's winners, rebuilt for this library, and what a search makes of them."""

from collections.abc import Mapping, Sequence
from statistics import median

import torch

from lt_tuner.errors import LtTunerError
from lt_tuner.ops.base import Operation
from lt_tuner.tuning.messages import Candidate, Job, Trial


class Heirs:
    def __init__(self, job: Job, operation: Operation, device: torch.device) -> None:
        solvers = operation.solvers_for(job.point)
        self._rebuilt: list[Candidate | str] = []  # or why it could not be
        for old in job.older:
            if old.solver not in solvers:
                self._rebuilt.append(f"there is no {old.solver} solver for it")
                continue
            try:
                config = solvers[old.solver].carried_over(job.point, old.config, device)
            except LtTunerError as error:
                self._rebuilt.append(str(error))
            else:
                self._rebuilt.append(Candidate(old.solver, config))
        self.candidates = [each for each in self._rebuilt if isinstance(each, Candidate)]
        self.first = next((each for each in self._rebuilt[:1] if isinstance(each, Candidate)), None)

    def fate(
        self, known: Mapping[str, Trial], winner: Candidate, times: Mapping[str, Sequence[float]]
    ) -> str:
        if self.first is None:
            return f"the old plan is gone: {self._rebuilt[0]}" if self._rebuilt else ""
        if self.first == winner:
            return "same plan"
        if rejection := known[self.first.key].rejection:
            return f"the old plan is rejected: {rejection}"
        return f"new plan; the old one now takes {median(times[self.first.key]):.1f}"
