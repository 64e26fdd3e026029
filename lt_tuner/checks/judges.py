"""Gives each case its one verdict, with a GPU or without."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from lt_tuner.checks.cases import Case
from lt_tuner.store.record import TORCH, Record, version_text
from lt_tuner.tuning.messages import (
    WORST_FIRST,
    CheckRequest,
    Failed,
    Finding,
    Verdict,
    stale_kernel,
    with_advice,
)
from lt_tuner.tuning.supervisor import Fault, Supervisor

# (record, whether it is from another library) -> finding
Judge = Callable[[Record, bool], Finding]


@dataclass(frozen=True)
class Result:
    name: str
    card: str
    finding: Finding
    fails: bool


def statically(record: Record, from_another_library: bool) -> Finding:
    from lt_tuner.ops import OPERATIONS  # which imports torch

    operation = OPERATIONS.get(record.problem.op)
    solver = operation and operation.solver_of(record)
    return with_advice(Finding(Verdict.OK), record, solver.version) if solver else stale_kernel(record)


def on_the_gpu(supervisor: Supervisor, threshold: float) -> Judge:
    def judge(record: Record, from_another_library: bool) -> Finding:
        answer = supervisor.ask(CheckRequest(record, threshold, from_another_library))
        if isinstance(answer, Fault):
            culprit = "torch" if answer.candidate.solver == TORCH else "the plan"
            return Finding(Verdict.WRONG, f"{culprit} {answer.rejection}")
        if isinstance(answer, Failed):
            return Finding(Verdict.INCONCLUSIVE, f"it could not be checked: {answer.error}")
        assert isinstance(answer, Finding)
        return answer

    return judge


def result_of(case: Case, judge: Judge, fail_on: Collection[str]) -> Result:
    """Judges a case's records, and keeps the worst finding that fails, or else the worst of all."""
    findings = list(case.findings)
    for listed, target in case.records:
        finding = judge(listed.record, listed.target != target)
        if listed.record.problem.key != case.name and finding.detail:
            finding = replace(finding, detail=f"{listed.record.problem.shape}: {finding.detail}")
        if listed.target != target:
            origin = f"tuned with cuBLASLt {version_text(listed.target.cublaslt)}"
            finding = replace(finding, detail="; on this one, ".join(filter(None, (origin, finding.detail))))
        if listed.holds_under(target.cublaslt):
            findings.append(finding)
        else:
            # A stale record is never replayed, so it cannot be wrong, but it shows the new library's cost.
            findings.append(replace(finding, verdict=Verdict.STALE))
            if finding.verdict == Verdict.SLOWER:
                findings.append(finding)

    def rank(finding: Finding) -> tuple[bool, int, float]:
        slowdown = (finding.time_us or 0) / (finding.expected_us or 1)
        return finding.verdict not in fail_on, WORST_FIRST.index(finding.verdict), -slowdown

    worst = min(findings, key=rank)
    return Result(case.name, case.card, worst, worst.verdict in fail_on)
