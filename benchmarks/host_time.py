"""The host's time for a hit and for a miss, beside F.linear's: `python -m benchmarks.host_time`."""

import tempfile
from functools import partial

import torch
import torch.nn.functional as F

import lt_tuner
from benchmarks import harness
from lt_tuner import dispatcher
from lt_tuner.dispatcher.plans import loses_on_the_host

SHAPES = [(1, 1536, 1536), (32, 1024, 4096), (192, 2048, 1024)]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        table = f"{cache}/shapes.csv"
        with open(table, "w") as stream:
            print("m,n,k,epilogue", file=stream)
            for m, n, k in SHAPES:
                print(f"{m},{n},{k},none\n{m},{n},{k},bias", file=stream)
        records = lt_tuner.search(from_=table, dtype="bf16", layout="nt", budget=1, cache=cache, quiet=True)
        rows = [row for record in records for row in measure(record)]
    print(f"{harness.machine()}; microseconds on the host\n")
    harness.print_table(["problem", "call", "F.linear", "lt-tuner", "ratio", "route_torch"], rows)


def measure(record: lt_tuner.Record) -> list[list[object]]:
    problem, rows = record.problem, []
    for m in (problem.m, problem.m + 17):
        x, weight, bias = (
            torch.randn(shape, device="cuda").bfloat16()
            for shape in [(m, problem.k), (problem.n, problem.k), (problem.n,)]
        )
        tensors = (x, weight, bias if problem.has_bias else None)
        dispatcher.stats(reset=True)
        times = harness.host_us(
            {"torch": partial(F.linear, *tensors), "ours": partial(dispatcher.linear, *tensors)}
        )
        plan = f"torch, and in graphs {record.summary}" if loses_on_the_host(record) else record.summary
        call = "miss" if dispatcher.stats()["misses"] else f"hit: {plan}"
        with lt_tuner.route_torch():
            routed = harness.host_us({"routed": partial(F.linear, *tensors)})["routed"]
        name = f"{m}x{problem.n}x{problem.k}{' bias' * problem.has_bias}"
        rows.append([name, call, times["torch"], times["ours"], times["ours"] / times["torch"], routed])
    return rows


if __name__ == "__main__":
    main()
