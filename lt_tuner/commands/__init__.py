"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
import warnings
from typing import Annotated

import typer

import lt_tuner
from lt_tuner.commands import audit, check, doctor, export, report, run, search, shapes, show
from lt_tuner.commands.exits import ExitStatus, say, status_for
from lt_tuner.errors import LtTunerError, LtTunerWarning

app = typer.Typer(
    help="Find the fastest correct way to run your matrix products, and store it for the dispatcher.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(shapes.shapes)
app.command()(search.search)
app.command()(check.check)
app.command()(audit.audit)
app.command()(show.show)
app.command()(report.report)
app.command()(export.export)
app.command()(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lt-tuner {lt_tuner.__version__}")
        raise typer.Exit(ExitStatus.FINE)


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.simplefilter("always", LtTunerWarning)
    warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
    try:
        app(prog_name="lt-tuner")
    except LtTunerError as error:
        say(f"error: {error}")
        sys.exit(status_for(error))
