"""Checks that a record's plan is still right and as fast as it was, and audits torch."""

from dataclasses import replace
from statistics import median, quantiles

import torch

from lt_tuner.errors import CudaError, LtTunerError, UnsupportedError, first_line
from lt_tuner.ops.verify import Verifier
from lt_tuner.store.record import TORCH, Reason, Rejection, Rival
from lt_tuner.tuning.messages import (
    TORCH_CANDIDATE,
    Audit,
    Candidate,
    CheckRequest,
    Finding,
    Job,
    Running,
    SearchOptions,
    Send,
    Verdict,
    stale_kernel,
    with_advice,
)
from lt_tuner.tuning.worker import summary
from lt_tuner.tuning.worker.buffers import check_fits, planned_bytes
from lt_tuner.tuning.worker.calibration import Burst, bursts, expected_us
from lt_tuner.tuning.worker.device import Device
from lt_tuner.tuning.worker.evaluate import Evaluator

_ATTEMPTS_TO_FAIL, _MOST_ATTEMPTS = 3, 5
_SHIFT_BYTES = 11 * 2**20  # torch gives a tensor of this size pages of its own
# Beyond both, torch is no rival, and would take most of a check's time.
_OUTCLASSED, _LONG_US = 8, 5_000
_SMALL_BYTES = 2**28  # emptying torch's allocator takes longer than auditing such a problem


def audit(request: Audit, device: Device, send: Send) -> Rival:
    """Puts torch's own operation through the exact gate."""
    problem, operation = request.problem, device.operations[request.problem.op]
    if (needed := planned_bytes(operation, problem, 0)) > _SMALL_BYTES:
        check_fits(needed, device.reclaim())
    verifier = Verifier(problem, operation, device.torch_device)
    plan = operation.solvers[TORCH].build(problem, {}, device.torch_device)
    verifier.load(verifier.gates[0])
    send(Running(TORCH_CANDIDATE))
    try:
        return summary.rival(verifier.check(plan, verifier.gates[0]), None, None)
    except UnsupportedError as refusal:
        return Rival(verdict="unavailable", detail=str(refusal))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        device.finish()  # which tells whether it was a fault
        raise CudaError(f"torch failed: {first_line(error)}") from None


def check_record(request: CheckRequest, device: Device, send: Send) -> Finding:
    record = request.record
    operation = device.operations.get(record.problem.op)
    if operation is None or (solver := operation.solver_of(record)) is None:
        return stale_kernel(record)
    config = record.config
    if request.rebuild:
        try:
            config = solver.carried_over(record.problem.at(record.problem.m), config, device.torch_device)
        except LtTunerError as error:
            return Finding(Verdict.STALE, f"the plan cannot be rebuilt: {error}")
    finding = _RecordCheck(request, Candidate(record.solver, config), device, send).run()
    return with_advice(finding, record, solver.version)


