"""Tunes an embedder on some requests, and counts its hits on fresh ones: `python -m benchmarks.embedder`."""

import argparse
import random
import subprocess
import sys
import tempfile
import time

import torch
from transformers import BertConfig, BertModel

from benchmarks import harness
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.problems.limits import DEFAULT_MODEL_BUDGET_S


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="fp32", choices=("fp32", "fp16", "bf16"))
    parser.add_argument("--requests", type=int, default=50, help="to tune on; four times as many are fresh")
    parser.add_argument("--batch", type=int, default=16, help="the most texts in a request")
    parser.add_argument("--length", type=int, default=256, help="the most tokens in a text")
    parser.add_argument("--budget", type=float, default=DEFAULT_MODEL_BUDGET_S)
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments)
        return
    with tempfile.TemporaryDirectory() as cache:
        run = [sys.executable, "-m", "lt_tuner", "run", "--cache", cache]
        program = ["--", sys.executable, "-m", "benchmarks.embedder", *sys.argv[1:], "--serve"]
        started = time.monotonic()
        tuning = ["--tune", "--budget", str(arguments.budget)]
        subprocess.run([*run, *tuning, *program, str(arguments.requests)], check=True)
        print(
            f"\n{harness.machine()}; tuned in {time.monotonic() - started:.0f} s. Fresh requests:", flush=True
        )
        subprocess.run([*run, *program, str(4 * arguments.requests)], check=True)


@torch.no_grad()
def serve(arguments: argparse.Namespace) -> None:
    with torch.device("cuda"):
        model = BertModel(BertConfig(), add_pooling_layer=False).to(TORCH_DTYPES[arguments.dtype]).eval()
    dice = random.Random(arguments.serve)
    for _ in range(arguments.serve):
        shape = dice.randint(1, arguments.batch), dice.randint(8, arguments.length)
        model(torch.randint(model.config.vocab_size, shape, device="cuda"))


if __name__ == "__main__":
    main()
