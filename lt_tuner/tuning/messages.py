"""What the parent and its worker tell each other."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from lt_tuner.errors import LtTunerError
from lt_tuner.problems import Problem
from lt_tuner.store.equivalent_versions import has_same_code
from lt_tuner.store.record import TORCH, Config, Record, Rejection, Rival, Target


@dataclass(frozen=True)
class Candidate:
    solver: str
    config: Config

    @cached_property
    def key(self) -> str:
        return f"{self.solver} {json.dumps(self.config, sort_keys=True)}"


TORCH_CANDIDATE = Candidate(TORCH, {})


@dataclass(frozen=True)
class Trial:
    """What is known of one candidate. It has a time only if it passed the exact gate."""

    candidate: Candidate
    time_us: float | None = None
    rejection: Rejection | None = None


@dataclass(frozen=True)
class SearchOptions:
    budget_s: float
    match_torch: bool = False
    force: bool = False
    hang_s: float = 10.0  # the least that one candidate is given to finish
    deadline: float = math.inf  # on the monotonic clock: no search starts that would end after it


@dataclass(frozen=True)
class Anchor:
    """The plan, at its M, whose bits all others in a batch-invariant range must give."""

    candidate: Candidate
    m: int


@dataclass(frozen=True)
class FreshnessQuery:
    """Asks which of these records make a search needless."""

    options: SearchOptions
    records: tuple[Record, ...]


@dataclass(frozen=True)
class CheckRequest:
    """Asks whether a record is still right, and within `threshold` of its time. A Finding answers."""

    record: Record
    threshold: float
    rebuild: bool = False  # it is from another library
    hang_s: float = SearchOptions.hang_s


class Verdict:
    WRONG = "wrong"
    SLOWER = "slower"
    STALE = "stale"
    UNCOVERED = "uncovered"
    INCONCLUSIVE = "inconclusive"
    OK = "ok"


FAILING = (Verdict.WRONG, Verdict.SLOWER, Verdict.STALE, Verdict.UNCOVERED)
WORST_FIRST = (*FAILING, Verdict.INCONCLUSIVE, Verdict.OK)


@dataclass(frozen=True)
class Finding:
    verdict: str
    detail: str = ""
    time_us: float | None = None
    expected_us: float | None = None  # the recorded time, corrected for this card
    torch_us: float | None = None
    attempts: int = 0  # at timing it


def stale_kernel(record: Record) -> Finding:
    return Finding(Verdict.STALE, f"the {record.solver} solver has changed since it was tuned")


def with_advice(finding: Finding, record: Record, version: str) -> Finding:
    """Adds advice to time the record again, if its kernel has been edited since."""
    if has_same_code(record.solver, record.solver_version, version) or finding.verdict == Verdict.WRONG:
        return finding
    advice = "its kernel has been edited since it was timed: `search --force` times it again"
    return replace(finding, detail="; ".join(filter(None, (finding.detail, advice))))


@dataclass(frozen=True)
class Audit:
    """Asks whether torch is right on a problem. A Rival answers."""

    problem: Problem


@dataclass
class Job:
    """Asks for one problem's search. After a fault it goes to a new worker, with all its trials."""

    problem: Problem
    options: SearchOptions
    stored: Record | None = None
    seeds: list[Candidate] = field(default_factory=list)
    older: list[Candidate] = field(default_factory=list)  # winners under another library, the nearest first
    trials: dict[str, Trial] = field(default_factory=dict)
    spent_s: float = 0.0
    explore: bool = True
    anchor: Anchor | None = None

    @property
    def point(self) -> Problem:
        """The problem that is searched, which for a range is its last M."""
        return self.problem.at(self.problem.m)


@dataclass(frozen=True)
class Running:
    """Blames any fault, or a silence of `limit_s`, on this candidate until the next message."""

    candidate: Candidate | None
    limit_s: float = 600.0


@dataclass(frozen=True)
class Faulted:
    """The GPU context is lost, and the worker is about to exit."""

    detail: str


@dataclass(frozen=True)
class Done:
    records: tuple[Record, ...]  # a range has one for each interval
    status: str  # "tuned", or the stored record is "kept" after a search or "skipped" without one
    anchor: Anchor | None = None
    change: str = ""  # of the first of the job's older winners


@dataclass(frozen=True)
class Failed:
    error: LtTunerError


Request = Job | FreshnessQuery | CheckRequest | Audit
Answer = Done | Finding | Rival | Failed
Message = Target | Running | Trial | Faulted | Answer  # a worker sends its Target once it is ready
Send = Callable[[Message], None]
