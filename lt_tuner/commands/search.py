import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import ExitStatus, say, warn
from lt_tuner.commands.options import option
from lt_tuner.errors import InputError, NoGpuError
from lt_tuner.problems import Problem
from lt_tuner.problems.limits import DEFAULT_BUDGET_S, DEFAULT_MODEL_BUDGET_S

if TYPE_CHECKING:
    from lt_tuner.tuning.session import Outcome, Session

_MOST_DETAILED = 5  # records; more are printed one to a line
_BUDGET_HELP = (
    f"Time for each problem. Default: {DEFAULT_BUDGET_S:g}; with --model {DEFAULT_MODEL_BUDGET_S:g}."
)


@options.takes_problems
def search(
    context: typer.Context,
    budget: Annotated[float | None, option("SECONDS", _BUDGET_HELP)] = None,
    total_budget: options.TotalBudget = None,
    batch_invariant: Annotated[
        bool, typer.Option("--batch-invariant", help="Give a row the same bits at every M in the range.")
    ] = False,
    match_torch: Annotated[
        bool, typer.Option("--match-torch", help="Accept only plans that give the same bits as torch.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Search again even if a record exists.")] = False,
    upgrade: Annotated[
        Path | None, option("PATH", "Tune an older cache's problems again, and say what changed.")
    ] = None,
    cache: options.Cache = None,
    device: Annotated[str | None, option("INDEX", "The GPU. Default: 0, or torchrun's local rank.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: options.Json = False,
) -> None:
    """Find and store the fastest correct plan for each problem."""
    from lt_tuner.api import SearchRun, device_index

    given = options.workload(context), options.problem_options(context)
    run = SearchRun(*given, upgrade, budget, total_budget, match_torch, force)
    if not (run.entries or run.older):
        raise InputError("nothing to tune: give --shape MxNxK, --from FILE or --model NAME")
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and "LOCAL_RANK" in os.environ
    index = device_index(device or (os.environ["LOCAL_RANK"] if under_torchrun else 0))
    try:
        with run.started(cache, index) as session:
            ranks = None
            if under_torchrun:
                from lt_tuner.tuning.ranks import Ranks  # which imports torch

                ranks = Ranks(session)
            prints = ranks is None or ranks.rank == 0
            try:
                run.search(quiet or not prints, ranks.search if ranks else None, ranks.size if ranks else 1)
            except KeyboardInterrupt:
                say(f"interrupted: {len(run.outcomes)} of {len(run.problems)} are done; a rerun skips them")
    except NoGpuError as error:
        hint = f"\n{_shipped_hint([each.problem for each in run.entries])}" if run.entries else ""
        raise NoGpuError(f"{error}.{hint}") from None
    outcomes = run.outcomes
    if prints:
        _report(session, outcomes, as_json)
    if len(outcomes) < len(run.problems):
        raise typer.Exit(ExitStatus.INTERRUPTED)
    if ranks:
        ranks.leave()
    if any(outcome.status == "failed" for outcome in outcomes):
        raise typer.Exit(ExitStatus.FOUND_SOMETHING)


def _report(session: "Session", outcomes: Sequence["Outcome"], as_json: bool) -> None:
    from lt_tuner.api import remarks
    from lt_tuner.commands.changes import change_of, print_changes
    from lt_tuner.commands.tables import print_json, print_legend, print_records

    if as_json:
        print_json(
            [
                {
                    "key": (record or outcome).problem.key,
                    "status": outcome.status,
                    "error": outcome.failure or None,
                    "record": record and record.model_dump(mode="json"),
                    **(change_of(session.older, outcome, record).as_json() if session.older.paths else {}),
                }
                for outcome in outcomes
                for record in outcome.records or (None,)
            ]
        )
    elif records := list({each.problem: each for outcome in outcomes for each in outcome.records}.values()):
        print(session.target)
        print_records(records, details=len(records) <= _MOST_DETAILED)
        print_legend(records)
        if len(records) > _MOST_DETAILED:
            print("`lt-tuner show --details` adds each whole plan, and what the search tried.")
        if session.older.paths:
            print_changes(session.older, outcomes)
        print(f"Stored in {session.path}", flush=True)
    for message in remarks(outcomes):
        warn(message)
    for outcome in outcomes:
        if outcome.status == "failed":
            say(f"error: could not tune {outcome.problem}: {outcome.failure}")
        heuristic = outcome.record and outcome.record.heuristic
        if heuristic and heuristic.verdict == "unavailable":
            say(f"note: {outcome.problem}: {heuristic.detail}")


def _shipped_hint(problems: Sequence[Problem]) -> str:
    from lt_tuner.store.catalog import list_records
    from lt_tuner.store.locations import shipped_cache

    shapes = list(dict.fromkeys(problem.shape for problem in problems))
    shipped = [
        each for each in list_records(shipped_cache(), lambda _: None) if each.record.problem.shape in shapes
    ]
    if not shipped:
        return "No shipped record has such a shape; for those that do ship, see: lt-tuner show"
    cards = " and ".join(sorted({each.target.card for each in shipped}))
    command = f"lt-tuner show --shape {shapes[0]}" if len(shapes) == 1 else "lt-tuner show"
    return f"Records measured on the {cards} are shipped; see: {command}"
