"""CUB's scan as a rival. Unlike lt-tuner, it needs nvcc."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from benchmarks.harness import Rival


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built, source = f"{folder}/cub_scan.so", Path(__file__).with_suffix(".cu")
        flags = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def rival(inputs: Sequence[torch.Tensor]) -> Rival | None:
    """For fp32 vectors."""
    if not shutil.which("nvcc"):
        return None
    out, size = torch.empty_like(inputs[0]), ctypes.c_size_t()

    def scan(scratch: int, x: torch.Tensor) -> None:
        addresses = (scratch, ctypes.addressof(size), x.data_ptr(), out.data_ptr())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if status := _library().cub_scan(*map(ctypes.c_void_p, addresses), x.numel(), stream):
            raise RuntimeError(f"CUB's scan returned {status}")

    scan(0, inputs[0])
    scratch = out.new_empty(size.value, dtype=torch.uint8)
    return lambda launch: scan(scratch.data_ptr(), inputs[launch % len(inputs)])
