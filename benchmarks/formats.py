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
from tests.format_data import by_name, random_stored
from tests.integer_data import random_layer

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama-3-8B's layers
ROWS = (1, 4, 8, 16)
# int4 itself has groups of 128, with zero points.
INT4 = {
    "g64": {"group_size": 64, "sym": False},
    "g32": {"group_size": 32, "sym": False},
    "q4_0": {"group_size": 32},
    "desc_act": {"desc_act": True},
}
_DRAWN_ROWS = 256  # of a weight, which are then repeated


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", choices=[*FORMATS, *INT4])
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    arguments = parser.parse_args()
    rows, ratios = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        dispatcher.configure(cache=cache)
        for name, (n, k) in product(arguments.format or [*FORMATS, *INT4], SHAPES):
            times = measure(name, n, k, getattr(torch, arguments.dtype))
            rows.append([name, f"{n}x{k}", times["read"], *(times[str(m)] for m in ROWS)])
            ratios[name] += [times[str(m)] / times["read"] for m in ROWS]
    print(f"\n{harness.machine()}; times in microseconds\n")
    harness.print_table(["format", "NxK", "read", *(f"M = {m}" for m in ROWS)], rows)
    print()
    harness.print_table(
        ["format", "time over read's, geometric mean", "worst"],
        ([name, geometric_mean(each), max(each)] for name, each in ratios.items()),
    )


def random_weight(name: str, n: int, k: int) -> tuple[dispatcher.QuantizedWeight, int]:
    """Returns a weight in that format or in one of `INT4`, and the size of its file."""
    if name in INT4:
        drawn, name = random_layer("compressed-tensors", _DRAWN_ROWS, k, **INT4[name])[0], "int4"
    else:
        drawn = by_name(name, random_stored(name, _DRAWN_ROWS, k))
    stored = {
        key: torch.cat([each] * (n // _DRAWN_ROWS)) if each.dim() > 1 else each for key, each in drawn.items()
    }
    stored |= {"weight_shape": torch.tensor([n, k])} if name == "int4" else {}
    tensors = (
        stored[key].cuda() if key in stored else None for key in FORMATS[name].stored + FORMATS[name].optional
    )
    return dispatcher.QuantizedWeight.from_stored(name, *tensors), sum(
        each.nbytes for each in stored.values()
    ) // 16 * 16


def measure(name: str, n: int, k: int, dtype: torch.dtype) -> dict[str, float]:
    weight, nbytes = random_weight(name, n, k)
    copies = harness.copies_past_l2(nbytes)
    weights = [deepcopy(weight) for _ in range(copies)]

    def linear(x: torch.Tensor, launch: int) -> torch.Tensor:
        return dispatcher.linear(x, weights[launch % copies])

    rivals = {str(m): partial(linear, torch.randn(m, k, device="cuda", dtype=dtype)) for m in ROWS}
    files = [torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda") for _ in range(copies)]
    times = harness.gpu_us(rivals | (reads := limits.reads(files)), copies, rounds=11)
    return times | {"read": min(times[each] for each in reads)}


if __name__ == "__main__":
    main()
