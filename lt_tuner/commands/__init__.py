"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import lt_tuner
from lt_tuner.commands import audit, bench, check, doctor, export, report, run, search, shapes, show
from lt_tuner.commands.exits import ExitStatus, say, status_for, warn
from lt_tuner.errors import LtTunerError, LtTunerWarning

_FIRST_STEPS = """\b
To start:
  lt-tuner bench Qwen/Qwen3-0.6B           # times a model with and without lt-tuner
  lt-tuner run --tune -- python serve.py   # runs a program, then tunes it
  lt-tuner run -- python serve.py          # runs it with the winners
  lt-tuner search --shape 16x4096x4096     # tunes one GEMM

Only bench, run, search, check and audit need a GPU. `lt-tuner COMMAND --help` lists a command's options."""


class _GroupedCommand(TyperCommand):
    """Plain help with options under headings. Typer's rich help shows a switch as taking a `<bool>`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "option" and (row := parameter.get_help_record(ctx)):
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(row)
        for heading, rows in groups.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


app = typer.Typer(
    help="Find the fastest correct way to run the matrix products of PyTorch inference, and replay it.",
    epilog=_FIRST_STEPS,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command(cls=_GroupedCommand)(bench.bench)
app.command(cls=_GroupedCommand, context_settings={"allow_interspersed_args": False})(run.run)
app.command(cls=_GroupedCommand)(search.search)
app.command(cls=_GroupedCommand)(shapes.shapes)
app.command(cls=_GroupedCommand)(show.show)
app.command(cls=_GroupedCommand)(report.report)
app.command(cls=_GroupedCommand)(export.export)
app.command(cls=_GroupedCommand)(check.check)
app.command(cls=_GroupedCommand)(audit.audit)
app.command(cls=_GroupedCommand)(doctor.doctor)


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
    warnings.showwarning = lambda message, *_, **__: warn(message)
    try:
        app(prog_name="lt-tuner")
    except LtTunerError as error:
        say(f"error: {error}")
        sys.exit(status_for(error))
