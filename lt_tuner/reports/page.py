"""The report: one HTML page that needs no other file and no network."""

import math
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from lt_tuner.reports import units
from lt_tuner.reports.advice import Advice, advise
from lt_tuner.reports.entries import CardEntries
from lt_tuner.reports.totals import Totals
from lt_tuner.store.record import Reason, version_text

_REASONS = {
    Reason.WRONG: "Gave a wrong answer on data for which every order of summation gives the same bits.",
    Reason.OUT_OF_BOUNDS: "Wrote to memory outside its output and its workspace.",
    Reason.LESS_PRECISE: "Was exact on small sums, but lost more on large or random ones than fp32 would.",
    Reason.NOT_REPEATABLE: "Gave different bits from one run to the next on the same operands.",
    Reason.DIFFERS: "Was correct, but lacked the bits that --match-torch or --batch-invariant asks for.",
    Reason.FAILED: "Could not be built or started for this problem.",
    Reason.FAULTED: "Crashed on the GPU, and the search went on in a new process.",
    Reason.HUNG: "Did not finish in time, and was stopped.",
}


def page(cards: Sequence[CardEntries], workload: str | None, version: str) -> str:
    """The report's HTML. `workload` names the files or model that the call counts came from."""
    environment = Environment(
        loader=PackageLoader("lt_tuner.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=units.duration,
        ratio=units.ratio,
        digits=units.three_digits,
        calls=units.count,
        plural=units.plural,
        version=version_text,
        whole="{:,}".format,
        percent="{:.0%}".format,
        length_of=_length,
        log_length=_log_length,
    )
    environment.globals.update(reasons=_REASONS, missing=units.MISSING)
    return environment.get_template("page.html").render(
        cards=[_section(card) for card in sorted(cards, key=lambda card: -len(card.entries))],
        workload=workload,
        version=version,
    )


def _section(card: CardEntries) -> dict[str, object]:
    advice = advise(card.entries, card.records)
    advice_by_key: dict[str, list[Advice]] = {}
    for each in advice:
        advice_by_key.setdefault(each.entry.problem.key, []).append(each)
    entries = sorted(card.entries, key=lambda entry: (not entry.torch_is_wrong, -(entry.saved_us or 0)))
    return {
        "target": card.target,
        "entries": entries,
        "numbers": {entry.problem.key: number for number, entry in enumerate(entries, 1)},
        "totals": Totals(card.entries, card.coverage),
        "coverage": card.coverage,
        "advice": advice,
        "advice_by_key": advice_by_key,
    }


def _length(value: float, full: float = 1) -> str:
    """A bar's length, as a CSS percentage."""
    return f"{min(max(value / full, 0), 1) if full else 0:.1%}"


def _log_length(ratio: float, full: float) -> str:
    """A bar's length on a log scale from 1 to `full`, so that one enormous ratio flattens no other."""
    return _length(math.log(ratio), math.log(full))
