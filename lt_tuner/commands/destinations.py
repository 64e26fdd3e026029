"""Vets the files that a command is to write, before it spends any time."""

from pathlib import Path

import typer

from lt_tuner.commands import options
from lt_tuner.errors import InputError


def check_destinations(context: typer.Context, *paths: Path | None) -> None:
    """Each must be writable, and be neither one of the command's inputs nor another of its outputs."""
    from lt_tuner.store.output_file import check_writable, replaced_file

    taken = {replaced_file(each): "it is also given to --from" for each in options.workload(context).files}
    for path in filter(None, paths):
        check_writable(path)
        if (file := replaced_file(path)) and file in taken:
            raise InputError(f"cannot write {path}: {taken[file]}")
        taken[file] = "it is given for two outputs"
