"""Times `lt_tuner.load` on a Q4_K_M file of random blocks: `python -m benchmarks.load`."""

import argparse
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import lt_tuner
from benchmarks import harness
from benchmarks.decode_cases import CONFIGS, write_q4_k_m


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CONFIGS, default="Llama-3-8B")
    name = parser.parse_args().model
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        size = (file := write_q4_k_m(CONFIGS[name], Path(directory))).stat().st_size
        seconds, *peaks = pool.submit(measure, file).result()
    print(f"\n{harness.machine()}\n")
    harness.print_table(
        ["model", "file, GB", "seconds", "card's peak / file", "host's peak / file"],
        [[name, size / 1e9, seconds, *(each / size for each in peaks)]],
    )


def measure(file: Path) -> tuple[float, int, int]:
    """In a new process. The host's peak is all of its resident memory, with torch and CUDA."""
    started = time.perf_counter()
    lt_tuner.load(file)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, torch.cuda.max_memory_reserved(), 1024 * int(peak_kib)


if __name__ == "__main__":
    main()
