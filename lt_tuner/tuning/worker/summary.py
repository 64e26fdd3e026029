"""Condenses a search into the fields of a record, and tells whether a record still answers a request."""

from collections import Counter
from collections.abc import Mapping
from operator import attrgetter

import torch

from lt_tuner.store.record import Effort, Reason, Record, Rejection, Rival, RivalVerdict, revision_of
from lt_tuner.tuning.messages import Job, SearchOptions

_VERDICTS: dict[str, RivalVerdict] = {
    Reason.LESS_PRECISE: "less_precise",
    Reason.NOT_REPEATABLE: "less_precise",
    Reason.DIFFERS: "right",
    Reason.FAILED: "unavailable",
}


def verdict(rejection: Rejection | None) -> RivalVerdict:
    return "right" if rejection is None else _VERDICTS.get(rejection.reason, "wrong")


def rival(rejection: Rejection | None, time_us: float | None, host_us: float | None) -> Rival:
    return Rival(
        verdict=verdict(rejection),
        detail=(rejection.detail or rejection.reason) if rejection else "",
        time_us=time_us and rounded(time_us),
        host_us=host_us,
    )


def effort(job: Job, versions: Mapping[str, str], exhausted: bool) -> Effort:
    """The search's effort, less its time and memory, which are filled in when it ends."""
    trials = job.trials.values()
    times = sorted(trial.time_us for trial in trials if trial.time_us)
    return Effort(
        budget_s=job.options.budget_s,
        seconds=0,
        exhausted=exhausted,
        match_torch=job.options.match_torch,
        solvers=dict(versions),
        tried=len(trials),
        rejected=dict(Counter(trial.rejection.reason for trial in trials if trial.rejection)),
        deciles_us=[rounded(times[(len(times) - 1) * tenth // 10]) for tenth in range(11)],
        peak_bytes=0,
        torch_version=torch.__version__,
    )


def meets(record: Record, options: SearchOptions, versions: Mapping[str, str]) -> bool:
    """Whether the record came from today's solvers, with at least the effort and the guarantee asked for."""
    matches = record.matches_torch and record.effort.torch_version == torch.__version__
    return (
        _revisions(record.effort.solvers) == _revisions(versions)
        and record.fits_version(versions.get(record.solver, ""))
        and (record.effort.exhausted or record.effort.budget_s >= options.budget_s)
        and (matches or not options.match_torch)
    )


def same_decision(old: Record, new: Record) -> bool:
    """Whether both records have the same plan, from the same source, and the same verdict on torch."""
    decision = attrgetter("solver", "solver_version", "config", "torch.verdict")
    return decision(old) == decision(new)


def _revisions(versions: Mapping[str, str]) -> dict[str, str]:
    return {name: revision_of(version) for name, version in versions.items()}


def rounded(value: float) -> float:
    # Four digits are more than the noise leaves.
    return float(f"{value:.4g}")
