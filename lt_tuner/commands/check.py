import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import ExitStatus, say
from lt_tuner.commands.options import check_destinations, option
from lt_tuner.errors import InputError, NoGpuError, printable
from lt_tuner.problems.limits import DEFAULT_THRESHOLD

if TYPE_CHECKING:
    from lt_tuner.checks.outputs import Results

_MOST_REPEATS = 3  # of a detail below its rows; one that more rows share becomes a footnote


@options.takes_problems
def check(
    context: typer.Context,
    static: Annotated[
        bool, typer.Option("--static", help="Use no GPU: check format, coverage and staleness, not speed.")
    ] = False,
    threshold: Annotated[
        str, option("SHARE", "The slowdown that counts as slower, such as 15% or 0.15.")
    ] = f"{DEFAULT_THRESHOLD:.0%}",
    fail_on: Annotated[
        list[str] | None,
        option("LIST", "Verdicts that fail, or none. Default: wrong,slower,stale,uncovered."),
    ] = None,
    cache: options.Cache = None,
    card: options.Card = None,
    device: options.Device = "0",
    as_json: options.Json = False,
    json_file: Annotated[Path | None, option("FILE", "Also write the results as JSON.")] = None,
    junit: Annotated[Path | None, option("FILE", "Also write the results as JUnit XML.")] = None,
    markdown: Annotated[Path | None, option("FILE", "Also write the results as Markdown.")] = None,
) -> None:
    """Test that stored plans are still right and fast, as in CI.

    It checks the plans for the problems given, or else the whole cache.
    """
    from lt_tuner.api import device_index
    from lt_tuner.checks import judges
    from lt_tuner.checks.cases import CacheContents
    from lt_tuner.checks.outputs import Results
    from lt_tuner.commands.selection import Selection, cache_directories
    from lt_tuner.commands.tables import print_json
    from lt_tuner.store.output_file import write_text
    from lt_tuner.tuning.progress import counted
    from lt_tuner.tuning.supervisor import Supervisor

    share, failing = parse_threshold(threshold), parse_verdicts(fail_on)
    if card and not static:
        raise InputError("--card goes with --static; otherwise the card is the one that --device names")
    check_destinations(context, json_file, junit, markdown)
    problems = [each.problem for each in options.workload(context).entries(options.problem_options(context))]
    (directory,) = cache_directories(cache, shipped=False)
    contents, wants = CacheContents(directory, card), None if problems else Selection(context).wants
    try:
        supervisor = None if static else Supervisor(device_index(device))
    except NoGpuError as error:
        raise NoGpuError(f"{error}.\nNothing was checked. `check --static` needs no GPU.") from None
    with supervisor or nullcontext():
        targets = [supervisor.target] if supervisor else contents.latest_targets()
        cases = contents.faults + (
            contents.whole(targets, wants) if wants else contents.serving(targets, problems)
        )
        if not cases:
            raise InputError(f"nothing to check: {directory} has no such records, and no problem was given")
        judge = judges.on_the_gpu(supervisor, share) if supervisor else judges.statically
        rows = [judges.result_of(case, judge, failing) for case in counted(cases, "checking")]
    results = Results(rows, str(supervisor.target) if supervisor else None)
    if as_json:
        print_json(results.as_json())
        say(results.summary())
    else:
        _print_tables(results)
        print(results.summary(), flush=True)
    if static:
        from lt_tuner.checks.installation import Installation  # which imports torch

        listed = {(each.path, each.record.problem): each for case in cases for each, _ in case.records}
        (say if as_json else partial(print, flush=True))(Installation().summary(list(listed.values())))
    if json_file:
        write_text(json_file, json.dumps(results.as_json(), indent=2) + "\n")
    if junit:
        write_text(junit, results.as_junit())
    if markdown:
        write_text(markdown, results.as_markdown())
    if results.failed:
        raise typer.Exit(ExitStatus.FOUND_SOMETHING)


def _print_tables(results: "Results") -> None:
    from lt_tuner.checks.outputs import FIGURES
    from lt_tuner.commands.tables import print_table

    repeats = Counter(row.finding.detail for row in results.rows if row.finding.detail)
    shared = (detail for detail, count in repeats.items() if count > _MOST_REPEATS)
    marks = {detail: f"[{number}]" for number, detail in enumerate(shared, 1)}
    for card in dict.fromkeys(row.card for row in results.rows):
        headings, rows = results.table([row for row in results.rows if row.card == card])
        for row in rows:
            if row[-1] in marks:
                row[1] += f" {marks[row.pop()]}"
        print(printable(card), end="\n" if card else "")
        print_table(headings, rows, FIGURES)
        print()
    for detail, mark in marks.items():
        print(mark, printable(detail))


def parse_threshold(text: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,6}(?:[.,]\d*)?|\.\d+)\s*(%?)\s*", text)
    number = float(match[1].replace(",", ".")) if match else 0
    # A bare number below 1 is a fraction, and one from 2 is in percent. Between them it could be a ratio.
    if not (match and number) or (1 <= number < 2 and not match[2]):
        raise InputError(f"write the threshold as a share above zero, such as 15% or 0.15, not {text!r}")
    return number / 100 if match[2] or number >= 2 else number


def parse_verdicts(given: Sequence[str] | None) -> set[str]:
    from lt_tuner.problems.spelling import choose
    from lt_tuner.tuning.messages import FAILING, WORST_FIRST

    if not given:
        return set(FAILING)
    spellings = {**dict.fromkeys(WORST_FIRST[:-1], ""), "none": "never"}
    names = re.split(r"[\s,;]+", ",".join(given).strip(" ,;"))
    return {choose("verdict to fail on", name, spellings) for name in names}
