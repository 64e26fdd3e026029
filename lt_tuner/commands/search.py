"""`lt-tuner search`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import ExitStatus, say
from lt_tuner.errors import InputError, NoGpuError
from lt_tuner.problems import Problem
from lt_tuner.problems.limits import DEFAULT_BUDGET_S

if TYPE_CHECKING:
    from lt_tuner.tuning.session import Outcome, Session


def search(
    context: typer.Context,
    shape: options.Shapes = None,
    files: options.Files = None,
    op: options.Op = None,
    dtype: options.Dtype = None,
    dtype_b: options.DtypeB = None,
    layout: options.Layout = None,
    out_dtype: options.OutDtype = None,
    scale_mode: options.ScaleMode = None,
    fast_accum: options.FastAccum = None,
    epilogue: options.Epilogue = None,
    batch: options.Batch = None,
    scale_layout: options.ScaleLayout = None,
    dim: options.Dim = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="For each problem.")] = DEFAULT_BUDGET_S,
    match_torch: Annotated[
        bool, typer.Option("--match-torch", help="Admit only plans whose bits equal torch's on random data.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Search again where a record would do.")] = False,
    cache: options.Cache = None,
    device: options.Device = "0",
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: options.Json = False,
) -> None:
    """Verify and time candidates for each problem, and store the winner."""
    from lt_tuner.api import device_index, make_ask
    from lt_tuner.store.locations import user_cache
    from lt_tuner.tuning.progress import search_with_progress
    from lt_tuner.tuning.session import Session
    from lt_tuner.workloads import collect_problems

    problems = collect_problems(shape or [], files or [], options.problem_options(context))
    if not problems:
        raise InputError("nothing to tune: give --shape MxNxK or --from FILE")
    ask = make_ask(budget, match_torch, force)
    try:
        session = Session(user_cache(cache), device_index(device))
    except NoGpuError as error:
        raise NoGpuError(f"{error}.\n{_shipped_hint(problems)}") from None
    outcomes: list[Outcome] = []
    with session:
        try:
            for outcome in search_with_progress(session, problems, ask, quiet):
                outcomes.append(outcome)
        except KeyboardInterrupt:
            say(f"interrupted: {len(outcomes)} of {len(problems)} are done; a rerun skips them")
    _report(session, outcomes, as_json)
    if len(outcomes) < len(problems):
        raise typer.Exit(ExitStatus.INTERRUPTED)
    if any(outcome.record is None for outcome in outcomes):
        raise typer.Exit(ExitStatus.FOUND_SOMETHING)


def _report(session: "Session", outcomes: Sequence["Outcome"], as_json: bool) -> None:
    from lt_tuner.api import torch_is_wrong
    from lt_tuner.commands.tables import print_json, print_records

    records = [outcome.record for outcome in outcomes if outcome.record]
    if as_json:
        print_json(
            [
                {
                    "key": outcome.problem.key,
                    "status": outcome.status,
                    "error": outcome.failure or None,
                    "record": outcome.record and outcome.record.model_dump(mode="json"),
                }
                for outcome in outcomes
            ]
        )
    elif records:
        print_records(str(session.target), records)
        print(f"Stored in {session.path}")
    for outcome in outcomes:
        if outcome.record is None:
            say(f"error: could not tune {outcome.problem}: {outcome.failure}")
        elif outcome.record.torch.verdict == "wrong":
            say(f"warning: {torch_is_wrong(outcome.record)}")
        elif (heuristic := outcome.record.heuristic) and heuristic.verdict == "unavailable":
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
