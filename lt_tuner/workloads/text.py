"""Reads text files as editors, shells and spreadsheets save them."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from lt_tuner.errors import InputError

MAX_BYTES = 16 * 2**20

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as stream:
            if stream.peek(2)[:2] == b"\x1f\x8b":
                content = gzip.GzipFile(fileobj=stream).read(MAX_BYTES + 1)
            else:
                content = stream.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB for a list of shapes")
    if content.startswith(_SPREADSHEETS):
        raise InputError(f"{path} is a spreadsheet or an archive: save it as CSV")
    text = _decode(content)
    if "\0" in text:
        raise InputError(f"{path} is not a text file")
    # Joined files leave marks in the middle, DOS tools end with Ctrl-Z, and web pages add invisible spaces.
    return re.split(r"\r\n|\r|\n", re.sub("[\ufeff\u200b\x1a]", "", text))


def _decode(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return content.decode(encoding, errors="replace")
    if len(content) > 1 and content[:2].count(0) == 1:
        return content.decode("utf-16-be" if content[0] == 0 else "utf-16-le", errors="replace")
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")
