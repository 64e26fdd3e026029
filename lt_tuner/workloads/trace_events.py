"""Streams the events of a Chrome trace, which may be huge, cut short or not quite JSON."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lt_tuner.workloads.findings import Findings

_LONGEST_EVENT = 2**20
_LONGEST_START = 256
_FIRST = re.compile(r'"traceevents"\s*:\s*\[|\A\s*\[(?=\s*\{)', re.IGNORECASE)
_NEXT = re.compile(r'\{\s*"(?:ph|name)"')
_LETTER = re.compile(r"[^\s,]")
# The profiler writes names as they are, control characters included.
_DECODER = json.JSONDecoder(strict=False)


def trace_events(blocks: Iterable[bytes], findings: Findings) -> Iterator[dict[str, Any]]:
    window = _Window(blocks)
    if not (first := window.find(_FIRST)):
        return
    window.at = first.end()
    while letter := window.find(_LETTER):
        if letter[0] == "]":
            return
        try:
            event, window.at = _DECODER.raw_decode(window.text, window.at)
        except (ValueError, RecursionError):
            if len(window.text) - window.at < _LONGEST_EVENT and window.extend():
                continue
            findings.skip_damaged("event")
            window.at += 1
            if not window.find(_NEXT):
                break
        else:
            if isinstance(event, dict):
                yield event
    findings.note("the trace is cut short")


class _Window:
    """The part of a stream that is in memory, and a position in it."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._pieces = codecs.iterdecode(blocks, "utf-8", "replace")
        self.text, self.at = "", 0

    def extend(self) -> bool:
        if piece := next(self._pieces, ""):
            self.text, self.at = self.text[self.at :] + piece, 0
        return bool(piece)

    def find(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves to the start of the next match, reading on as far as needed."""
        while not (found := pattern.search(self.text, self.at)):
            self.at = max(self.at, len(self.text) - _LONGEST_START)
            if not self.extend():
                return None
        self.at = found.start()
        return found
