"""Tells the kinds of shape file apart by their content."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from types import ModuleType

from lt_tuner.errors import InputError
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.workloads import cublaslt_log, own_json, table, trace, tunableop
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.text import MAX_BYTES, TextFile

MAX_PREAMBLE_BYTES = 2**30

_LONGEST_MARK = 256
# The kinds that are never held whole. Each has `is_in`, which is given lower case, `read` and `IF_EMPTY`.
_STREAMED = (trace, cublaslt_log, tunableop)


def read_file(path: Path, options: ProblemOptions) -> list[WorkloadEntry]:
    """Each problem once, in order of first appearance. `options` fill in what the file leaves unsaid."""
    file, findings = TextFile(path), Findings(str(path))
    blocks = file.blocks()
    kind, head = _recognise(blocks, findings)
    if kind:
        kind.read(chain(head, blocks), options, findings)
        findings.note(file.damage)
        return findings.finish(kind.IF_EMPTY)
    content = file.whole(head)
    if own_json.START.search(content):
        own_json.read_json(content, options, findings)
        return findings.finish(own_json.IF_EMPTY)
    table.read_table(content, options, findings)
    return findings.finish(table.IF_EMPTY)


def _recognise(blocks: Iterator[bytes], findings: Findings) -> tuple[ModuleType | None, list[bytes]]:
    """The file's kind, and the blocks that were read to find it, since a pipe gives them only once."""
    head: list[bytes] = []
    size, overlap = 0, b""
    for block in blocks:
        head.append(block)
        size += len(block)
        window = overlap + block.lower()
        if kind := next((kind for kind in _STREAMED if kind.is_in(window)), None):
            return kind, head
        overlap = window[-_LONGEST_MARK:]
        if size > MAX_PREAMBLE_BYTES:
            break
        # Too long for a table: this can only be other output before a log.
        while size > MAX_BYTES and len(head) > 2:
            findings.skip_other_output(head.pop(0).count(b"\n"))
    if size > MAX_BYTES:
        raise InputError(
            f"{findings.name} is larger than the limit of {MAX_BYTES // 2**20} MiB for a table or JSON, "
            f"and no log, trace or TunableOp row starts in its first {MAX_PREAMBLE_BYTES // 2**30} GiB"
        )
    return None, head
