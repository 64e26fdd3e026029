"""What a search stores about one problem."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from lt_tuner.errors import printable
from lt_tuner.problems import Problem
from lt_tuner.store.equivalent_versions import has_same_code

Config = dict[str, JsonValue]
RivalVerdict = Literal["right", "less_precise", "wrong", "unavailable"]

TORCH = "torch"


class Reason:
    """The reasons for which a candidate is rejected."""

    WRONG = "wrong"
    OUT_OF_BOUNDS = "wrote out of bounds"
    LESS_PRECISE = "less precise"
    NOT_REPEATABLE = "not repeatable"
    DIFFERS = "gives other bits"
    FAILED = "failed to launch"
    FAULTED = "faulted"
    HUNG = "hung"


@dataclass(frozen=True)
class Rejection:
    reason: str
    detail: str = ""

    @property
    def is_fatal(self) -> bool:
        return self.reason in (Reason.FAULTED, Reason.HUNG)

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Target(_Model):
    """The hardware and library that records were measured on. They are replayed on no other card."""

    card: str = Field(min_length=1)  # a constraint also refuses lone surrogates
    sm_count: int
    cublaslt: int

    @property
    def file_name(self) -> str:
        return self.file_name_for(self.cublaslt)

    def file_name_for(self, cublaslt: int | str) -> str:
        return f"{_slug(self.card)}_{self.sm_count}sm_cublaslt-{cublaslt}.json"

    @property
    def hardware(self) -> tuple[str, int]:
        return self.card, self.sm_count

    def is_named(self, text: str | None) -> bool:
        """Whether `text` is part of the file's name, in any case and spacing."""
        return text is None or _slug(text) in _slug(self.file_name)

    def __str__(self) -> str:
        return f"{printable(self.card)}, {self.sm_count} SMs, cuBLASLt {version_text(self.cublaslt)}"


class Rival(_Model):
    """How torch's own operation, or the heuristic's first pick, fared. Only what is exact is timed."""

    verdict: RivalVerdict
    detail: str = ""
    time_us: float | None = Field(default=None, gt=0)
    host_us: float | None = Field(default=None, gt=0)


class Effort(_Model):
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
    """The evidence for a range, whose plan passed the gates at each M. The record's times are the last's."""

    searched_at: int  # the M that the plan was found at
    timed: int  # how many of its M were timed
    lowest_gain: float | None  # over torch, among those
    invariance_cost: float | None  # at `searched_at`, over the time of the fastest plan seen, torch included


class Calibration(_Model):
    """The card as it was when the record was made. Its clock and memory are measured without cuBLASLt."""

    rested: float = Field(gt=0)  # the plan's time on a rested card, over `time_us`, which is under load
    clock_mhz: float = Field(gt=0)  # at that time
    read_gb_s: float | None = Field(gt=0)  # of a kernel that only reads
    tflop_s: float | None = Field(gt=0)  # of a large product in the type that the plan multiplies in
    compute_capability: str | None = Field(default=None, pattern=r"^\d+\.\d+$")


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
    after_kernel: bool = False  # whether an ordinary kernel ran before each timed call, as in a model
    flop: int
    bytes_moved: int
    gates: list[str]
    matches_torch: bool
    torch: Rival
    heuristic: Rival | None
    effort: Effort
    interval: IntervalEvidence | None = None
    calibration: Calibration | None = None
    workspace_bytes: int | None = Field(default=None, ge=0)  # the most that any of its M needs
    calls: float = Field(default=1, ge=0)  # in the workload that it was tuned for
    checksum: str = ""

    @property
    def promises_bits(self) -> bool:
        """Whether the record promises exact bits, which hold only for the code and library that gave them."""
        return self.problem.batch_invariant or self.effort.match_torch

    @property
    def is_own_kernel(self) -> bool:
        """Whether the plan is one of lt-tuner's kernels, whose configs alone name a kernel's file."""
        return "kernel" in self.config

    def fits_version(self, version: str) -> bool:
        """Whether the record's config means the same to this version of its solver."""
        if self.promises_bits:
            return has_same_code(self.solver, self.solver_version, version)
        return revision_of(version) == revision_of(self.solver_version)

    def sealed(self, target: Target) -> "Record":
        return self.model_copy(update={"checksum": self.checksum_for(target)})

    def checksum_for(self, target: Target) -> str:
        """A hash that ties the plan to what it was verified for. It catches edits and damage, not forgery."""
        proven = [target.model_dump(), self.problem.key, self.solver, self.solver_version, self.config]
        text = json.dumps([*proven, self.torch.verdict], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def revision_of(version: str) -> str:
    """A solver's version, less the hash of its kernels' source."""
    return re.sub(r"-[0-9a-f]{12}$", "", version)


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def version_text(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
