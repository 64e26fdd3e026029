"""Streams text files as editors, shells and spreadsheets save them."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import chardet

from lt_tuner.errors import InputError

MAX_BYTES = 16 * 2**20  # of a file that is read whole

_BLOCK_BYTES = 2**18
_LONGEST_LINE = 2**16
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class TextFile:
    """One pass over a file or a pipe, with gzip undone, as UTF-8."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage = ""  # why a gzip stream ended early

    def blocks(self) -> Iterator[bytes]:
        blocks = self._unzipped()
        first = next(blocks)
        if first.startswith(_SPREADSHEETS):
            raise InputError(f"{self.path} is a spreadsheet or an archive: save it as CSV")
        encoding = chardet.detect(first, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        yield from map(str.encode, codecs.iterdecode(chain([first], blocks), encoding, "replace"))

    def whole(self, blocks: Iterable[bytes]) -> str:
        content = bytearray()
        for block in blocks:
            content += block
            if len(content) > MAX_BYTES:
                raise InputError(f"{self.path} is larger than the limit of {MAX_BYTES // 2**20} MiB")
        if self.damage:
            raise InputError(f"cannot read {self.path}: {self.damage}")
        if b"\0" in content:
            raise InputError(f"{self.path} is not a text file")
        # Joined files leave marks in the middle, DOS tools end with Ctrl-Z, and web pages add hidden spaces.
        return re.sub(r"\r\n?", "\n", re.sub("[\ufeff\u200b\x1a]", "", content.decode()))

    def _unzipped(self) -> Iterator[bytes]:
        block = bytearray()
        try:
            with self.path.open("rb") as file:
                stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
                # read() would lose what it had unpacked before a cut.
                while piece := stream.read1(_BLOCK_BYTES):
                    block += piece
                    if len(block) >= _BLOCK_BYTES:
                        yield bytes(block)
                        block.clear()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damage = "its gzip stream is cut short or damaged"
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {self.path}: {cause}") from None
        yield bytes(block)


def line_blocks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks of whole lines, in lower case and without NULs. A very long line may lose its start."""
    rest = b""
    for block in blocks:
        block = rest + block.replace(b"\0", b"").lower()
        end = (block.rfind(b"\n") + 1) or (block.rfind(b"\r") + 1)
        rest = block[end:][-_LONGEST_LINE:]
        yield block[:end]
    yield rest


def count_lines(block: bytes) -> int:
    """Counts the lines that are not blank."""
    return sum(map(bool, map(bytes.strip, block.splitlines())))
