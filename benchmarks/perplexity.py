"""A real model's perplexity in bf16 and quantised: `python -m benchmarks.perplexity NAME`."""

import argparse
import warnings
from math import exp
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import torch
from transformers import AutoTokenizer

import lt_tuner
from benchmarks import harness
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.linear import QuantizedLinear

_WINDOW = 512


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "weights",
        nargs="*",
        default=["bf16", "fp8", "nvfp4", "q4k", "int4"],
        help="bf16, a format for `quantize`, or a quantised checkpoint of the model",
    )
    parser.add_argument("--text", type=Path, help="by default, the language reference that `help()` shows")
    parser.add_argument("--windows", type=int, default=32, help=f"of {_WINDOW} tokens, from the text's start")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "".join(topics.values())
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids
    windows = ids[0].unfold(0, _WINDOW, _WINDOW)[: arguments.windows, None].to(arguments.device)
    warnings.simplefilter("ignore", lt_tuner.LtTunerWarning)
    rows = []
    for weights in arguments.weights:
        is_checkpoint = weights not in ("bf16", *FORMATS)
        model = lt_tuner.load(weights if is_checkpoint else arguments.model, arguments.device, torch.bfloat16)
        if weights in FORMATS:
            lt_tuner.quantize(model, weights)
        if model.device.type == "cpu":  # where bf16 products may take fifty times as long
            model.float()
        layers = sum(isinstance(each, QuantizedLinear) for each in model.modules())
        rows.append(
            [weights, layers, f"{exp(fmean(float(model(each, labels=each).loss) for each in windows)):.2f}"]
        )
    harness.print_table(["weights", "quantised layers", "perplexity"], rows)


if __name__ == "__main__":
    main()
