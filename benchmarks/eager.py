"""Times eager `generate()` under `lt-tuner run`, beside stock torch: `python -m benchmarks.eager`."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import lt_tuner
from benchmarks import harness
from benchmarks.decode_cases import CACHED_TOKENS, CONFIGS, build
from lt_tuner.checks.bench import random_prompt
from lt_tuner.integrations.torch import route_torch

_NEW_TOKENS, _ROUNDS = 16, 11


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Llama-3-8B", choices=CONFIGS)
    parser.add_argument("--batch", type=int, action="append")
    parser.add_argument("--budget", type=float, default=2.0)
    parser.add_argument("--stage", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        model = build(arguments.model, "", 1.0)
        print(f"\n{harness.machine()}; {arguments.stage}, in tokens a second\n")
        rows = [measure(model, batch) for batch in arguments.batch or [1]]
        harness.print_table(["batch", "stock", "under run", "gain"], rows)
        return
    with tempfile.TemporaryDirectory() as cache:
        run = [sys.executable, "-m", "lt_tuner", "run", "--cache", cache]
        program = ["--", sys.executable, "-m", "benchmarks.eager", *sys.argv[1:], "--stage"]
        subprocess.run([*run, "--tune", "--budget", str(arguments.budget), *program, "untuned"], check=True)
        subprocess.run([*run, *program, "tuned"], check=True)


def measure(model: torch.nn.Module, batch: int) -> list[object]:
    """One process takes both parts, since two differ by several percent on the host."""
    ids = random_prompt(model, batch, CACHED_TOKENS)
    generate = partial(
        model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0
    )

    def seconds(name: str) -> float:
        for switch in list(route_torch._switches):
            switch.undo()
        if name == "routed":
            lt_tuner.route_torch()
        generate(max_new_tokens=2)
        torch.cuda.synchronize()
        started = time.perf_counter()
        generate(max_new_tokens=_NEW_TOKENS, min_new_tokens=_NEW_TOKENS)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    times = harness.shuffled_rounds(["stock", "routed"], _ROUNDS, seconds)
    rates = (batch * _NEW_TOKENS / times[name] for name in ("stock", "routed"))
    return [batch, *rates, f"{times['stock'] / times['routed']:.3f}"]


if __name__ == "__main__":
    main()
