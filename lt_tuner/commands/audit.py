from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import ExitStatus, say
from lt_tuner.errors import InputError

if TYPE_CHECKING:
    from lt_tuner.checks.audit import Audited

_OUT = options.option("DIR", "Where to write a script that reproduces each fault.", *options.OUT_NAMES)
_VERDICTS = {
    "wrong": "WRONG",
    "failed": "could not be tested",
    "unavailable": "not in torch",
    "right": "right",
}


@options.takes_problems
def audit(
    context: typer.Context,
    out: Annotated[Path, _OUT] = Path("lt-tuner-audit"),
    device: options.Device = "0",
    as_json: options.Json = False,
) -> None:
    """Test whether torch's own results are right.

    Any size may be a range with a step, as in --shape 16x256x1024-32768:8.
    """
    from lt_tuner.api import device_index
    from lt_tuner.checks import audit as audits
    from lt_tuner.tuning.progress import counted
    from lt_tuner.tuning.supervisor import Supervisor

    problems = audits.problems_to_audit(options.workload(context), options.problem_options(context))
    if not problems:
        raise InputError("nothing to audit: give --shape MxNxK, --from FILE or --model NAME")
    if (out := out.expanduser()).exists() and not out.is_dir():
        raise InputError(f"reproducers need a directory, and {out} is a file")
    results: list[Audited] = []
    with Supervisor(device_index(device)) as supervisor:
        try:
            for problem in counted(problems, "auditing"):
                results.append(result := audits.audit(supervisor, problem))
                if result.verdict == "wrong":
                    results[-1] = audits.with_reproducer(result, supervisor.target, out)
        except KeyboardInterrupt:
            say(f"interrupted after {len(results):,} of {len(problems):,}")
            raise typer.Exit(ExitStatus.INTERRUPTED) from None
        finally:
            _report(results, str(supervisor.target), as_json)
    verdicts = {result.verdict for result in results}
    if verdicts == {"unavailable"}:
        raise InputError(f"nothing was audited: {results[0].detail}")
    if verdicts & {"wrong", "failed"}:
        raise typer.Exit(ExitStatus.FOUND_SOMETHING)


def _report(results: Sequence["Audited"], target: str, as_json: bool) -> None:
    from lt_tuner.commands.tables import print_json, print_table

    if as_json:
        print_json(
            [
                {
                    "key": each.problem.key,
                    "verdict": each.verdict,
                    "detail": each.detail,
                    "reproducer": each.reproducer and str(each.reproducer),
                }
                for each in results
            ]
        )
        return
    if faults := [each for each in results if each.verdict in ("wrong", "failed")]:
        rows = [[each.problem.key, each.verdict, each.detail, str(each.reproducer or "")] for each in faults]
        print_table(["problem", "torch"], rows)
    counts = Counter(each.verdict for each in results)
    tally = ", ".join(f"{counts[name]:,} {text}" for name, text in _VERDICTS.items() if counts[name])
    print(f"{tally or 'Nothing was tested'}. {target}.")
    if counts["wrong"]:
        print("`lt-tuner search` finds a right plan for such a shape, and the dispatcher then runs it.")
