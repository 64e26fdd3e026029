"""What a check can say of a problem."""

from dataclasses import dataclass

from lt_tuner.store.record import Record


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
