"""What `search --upgrade` changed in each record."""

from collections.abc import Sequence
from typing import NamedTuple

from lt_tuner.commands.tables import print_table
from lt_tuner.store.record import Record
from lt_tuner.tuning.session import Outcome
from lt_tuner.tuning.upgrade import OldCache

_UNSEARCHED = {"skipped": "already upgraded", "kept": "already upgraded", "deferred": "left for lack of time"}


class Change(NamedTuple):
    before: Record | None
    text: str

    def as_json(self) -> dict[str, object]:
        return {"before": self.before and self.before.model_dump(mode="json"), "change": self.text}


def change_of(older: OldCache, outcome: Outcome, record: Record | None) -> Change:
    before = next(iter(older.of((record or outcome).problem)), None)
    if before is None:
        return Change(None, "new problem")
    words = [outcome.failure or _UNSEARCHED.get(outcome.status) or outcome.change or "range searched again"]
    if record and record.torch.verdict != before.torch.verdict:
        words.append(f"torch was {before.torch.verdict} and is {record.torch.verdict}".replace("_", " "))
    return Change(before, "; ".join(words))


def print_changes(older: OldCache, outcomes: Sequence[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        for record in outcome.records or (None,):
            before, text = change_of(older, outcome, record)
            # A range's times are for its last M.
            then = before.time_us if before and (not record or before.problem.m == record.problem.m) else None
            now = record.time_us if record else None
            figures = [f"{each:.1f}" if each else "-" for each in (then, now)]
            figures.append(f"{now / then - 1:+.0%}" if now and then else "-")
            old_plan = f"; before: {before.summary}" if before else ""
            rows.append([(record or outcome).problem.key, *figures, text + old_plan])
    print(f"\nChanges since {', '.join(map(str, older.paths))}")
    print_table(["problem", "before", "now", "change"], rows, figures=("before", "now", "change"))
