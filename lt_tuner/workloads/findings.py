"""What a reader found in one source, and what it passed over."""

import warnings
from collections import Counter

from lt_tuner.errors import InputError, LtTunerWarning, first_line, quoted
from lt_tuner.problems import Problem
from lt_tuner.problems.workload_entry import WorkloadEntry, merged

MAX_PROBLEMS = 100_000

_MOST_REASONS, _MOST_COLUMNS = 12, 40


class Findings:
    def __init__(self, name: str) -> None:
        self.name = name
        self._entries_of: dict[Problem, WorkloadEntry] = {}
        self._skipped: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], str] = {}
        self._ignored: dict[str, None] = {}
        self._notes: list[str] = []

    def add(self, problem: Problem, count: int = 1, gpu_us: float | None = None) -> None:
        entry = WorkloadEntry(problem, count, gpu_us)
        if known := self._entries_of.get(problem):
            (entry,) = merged([known, entry])
        elif len(self._entries_of) == MAX_PROBLEMS:
            raise InputError(f"{self.name} has more than the limit of {MAX_PROBLEMS:,} different problems")
        self._entries_of[problem] = entry

    def skip(self, unit: str, reason: str, count: int = 1, example: str = "") -> None:
        """Notes what was passed over. The unit "line" and the reason "of text" read as "3 lines of text"."""
        if count <= 0:
            return
        # A reason may quote the file, so their number needs a bound.
        if (unit, reason) not in self._skipped and len(self._skipped) >= _MOST_REASONS:
            reason = "for other reasons"
        self._skipped[unit, reason] += count
        self._examples.setdefault((unit, reason), example)

    def refuse(self, unit: str, error: InputError, count: int = 1) -> None:
        self.skip(unit, f"that cannot be tuned ({first_line(error)})", count)

    def skip_other_output(self, lines: int) -> None:
        self.skip("line", "of other output", lines)

    def skip_damaged(self, unit: str, count: int = 1) -> None:
        self.skip(unit, "cut short or damaged", count)

    def ignore(self, column: str) -> None:
        if len(self._ignored) <= _MOST_COLUMNS:
            self._ignored[quoted(column)] = None

    def note(self, text: str) -> None:
        if text and text not in self._notes:
            self._notes.append(text)

    def finish(self, if_empty: str) -> list[WorkloadEntry]:
        """Returns the entries, with one warning of what was passed over. Raises InputError if all was."""
        skipped = ", ".join(self._describe(*cause) for cause in self._skipped)
        more = " and more" if len(self._ignored) > _MOST_COLUMNS else ""
        ignored = ", ".join([*self._ignored][:_MOST_COLUMNS]) + more
        passed_over = skipped and f"skipped {skipped}", ignored and f"ignoring {ignored}"
        remarks = [*filter(None, passed_over), *self._notes]
        if not self._entries_of:
            raise InputError("; ".join([f"{self.name} holds no shapes: {if_empty}", *remarks]))
        if remarks:
            warnings.warn(f"{self.name}: {'; '.join(remarks)}", LtTunerWarning, stacklevel=3)
        return list(self._entries_of.values())

    def _describe(self, unit: str, reason: str) -> str:
        count, example = self._skipped[unit, reason], self._examples[unit, reason]
        return f"{count:,} {unit}{'s' * (count > 1)} {reason}{f' ({example})' if example else ''}"