class _RecordCheck:
    def __init__(self, request: CheckRequest, plan: Candidate, device: Device, send: Send) -> None:
        self._record = record = request.record
        self._plan, self._device, self._limit = plan, device, 1 + request.threshold
        self._new_evaluator = lambda: Evaluator(
            Job(record.problem, SearchOptions(0, hang_s=request.hang_s)), device, send, record.after_kernel
        )
        self._is_rebuilt = request.rebuild and not record.is_own_kernel
        self._read_gb_s = device.probe.read_gb_s()
        torch_us = record.torch.time_us
        is_rival = torch_us and torch_us <= max(_OUTCLASSED * record.time_us, _LONG_US)
        self._rivals = [plan, *([TORCH_CANDIDATE] if is_rival and plan.solver != TORCH else [])]

    def run(self) -> Finding:
        """Times the plan until it clearly passes once or clearly fails several times, as noise only adds."""
        slow, findings = 0, []
        for attempt in range(_MOST_ATTEMPTS):
            outcome = self._attempt(attempt)
            if outcome.verdict not in (Verdict.SLOWER, Verdict.INCONCLUSIVE):
                return replace(outcome, attempts=attempt + 1)
            slow += outcome.verdict == Verdict.SLOWER
            findings.append(outcome)
            if slow == len(findings) == _ATTEMPTS_TO_FAIL:
                break
        best = min(findings, key=lambda each: each.time_us or float("inf"))
        if slow == len(findings):
            return replace(best, attempts=slow)
        detail = f"{len(findings)} timings disagree, or lie at the threshold" if best.time_us else best.detail
        return replace(best, verdict=Verdict.INCONCLUSIVE, detail=detail, attempts=len(findings))

    def _attempt(self, attempt: int) -> Finding:
        """Checks once, with the operands in a new place, since some plans' times depend on that."""
        self._device.reclaim()
        shift = torch.empty(attempt * _SHIFT_BYTES, dtype=torch.uint8, device=self._device.torch_device)
        evaluator = self._new_evaluator()
        for candidate in self._rivals:
            evaluator.screen(candidate)
        if fault := self._fails_exact_gate(evaluator) or (
            None if attempt else self._fails_later_gates(evaluator)
        ):
            return fault
        timed = [each for each in self._rivals if evaluator.is_timed(each)]
        found = bursts(evaluator, self._device.probe, timed, effort=1 + attempt // 2)
        del shift
        return self._judge(found[0]) if found else Finding(Verdict.INCONCLUSIVE, "the plan cannot be timed")

    def _fails_exact_gate(self, evaluator: Evaluator) -> Finding | None:
        if rejection := evaluator.known[self._plan.key].rejection:
            # The dispatcher puts a rebuilt plan through this gate too, and so never replays it.
            return replace(_wrong(rejection), verdict=Verdict.STALE if self._is_rebuilt else Verdict.WRONG)
        rival = evaluator.known.get(TORCH_CANDIDATE.key)
        if rival and summary.verdict(rival.rejection) == "wrong":
            return Finding(Verdict.WRONG, f"torch, to which some calls fall back, is now {rival.rejection}")
        return None

    def _fails_later_gates(self, evaluator: Evaluator) -> Finding | None:
        record = self._record
        for (_, m), failure in evaluator.exact_gate((self._plan, m) for m in record.problem.rows[:-1]):
            return _wrong(failure, f" at M = {m}")
        if len(record.gates) > 1:
            evaluator.promote([self._plan])
            if rejection := evaluator.known[self._plan.key].rejection:
                return _wrong(rejection)
        must_match = record.effort.match_torch and self._plan.solver != TORCH
        if must_match and not evaluator.matches_torch(self._plan):
            return Finding(Verdict.STALE, "the plan was chosen to match torch's bits, and no longer does")
        return None

    def _judge(self, burst: Burst) -> Finding:
        record, times = self._record, burst.times[self._plan.key]
        torch_times = burst.times.get(TORCH_CANDIDATE.key, [])
        torch_us = median(torch_times) if torch_times else None
        recorded_share = record.time_us / (record.torch.time_us or record.time_us)
        expected = expected_us(record, burst.clock_mhz, self._read_gb_s)
        if expected is None:
            expected = torch_us * recorded_share if torch_us and len(self._rivals) > 1 else record.time_us
        # A plan that was kept for its bits or its precision may have been behind torch all along.
        allowed = min(expected, torch_us * max(1, recorded_share)) if torch_us else expected
        low, middle, high = (each / allowed for each in quantiles(times, method="inclusive"))
        finding = Finding(
            Verdict.OK,
            time_us=summary.rounded(median(times)),
            expected_us=summary.rounded(expected),
            torch_us=torch_us and summary.rounded(torch_us),
        )
        if high <= self._limit:
            return finding
        detail = f"{middle - 1:.0%} slower than {'recorded' if allowed == expected else 'torch'}"
        verdict = Verdict.SLOWER if low > self._limit else Verdict.INCONCLUSIVE
        return replace(finding, verdict=verdict, detail=detail)


def _wrong(rejection: Rejection, where: str = "") -> Finding:
    what = rejection.detail if rejection.reason == Reason.WRONG else f"the plan was rejected: {rejection}"
    return Finding(Verdict.WRONG, what + where)
