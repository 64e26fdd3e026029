"""Times compiled models under the backend, beside stock Inductor: `python -m benchmarks.decode`."""

import argparse
import gc
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from transformers import PreTrainedModel

import lt_tuner
from benchmarks import harness, limits
from benchmarks.decode_cases import CASES, Case, build, decoded, step_of
from benchmarks.decode_rivals import RIVALS, Decoder, Generator, Process
from benchmarks.models import MOST_ERROR_OVER_STOCK
from lt_tuner.checks.bench import weight_bytes

_ROUNDS, _GENERATIONS = 21, 3
_READ_BYTES = 2**30
# The kernels round a K type's weights twice, and rounding alone moves one row's ratio by up to 1.75.
_MOST_QUANTISED_ERROR = 2.0
# Of the logits' size. A few routing weights make most of a mixture's error, so its ratio is chance.
_MOST_MIXTURE_ERROR = 0.05

Rivals = dict[str, Process]
Logits = dict[str, torch.Tensor]


def main() -> None:
    names = {str(case): case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=names)
    parser.add_argument("--share", type=float, default=1.0, help="of the layers and the vocabulary")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compilations at once")
    parser.add_argument("--budget", type=float, help="also tunes each miss for so long")
    parser.add_argument("--generate", action="store_true", help="also times generate() at batch 1")
    arguments = parser.parse_args()
    cases = [names[name] for name in arguments.case or names]
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        os.environ["LT_TUNER_CACHE"] = directory
        entries = dict.fromkeys(each for case in cases for each in rivals_of(case))
        decoders = {each: Process(directory) for each in entries}
        generators = {
            (case, name): Process(directory)
            for case, name in entries
            if arguments.generate and case.batch * case.tokens == 1 and name != "descent"
        }
        models, expected = {}, {}
        for kind in dict.fromkeys((case.model, case.weights) for case, _ in entries):
            model = build(*kind, arguments.share)
            models |= {case: model for case, _ in entries if (case.model, case.weights) == kind}
            expected |= references(model, [case for case in cases if (case.model, case.weights) == kind])
            gc.collect()
            torch.cuda.empty_cache()
        jobs = [(Generator, *each) for each in generators.items()] + [
            (Decoder, *each) for each in decoders.items()
        ]
        with ThreadPoolExecutor(arguments.jobs) as pool:
            for made in [
                pool.submit(process.make, kind, models[case], case, name)
                for kind, (case, name), process in sorted(
                    jobs, key=lambda job: -models[job[1][0]].config.num_hidden_layers
                )
            ]:
                made.result()
        read_gb_s = read_rate()

        def measured(case: Case) -> list[object]:
            rivals = {name: decoders[own, name] for own, name in rivals_of(case)}
            read_us = weight_bytes(models[case]) / read_gb_s / 1e3
            found = measure(rivals, expected[case], Path(directory), arguments.budget, case.is_mixture)
            return row(case, rivals, read_us, *found)

        print(f"\n{harness.machine()}, which reads {read_gb_s:,.0f} GB/s; times in microseconds\n")
        gains = ["over stock", "over descent", "tuned, over stock", "tokens a second", "of bandwidth"]
        harness.print_table(
            ["case", *RIVALS, *gains, "error / stock's", "memory", "compile time"], map(measured, cases)
        )
        if generators:
            print("\ngenerate(), in tokens a second\n")
            rows = ([*each, generated_a_second(process)] for each, process in generators.items())
            harness.print_table(["case", "backend", "tokens a second"], rows)


def rivals_of(case: Case) -> list[tuple[Case, str]]:
    """Stock always has bf16 weights. Coordinate descent makes products of its own only for one row."""
    descent = [(case, "descent")] * (case.batch * case.tokens == 1 and not (case.weights or case.is_mixture))
    return [(case.dense, "stock"), *descent, (case, "lt-tuner")]


def references(model: PreTrainedModel, cases: list[Case]) -> dict[Case, Logits]:
    """A quantised model has no stock rival with its weights, so plain torch in bf16 stands in for one."""
    found: dict[Case, Logits] = {case: {} for case in cases}
    for name, dtype in (("fp32", torch.float32), ("stock", torch.bfloat16)):
        if wanted := [case for case in cases if case.weights or name == "fp32"]:
            plain = decoded(model, dtype)
            for case in wanted:
                found[case][name] = step_of(plain, case)().cpu()
    return found


def measure(
    rivals: Rivals, expected: Logits, directory: Path, budget: float | None, is_mixture: bool = False
) -> tuple[dict[str, float], float]:
    """Each rival's time, and our distance from a run in fp32 over stock's."""
    graphs = {name: (process, 0) for name, process in rivals.items()}
    logits = {name: process.call(Decoder.capture) for name, process in rivals.items()}
    if budget:
        rivals["lt-tuner"].call(Decoder.write_misses, misses := directory / "misses.json")
        lt_tuner.search(from_=misses, budget=budget, quiet=True)
        graphs["tuned"], logits["tuned"] = (rivals["lt-tuner"], 1), rivals["lt-tuner"].call(Decoder.capture)
    errors = {name: (each - expected["fp32"]).norm() for name, each in (logits | expected).items()}
    error = float(errors["lt-tuner"].maximum(errors.get("tuned", errors["lt-tuner"])) / errors["stock"])
    most = _MOST_QUANTISED_ERROR if "stock" in expected else MOST_ERROR_OVER_STOCK
    if is_mixture:
        most = float(_MOST_MIXTURE_ERROR * expected["fp32"].norm() / errors["stock"])
    if not error <= most:
        raise ArithmeticError(f"the logits' error is {error:.2f} times stock's")

    def sample(name: str) -> float:
        process, graph = graphs[name]
        return process.call(Decoder.time_us, graph)

    return harness.shuffled_rounds(graphs, _ROUNDS, sample), error


def row(case: Case, rivals: Rivals, read_us: float, times: dict[str, float], error: float) -> list[object]:
    ours = times["lt-tuner"]
    (own_s, own_bytes), (stock_s, stock_bytes) = (
        rivals[name].call(Decoder.costs) for name in ("lt-tuner", "stock")
    )
    return [
        case,
        *(round(times[name]) if name in times else None for name in RIVALS),
        *(f"{times[name] / ours:.3f}" if name in times else None for name in ("stock", "descent")),
        f"{times['stock'] / times['tuned']:.3f}" if "tuned" in times else None,
        f"{case.batch * case.tokens / ours * 1e6:,.0f}",
        f"{read_us / ours:.0%}",
        error,
        f"{own_bytes / stock_bytes:.3f}",
        own_s / stock_s,
    ]


def generated_a_second(process: Process) -> int:
    return round(median(process.call(Generator.tokens_a_second) for _ in range(_GENERATIONS)))


def read_rate() -> float:
    """In GB/s."""
    data = torch.randint(256, (_READ_BYTES,), dtype=torch.uint8, device="cuda")
    return _READ_BYTES / harness.gpu_us({"read": limits.read([data])}, 1)["read"] / 1e3


if __name__ == "__main__":
    main()
