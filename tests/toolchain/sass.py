"""Reads the machine code of a kernel, for what ptxas gets wrong."""

import re
import subprocess
import tempfile

import pytest

from lt_tuner.cuda import nvrtc


def listing(variant):
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(nvrtc.compile_source(variant, "sm_90a")[0])
        cubin.flush()
        return subprocess.run([nvdisasm, cubin.name], capture_output=True, text=True, check=True).stdout


def _twice_round_loops(lines):
    labels = {}
    for at, line in enumerate(lines):
        yield line
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = at
        elif (branch := re.search(r"BRA .*\((\.L\w+)\)", line)) and branch[1] in labels:
            loop = lines[labels[branch[1]] : at]
            # A wait's slow path lies after the end, and branches back too.
            yield from loop * (not any("EXIT" in each for each in loop))


def overwritten_operands(text):
    """The instructions that write to a register which a wgmma may still be reading."""
    groups, found = [set()], []
    for line in _twice_round_loops(text.splitlines()):
        if multiply := re.search(r"HGMMA\S* R\d+, R(\d+)", line):
            groups[-1].update(range(int(multiply[1]), int(multiply[1]) + 4))
            groups += [set()] * ("gsb0" in line)
        elif wait := re.search(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", line):
            groups = groups[-1 - int(wait[1]) :]
        elif write := re.search(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+) (?:P\w, )?R(\d+),", line):
            count = 4 if ".128" in write[1] else 2 if re.search(r"\.64|\.WIDE|CS2R", write[1]) else 1
            if set().union(*groups) & {int(write[2]) + each for each in range(count)}:
                found.append(line)
    return found
