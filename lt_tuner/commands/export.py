from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lt_tuner.commands import options
from lt_tuner.commands.exits import say, warn
from lt_tuner.commands.options import check_destinations, option
from lt_tuner.errors import InputError
from lt_tuner.problems.spelling import choose

if TYPE_CHECKING:
    from lt_tuner.reports.entries import CardEntries

_FORMATS = {"csv": "", "markdown": "md", "tunableop": ""}

Format = Annotated[
    str | None, option("NAME", f"{', '.join(_FORMATS)}. Default: by --out's name, or else csv.", "--format")
]
Out = Annotated[
    Path | None, option("FILE", "The file to write. Default: standard output.", *options.OUT_NAMES)
]
TorchVersion = Annotated[
    str | None,
    option("X.Y.Z", "tunableop: the torch that will replay it. Default: this one from 2.14, or else 2.14.1."),
]
Workspace = Annotated[
    int | None,
    option("MIB", "tunableop: the workspace that you will give torch. Default: 1.", min=1, max=1024),
]


@options.takes_problems
def export(
    context: typer.Context,
    format_name: Format = None,
    out: Out = None,
    cache: options.Cache = None,
    shipped: options.Shipped = False,
    card: options.Card = None,
    torch_version: TorchVersion = None,
    workspace: Workspace = None,
) -> None:
    """Write stored records as CSV, Markdown or a TunableOp file."""
    from lt_tuner.commands.selection import chosen_cards
    from lt_tuner.reports import tables

    kind = _implied_format(out) if format_name is None else choose("format", format_name, _FORMATS)
    if kind != "tunableop" and (torch_version is not None or workspace is not None):
        raise InputError("--torch-version and --workspace go with --format tunableop")
    check_destinations(context, out)
    cards = chosen_cards(context, cache, shipped, card)
    if kind == "tunableop":
        _export_tunableop(cards, out, torch_version, workspace)
    else:
        _write(out, tables.csv_text(cards) if kind == "csv" else tables.markdown(cards))


def _implied_format(out: Path | None) -> str:
    name = out.name.lower() if out else ""
    if name.endswith((".md", ".markdown")):
        return "markdown"
    # torch's own files end in .csv too, as in tunableop_results0.csv.
    return "tunableop" if "tunableop" in name else "csv"


def _export_tunableop(
    cards: list["CardEntries"], out: Path | None, torch_version: str | None, workspace_mib: int | None
) -> None:
    from lt_tuner.reports import tunableop
    from lt_tuner.reports.units import plural

    if len(cards) > 1:
        names = ", ".join(each.target.file_name.removesuffix(".json") for each in cards)
        raise InputError(f"a TunableOp file is for one card and cuBLASLt version: give --card one of {names}")
    required = tunableop.validators(cards[0], torch_version)
    mib = workspace_mib or tunableop.TORCHS_WORKSPACE_MIB
    results = tunableop.results(cards[0].entries, mib)
    for line in results.omissions():
        say(line)
    if not results.rows:
        raise InputError("none of these records has a plain cuBLASLt winner that TunableOp can replay")
    _write(out, results.text(required))
    say(
        f"Wrote {plural(len(results.rows), 'row')}, which torch accepts only if it is version "
        f"{required['PT_VERSION']} on {cards[0].target}."
    )
    searched = {entry.record.effort.torch_version.partition("+")[0] for entry in cards[0].entries}
    if required["PT_VERSION"] not in searched:
        warn(
            f"no record was searched under torch {required['PT_VERSION']}, which may bring another "
            "cuBLASLt (2.14.1 brings 13.1.1) and then refuses the file: search again under that torch"
        )
    if mib > tunableop.TORCHS_WORKSPACE_MIB:
        warn(
            f"replay it with CUBLASLT_WORKSPACE_SIZE={1024 * mib} and "
            f"CUBLAS_WORKSPACE_CONFIG=:1024:{mib}, or torch may leave outputs unwritten, with no error"
        )


def _write(out: Path | None, text: str) -> None:
    from lt_tuner.store.output_file import write_text

    if out is None:
        typer.echo(text.encode(errors="replace"), nl=False)  # as bytes, so it is UTF-8 in any locale
    else:
        write_text(out, text)
