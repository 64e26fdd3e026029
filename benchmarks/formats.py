"""Times each weight format, untuned, beside a read of its file's bytes: `python -m benchmarks.formats`."""

import argparse
import tempfile
from collections import defaultdict
from copy import deepcopy
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch

from benchmarks import harness, limits
from lt_tuner import dispatcher
from lt_tuner.formats.table import FORMATS
from tests.format_data import random_stored

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama-3-8B's layers
ROWS = (1, 4, 8, 16)
_DRAWN_ROWS = 256  # of a weight, which are then repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", choices=FORMATS)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    arguments = parser.parse_args()
    rows, ratios = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        dispatcher.configure(cache=cache)
        for name, (n, k) in product(arguments.format or FORMATS, SHAPES):
            times = measure(name, n, k, getattr(torch, arguments.dtype))
            rows.append([FORMATS[name], f"{n}x{k}", times["read"], *(times[str(m)] for m in ROWS)])
            ratios[name] += [times[str(m)] / times["read"] for m in ROWS]
    print(f"\n{harness.machine()}; times in microseconds\n")
    harness.print_table(["format", "NxK", "read", *(f"M = {m}" for m in ROWS)], rows)
    print()
    harness.print_table(
        ["format", "time over read's, geometric mean", "worst"],
        ([FORMATS[name], geometric_mean(each), max(each)] for name, each in ratios.items()),
    )


def measure(name: str, n: int, k: int, dtype: torch.dtype) -> dict[str, float]:
    drawn = (each.cuda() for each in random_stored(name, _DRAWN_ROWS, k))
    stored = [torch.cat([each] * (n // _DRAWN_ROWS)) if each.dim() else each for each in drawn]
    nbytes = sum(each.nbytes for each in stored) // 16 * 16
    copies, weight = harness.copies_past_l2(nbytes), dispatcher.QuantizedWeight.from_stored(name, *stored)
    weights = [deepcopy(weight) for _ in range(copies)]

    def linear(x: torch.Tensor, launch: int) -> torch.Tensor:
        return dispatcher.linear(x, weights[launch % copies])

    rivals = {str(m): partial(linear, torch.randn(m, k, device="cuda", dtype=dtype)) for m in ROWS}
    files = [torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda") for _ in range(copies)]
    return harness.gpu_us({**rivals, "read": limits.read(files)}, copies, rounds=11)


if __name__ == "__main__":
    main()
