"""A check's results as rows, JSON, JUnit XML and Markdown."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from xml.etree import ElementTree

from lt_tuner.checks.judges import Result
from lt_tuner.reports.text import markdown_table, markdown_text
from lt_tuner.tuning.messages import WORST_FIRST, Verdict

FIGURES = ("expected", "now", "change", "torch")
NOT_MEASURED = "Speed was not measured, and no plan was run."

_NOT_IN_XML = re.compile("[^\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_MOST_MARKDOWN_ROWS = 1000  # GitHub drops a job summary of over 1 MiB


@dataclass(frozen=True)
class Results:
    rows: Sequence[Result]
    measured_on: str | None  # None for a static check

    @property
    def failed(self) -> bool:
        return any(row.fails for row in self.rows)

    def summary(self) -> str:
        counts = Counter(row.finding.verdict for row in self.rows)
        tally = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in WORST_FIRST if counts[verdict])
        where = f"{self.measured_on}; times in microseconds." if self.measured_on else NOT_MEASURED
        return f"{'FAILED' if self.failed else 'Passed'}: {tally}. {where}"

    def table(self, rows: Sequence[Result], with_card: bool = False) -> tuple[list[str], list[list[str]]]:
        """The headings and the cells. Each row ends with its detail, which has no heading."""

        def middle(row: Result) -> list[str]:
            return _figures(row) if self.measured_on else [row.card] * with_card

        headings = ["problem", "verdict", *(FIGURES if self.measured_on else ["card"] * with_card)]
        return headings, [[row.name, row.finding.verdict, *middle(row), row.finding.detail] for row in rows]

    def as_json(self) -> list[dict[str, object]]:
        return [
            {
                "key": row.name,
                "card": row.card,
                **asdict(row.finding),
                "fails": row.fails,
                "speed_measured": row.finding.time_us is not None,
            }
            for row in self.rows
        ]

    def as_markdown(self) -> str:
        """A job summary, with the worst rows first."""
        rows = sorted(self.rows, key=lambda row: (not row.fails, WORST_FIRST.index(row.finding.verdict)))
        headings, cells = self.table(rows[:_MOST_MARKDOWN_ROWS], with_card=True)
        table = markdown_table([*headings, "detail"], cells, figures=FIGURES)
        parts = ["## lt-tuner check", markdown_text(self.summary()), table]
        if len(rows) > _MOST_MARKDOWN_ROWS:
            parts.append(f"{len(rows) - _MOST_MARKDOWN_ROWS:,} more are not listed.")
        return "\n\n".join(part.strip() for part in parts) + "\n"

    def as_junit(self) -> str:
        """JUnit XML, in which a verdict that is neither ok nor failing is a skipped test."""
        root = ElementTree.Element("testsuites")
        suite = _element(root, "testsuite", name="lt-tuner check", tests=len(self.rows), errors=0)
        for row in self.rows:
            finding = row.finding
            case = _element(suite, "testcase", classname=row.card or "cache", name=row.name)
            if row.fails or finding.verdict != Verdict.OK:
                message = f"{finding.verdict}: {finding.detail}"
                outcome = _element(case, "failure" if row.fails else "skipped", message=message)
                outcome.set("type", finding.verdict)
            figures = ", ".join(map(" ".join, zip(FIGURES, _figures(row), strict=True)))
            _element(case, "system-out").text = f"{figures} (us)" if finding.time_us else NOT_MEASURED
        suite.set("failures", str(len(suite.findall("*/failure"))))
        suite.set("skipped", str(len(suite.findall("*/skipped"))))
        ElementTree.indent(root)
        return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _figures(row: Result) -> list[str]:
    now, expected = row.finding.time_us, row.finding.expected_us
    expected_text, now_text, torch_text = (
        f"{each:.1f}" if each else "-" for each in (expected, now, row.finding.torch_us)
    )
    return [expected_text, now_text, f"{now / expected - 1:+.1%}" if now and expected else "-", torch_text]


def _element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    texts = {name: _NOT_IN_XML.sub("\ufffd", str(value)) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, texts)
