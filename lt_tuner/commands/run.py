import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import ExitStatus, say, status_for, warn
from lt_tuner.commands.options import option
from lt_tuner.errors import InputError, LtTunerError
from lt_tuner.problems.limits import DEFAULT_MODEL_BUDGET_S, MAX_NAMED_MISSES
from lt_tuner.problems.workload_entry import WorkloadEntry, costliest_first

if TYPE_CHECKING:
    from lt_tuner.api import SearchRun
    from lt_tuner.programs.collector import Totals

_MOST_LISTED = 10
# With it SGLang promises that a row's bits do not depend on M, which we would break.
_DETERMINISTIC = "--enable-deterministic-inference"


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND")],
    tune: Annotated[bool, typer.Option("--tune", help="Tune the misses once the program has ended.")] = False,
    budget: Annotated[
        float | None, option("SECONDS", f"Time to tune each problem. Default: {DEFAULT_MODEL_BUDGET_S:g}.")
    ] = None,
    total_budget: options.TotalBudget = None,
    misses: Annotated[Path | None, option("FILE", "Where to save misses. Default: a temporary file.")] = None,
    cache: options.Cache = None,
    device: options.Device = "0",
) -> None:
    """Run an unchanged Python program with the stored winners.

    COMMAND comes after --, as in: lt-tuner run --tune -- python serve.py

    The program's worker processes use the winners too. A call that has no stored winner is a miss.
    """
    from lt_tuner.api import check_seconds, device_index
    from lt_tuner.programs.child import exit_like
    from lt_tuner.programs.misses import in_ranges, search_command, search_for
    from lt_tuner.programs.misses_file import MissesFile
    from lt_tuner.programs.routed_run import run_routed
    from lt_tuner.store.locations import user_cache

    if not tune and (budget is not None or total_budget is not None):
        raise InputError("--budget and --total-budget go with --tune")
    check_seconds("budget", budget)
    check_seconds("total budget", total_budget)
    if _DETERMINISTIC in command:
        raise InputError(f"{_DETERMINISTIC} needs the engine's own products, so run it without lt-tuner")
    index, cache = device_index(device), cache and user_cache(cache)
    if not shutil.which(command[0]):
        say(f"error: {command[0]!r} is no program that can be run; a script needs `python` before it")
        raise typer.Exit(ExitStatus.NO_SUCH_COMMAND)
    file = MissesFile(misses)
    try:
        status, totals = run_routed(command, file, cache)
    except OSError as error:
        say(f"error: cannot run {command[0]!r}: {error.strerror}")
        raise typer.Exit(ExitStatus.CANNOT_RUN) from None
    untuned = [
        WorkloadEntry(*each, is_captured=each[0] in totals.captured) for each in totals.untuned.items()
    ]
    entries, own_status = in_ranges(untuned), ExitStatus.FINE
    saved, troubles = file.save(entries)
    _summarise(totals, entries)
    for message in troubles:
        warn(message)
    try:
        if tune and entries:
            own_status, is_done = _tune(search_for(entries, budget, total_budget), cache, index)
            entries = [] if is_done else entries
    except (LtTunerError, OSError) as error:
        say(f"error: {error}")
        own_status = status_for(error)
    if not entries:
        file.remove_if_temporary()
    elif saved:
        say(f"The misses are saved. To tune them: {search_command(saved, cache)}")
    exit_like(status or own_status)


def _summarise(totals: "Totals", entries: Sequence[WorkloadEntry]) -> None:
    if not totals.processes:
        say("lt-tuner: no Python process used torch on a GPU, so no winner was used")
        return
    say(
        f"lt-tuner: {totals.hits:,} hits and {totals.reasons.total():,} misses, "
        f"in {totals.processes} process{'es' * (totals.processes > 1)}"
    )
    for reason, count in totals.reasons.most_common():
        say(f"{count:12,}  {reason}")
    if totals.defaults:
        say(f"{totals.defaults:,} of the misses ran an untuned kernel of ours.")
    if entries:
        order = "those in an engine's CUDA graphs" if totals.captured else "the costliest"
        say(f"Untuned, {order} first ({len(entries):,}):")
        for entry in costliest_first(entries)[:_MOST_LISTED]:
            say(f"{entry.count:12,}  {entry.problem}")
    if totals.is_full:
        warn(f"a process names only its first {MAX_NAMED_MISSES:,} problems; another run finds more")


def _tune(search: "SearchRun", cache: Path | None, device: int) -> tuple[ExitStatus, bool]:
    """Runs the search, and returns the exit status and whether every problem got a record."""
    from lt_tuner.programs.misses import complaints

    try:
        with search.started(cache, device) as session:
            search.search(quiet=False)
    except KeyboardInterrupt:
        say("interrupted: what was tuned so far is stored")
        return ExitStatus.INTERRUPTED, False
    for message in complaints(search.outcomes):
        warn(message)
    if any(each.records for each in search.outcomes):
        say(f"Stored in {session.path}")
    has_failed = any(each.status == "failed" for each in search.outcomes)
    status = ExitStatus.FOUND_SOMETHING if has_failed else ExitStatus.FINE
    return status, all(each.records for each in search.outcomes)
