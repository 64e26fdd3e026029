"""Tunes gemm-suite.csv, then times the dispatcher beside torch: `python -m benchmarks.gemm_suite`."""

import argparse
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import lt_tuner
from benchmarks import harness, plot
from benchmarks.products import Product
from lt_tuner import Problem, dispatcher
from lt_tuner.cuda.device import card
from lt_tuner.errors import first_line
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.matmul.rewrites.solver import scratch_limit
from lt_tuner.problems.alignment import unaligned_sizes
from lt_tuner.problems.limits import DEFAULT_BUDGET_S
from lt_tuner.solvers.cublaslt.product import WORKSPACE_LIMIT
from lt_tuner.tuning.worker.buffers import planned_bytes

SUITE = Path(__file__).with_name("gemm-suite.csv")
PEERS = {"nvmath": Product.nvmath, "compile": Product.compiled}
REST_S = 0.2
LOAD_S = 0.6

Times = dict[str, float]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from", dest="suite", default=SUITE)
    parser.add_argument("--cache", help="records that it already holds are not tuned again")
    parser.add_argument("--budget", type=float, default=DEFAULT_BUDGET_S)
    parser.add_argument("--peer", action="append", default=[], choices=PEERS)
    parser.add_argument("--plot", help="an SVG file for the gains")
    arguments = parser.parse_args()

    records = lt_tuner.search(from_=arguments.suite, cache=arguments.cache, budget=arguments.budget)
    dispatcher.configure(strict=True)
    times, spaced, loaded = zip(*(measure(record.problem, arguments.peer) for record in records), strict=True)
    gains = {
        "lt-tuner": gains_of("lt-tuner", times),
        "after a kernel": gains_of("lt-tuner", spaced),
        "under load": gains_of("lt-tuner", loaded),
        **{name: gains_of(name, times) for name in arguments.peer},
    }

    print(f"\n{harness.machine()}; times in microseconds, gains over torch\n")
    harness.print_table(
        ["problem", "torch", "lt-tuner", "gain", "after a kernel", "under load", *arguments.peer, "plan"],
        (
            [name_of(record.problem), each["torch"], each["lt-tuner"], *row, record.summary]
            for record, each, *row in zip(records, times, *gains.values(), strict=True)
        ),
    )
    print()
    for name, column in gains.items():
        if measured := [gain for gain in column if gain]:
            harness.summarise(f"{name} on {len(measured)} problems", measured)
    if arguments.plot:
        rows = zip(records, gains["after a kernel"], strict=True)
        title = f"Speed over torch, after an ordinary kernel: {harness.machine()}"
        plot.write_gains(
            arguments.plot, title, [(name_of(each.problem), gain, each.solver) for each, gain in rows]
        )
    print(f"longest search: {max(record.effort.seconds for record in records):.1f} s")
    shares = [record.effort.peak_bytes / memory_allowed(record.problem) for record in records]
    print(f"highest peak of memory: {max(shares):.2f} of rotated operands, reference and workspace")


def measure(problem: Problem, peers: list[str]) -> tuple[Times, Times, Times]:
    """All rivals in a burst from idle; then torch and lt-tuner after a kernel, and under sustained load."""
    product = Product(problem)
    pair = {"torch": product.rival(product.torch), "lt-tuner": product.rival(product.ours)}
    rivals = dict(pair)
    for name in peers:
        try:
            rivals[name] = product.rival(PEERS[name](product))
        except Exception as error:
            print(f"{name} cannot run {problem}: {first_line(error)}", file=sys.stderr)
    time.sleep(REST_S)
    times = harness.gpu_us(rivals, len(product.weights))
    print(name_of(problem), *(f"{name} {us:.2f}" for name, us in times.items()), sep=", ", file=sys.stderr)
    time.sleep(REST_S)
    spaced = harness.gpu_us_after_kernel(pair, len(product.weights))
    return times, spaced, harness.gpu_us(pair, len(product.weights), load_s=LOAD_S)


def gains_of(name: str, times: Iterable[Times]) -> list[float | None]:
    return [each["torch"] / each[name] if name in each else None for each in times]


def memory_allowed(problem: Problem) -> int:
    """With the reference counted in float64, where the search's own plan counts it in fp32."""
    planned = planned_bytes(OPERATIONS[problem.op], problem, card(0).l2_bytes)
    workspace = max(WORKSPACE_LIMIT, scratch_limit(problem) if unaligned_sizes(problem) else 0)
    return planned + 4 * problem.batch * problem.m * problem.n + workspace


def name_of(problem: Problem) -> str:
    return f"{problem.shape} {problem.dtype} {problem.layout}"


if __name__ == "__main__":
    main()
