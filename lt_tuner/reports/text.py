"""Markdown tables, and the writing of a command's output to a file."""

import os
import re
import secrets
import stat
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from lt_tuner.errors import CacheError, InputError
from lt_tuner.store import cache_file
from lt_tuner.store.locations import PathLike

# An underscore inside a word starts no emphasis, so names such as fp8_e4m3 stay readable.
# GitHub makes links of bare addresses, which the last three break.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@", re.IGNORECASE)
_OPEN_STREAM = re.compile(r"-|/dev/std(?P<name>out|err)|(?:/dev|/proc/self)/fd/(?P<number>[0-9]{1,6})")


def one_line(text: str) -> str:
    """Line breaks, and characters that a terminal would act on, become spaces."""
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def markdown_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def markdown_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, figures: Collection[str] = ()
) -> str:
    """Every cell is shown as plain text. The columns named in `figures` are set to the right."""
    head, *body = ([markdown_text(str(cell)) for cell in row] for row in (headings, *rows))
    rule = ["---:" if heading in figures else "---" for heading in headings]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, rule, *body))


def write_text(path: PathLike, text: str) -> None:
    """In UTF-8. A file keeps its old content unless all of the new was written. "-" is standard output."""
    given, content = Path(os.path.expanduser(path)), text.encode(errors="replace")
    try:
        if stream := _OPEN_STREAM.fullmatch(str(given)):
            # Opening it again would empty a file that the shell appends to.
            descriptor = int(stream["number"] or (2 if stream["name"] == "err" else 1))
            with open(descriptor, "wb", closefd=False) as opened:
                opened.write(content)
        elif given.exists() and not given.is_file():
            given.write_bytes(content)
        elif _is_cache_file(given):
            raise InputError(f"cannot write {path}: it is an lt-tuner cache file, and holds measured records")
        else:
            _replace(Path(os.path.realpath(given)), content)
    except BrokenPipeError:
        raise  # the reader has seen enough, and typer ends quietly
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"cannot write {path}: a part of its path is a file, not a directory") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _is_cache_file(path: Path) -> bool:
    try:
        return cache_file.read(path) is not None
    except CacheError:
        # A damaged file, or one of a newer format, may still be mended or read.
        return path.is_file() and bool(re.search(r"_\d+sm_cublaslt-\d+\.", os.path.realpath(path)))


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = None
    if path.exists():
        with path.open("ab") as old:  # a rename alone would not heed a read-only file
            mode = stat.S_IMODE(os.fstat(old.fileno()).st_mode)
    draft = path.with_name(f".lt-tuner-{secrets.token_hex(4)}.tmp")
    try:
        draft.write_bytes(content)
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
