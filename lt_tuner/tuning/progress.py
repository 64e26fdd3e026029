"""Shows progress on standard error."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, track

from lt_tuner.problems import Problem
from lt_tuner.tuning.messages import Job, SearchOptions
from lt_tuner.tuning.session import Outcome
from lt_tuner.tuning.supervisor import Watch

_REFRESH_S = 0.2

Search = Callable[[Sequence[Problem], SearchOptions, Watch], Iterator[Outcome]]
Item = TypeVar("Item")


def counted(items: Sequence[Item], doing: str) -> Iterable[Item]:
    """Iterates over the items, with a progress bar on a terminal."""
    console = Console(stderr=True)
    return track(items, doing, console=console, transient=True) if console.is_terminal else items


def search_with_progress(
    search: Search, problems: Sequence[Problem], options: SearchOptions, quiet: bool
) -> Iterator[Outcome]:
    """Runs the search with a progress bar on a terminal, and prints a line for each finished problem."""
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(20), TextColumn("{task.fields[state]}")
    live = not quiet and (console.is_terminal or console.is_jupyter)
    # With no thread to refresh it, which Python 3.12 would not start in an atexit handler.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    # Not `disable=`, with which older versions of rich still print an empty line.
    with bar if live else nullcontext():
        task = bar.add_task("", total=options.budget_s, state="")
        shown = 0.0

        def watch(job: Job) -> None:
            nonlocal shown
            if live and time.monotonic() > shown + _REFRESH_S:
                shown = time.monotonic()
                bar.update(task, description=job.problem.key, completed=job.spent_s, state=_state(job))
                bar.refresh()

        for number, outcome in enumerate(search(problems, options, watch), 1):
            yield outcome  # first, so that an interrupt never loses what has been announced
            console.print(f"[{number}/{len(problems)}] {outcome.problem}: {_result(outcome)}")


def _state(job: Job) -> str:
    times = [trial.time_us for trial in job.trials.values() if trial.time_us and not trial.rejection]
    best = f", best {min(times):.1f} µs" if times else ""
    return f"{len(job.trials):,} tried, {len(job.trials) - len(times):,} rejected{best}"


def _result(outcome: Outcome) -> str:
    record = outcome.record
    if record is None:
        return "left for lack of time" if outcome.status == "deferred" else "failed"
    if outcome.status == "skipped":
        return "already tuned"
    if outcome.status == "kept":
        return "nothing beat the stored winner"
    if record.interval:
        gains = sorted(each.gain for each in outcome.records if each.gain)
        spread = f", {gains[0]:.2f}x to {gains[-1]:.2f}x torch" if gains else ""
        return f"{len(outcome.records)} interval{'s' * (len(outcome.records) > 1)}{spread}"
    gain = f", {record.gain:.2f}x torch" if record.gain else ""
    return f"{record.time_us:g} us{gain}, in {record.effort.seconds:.1f} s"
