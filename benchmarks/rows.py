"""Times one decoder layer's fused products at each number of rows: `python -m benchmarks.rows`."""

import argparse
import tempfile
from copy import deepcopy
from functools import partial

import torch

from benchmarks import harness
from benchmarks.formats import random_weight
from lt_tuner import dispatcher
from lt_tuner.formats.table import FORMATS

HIDDEN, KEYS, INNER = 4096, 1024, 14336  # Llama-3-8B's
SHAPES = [(n, HIDDEN) for n in (HIDDEN, KEYS, KEYS, HIDDEN, INNER, INNER)] + [(HIDDEN, INNER)]
EDGES = (8, 16, 24, *range(32, 257, 16), 288, 320, 384, 448, 512)  # after which a tile or a kernel may change
_COPIES = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append", choices=FORMATS)
    names = parser.parse_args().format or ["int4", "q4k", "fp8"]
    with tempfile.TemporaryDirectory() as cache:
        dispatcher.configure(cache=cache)
        times = [measure(name) for name in names]
    print(f"\n{harness.machine()}; times in microseconds\n")
    harness.print_table(
        ["rows", *(f"{name}{more}" for name in names for more in ("", ", one more row"))],
        (
            [m, *(cell for each in times for cell in (each[m], f"{each[m + 1] / each[m] - 1:+.0%}"))]
            for m in EDGES
        ),
    )


def measure(name: str) -> dict[int, float]:
    weights = [random_weight(name, n, k)[0] for n, k in SHAPES]
    layers = [deepcopy(weights) for _ in range(_COPIES)]
    norm = dispatcher.RMSNorm(torch.ones(HIDDEN, device="cuda", dtype=torch.bfloat16))

    def layer(x: torch.Tensor, launch: int) -> torch.Tensor:
        *qkv, o, gate, up, down = layers[launch % _COPIES]
        x = dispatcher.fused_linear(dispatcher.multi_linear(x, qkv, norm=norm)[0], o, residual=x)
        return dispatcher.fused_linear(dispatcher.gated_linear(x, gate, up, norm=norm), down, residual=x)

    times = {}
    for edge in EDGES:
        rivals = {str(m): partial(layer, torch.randn(m, HIDDEN).to(norm.weight)) for m in (edge, edge + 1)}
        times |= {int(m): us for m, us in harness.gpu_us(rivals, _COPIES, rounds=5).items()}
    return times


if __name__ == "__main__":
    main()
