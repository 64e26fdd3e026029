"""What a search stores about one problem."""

import hashlib
import json
import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from lt_tuner.problems import Problem

Config = dict[str, JsonValue]
Verdict = Literal["right", "less_precise", "wrong", "unavailable"]

TORCH = "torch"


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Target(_Model):
    """The hardware and library that records were measured on. They are replayed nowhere else."""

    card: str
    sm_count: int
    cublaslt: int

    @property
    def file_name(self) -> str:
        card = re.sub(r"[^a-z0-9]+", "-", self.card.lower()).strip("-")
        return f"{card}_{self.sm_count}sm_cublaslt-{self.cublaslt}.json"

    def __str__(self) -> str:
        return f"{self.card}, {self.sm_count} SMs, cuBLASLt {version_text(self.cublaslt)}"


class Rival(_Model):
    """How torch's own operation, or the heuristic's first pick, fared. Only what is exact is timed."""

    verdict: Verdict
    detail: str = ""
    time_us: float | None = Field(default=None, gt=0)
    host_us: float | None = Field(default=None, gt=0)


class Effort(_Model):
    """What the search did."""

    budget_s: float
    seconds: float
    exhausted: bool
    match_torch: bool
    solvers: dict[str, str]  # name -> version
    tried: int
    rejected: dict[str, int]  # reason -> candidates
    deciles_us: list[float]  # of the candidates' screening times, from the fastest to the slowest
    peak_bytes: int
    torch_version: str


class IntervalEvidence(_Model):
    """A range's plan has passed the gates at each of its M. The record's own times are for the last."""

    searched_at: int  # the M that the plan was found at
    timed: int  # how many of its M were timed
    lowest_gain: float | None  # over torch, among those
    invariance_cost: float | None  # at `searched_at`, over the time of the fastest plan seen, torch included


class Record(_Model):
    """The winner for one problem, with its evidence."""

    problem: Problem
    solver: str
    solver_version: str
    config: Config
    summary: str
    time_us: float = Field(gt=0)
    host_us: float = Field(gt=0)
    gain: float | None  # torch's time over the winner's, in the last race
    flop: int
    bytes_moved: int
    gates: list[str]
    matches_torch: bool
    torch: Rival
    heuristic: Rival | None
    effort: Effort
    interval: IntervalEvidence | None = None
    checksum: str = ""

    def sealed(self, target: Target) -> "Record":
        return self.model_copy(update={"checksum": self.checksum_for(target)})

    def checksum_for(self, target: Target) -> str:
        """Ties the plan to what it was verified for. It catches edits and damage, not forgery."""
        proven = [target.model_dump(), self.problem.key, self.solver, self.solver_version, self.config]
        text = json.dumps([*proven, self.torch.verdict], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
