"""Tunes a range of M, also batch-invariant, and times random values in it: `python -m benchmarks.ranges`."""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import lt_tuner
from benchmarks import harness
from benchmarks.products import Product
from lt_tuner import Problem, dispatcher
from lt_tuner.problems import ProblemOptions, make_problem
from lt_tuner.problems.limits import DEFAULT_BUDGET_S

_VALUES = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="1-512x4096x4096")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_S)
    arguments = parser.parse_args()
    whole = make_problem(arguments.shape, ProblemOptions(op="linear", dtype="bf16"))
    with tempfile.TemporaryDirectory() as free, tempfile.TemporaryDirectory() as invariant:
        caches = {"tuned": free, "invariant": invariant}
        for name, cache in caches.items():
            started = time.monotonic()
            records = lt_tuner.search(
                arguments.shape,
                op="linear",
                dtype="bf16",
                budget=arguments.budget,
                batch_invariant=cache == invariant,
                cache=cache,
                quiet=True,
            )
            print(f"{name}: {len(records)} intervals in {time.monotonic() - started:.0f} s")
        dispatcher.stats(reset=True)
        drawn = sorted(random.sample(whole.rows, min(_VALUES, len(whole.rows))))
        times = {m: measure(whole.at(m), caches) for m in dict.fromkeys([whole.rows[0], *drawn])}
    print(f"\n{harness.machine()}; times in microseconds; {dispatcher.stats()['misses']} misses\n")
    harness.print_table(["M", "torch", *caches], ([m, *each.values()] for m, each in times.items()))
    for above, below in (("torch", "tuned"), ("torch", "invariant"), ("invariant", "tuned")):
        harness.summarise(f"{above} / {below}", [times[m][above] / times[m][below] for m in drawn])


@contextmanager
def using(cache: str) -> Iterator[None]:
    dispatcher.configure(cache=cache)
    yield


def measure(problem: Problem, caches: dict[str, str]) -> dict[str, float]:
    product = Product(problem)
    rivals = {"torch": product.rival(product.torch)}
    for name, cache in caches.items():
        with using(cache):
            rivals[name] = product.rival(product.ours)
    settings = {name: partial(using, cache) for name, cache in caches.items()}
    return harness.gpu_us(rivals, len(product.weights), rounds=15, captured_under=settings)


if __name__ == "__main__":
    main()
