"""Times `lt_tuner.generate` by the clock, on whole models: `python -m benchmarks.generate`."""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial

from transformers import PreTrainedModel

import lt_tuner
from benchmarks import harness
from benchmarks.decode_cases import CACHED_TOKENS, CONFIGS, DESC_ACT, GGUF, NEW_TOKENS, build
from lt_tuner import dispatcher
from lt_tuner.checks.bench import random_prompt, timed

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50}
# For each model and its weights: the batch, the prompt's length and other options.
RUNS = {
    "Llama-3-8B": [
        (1, CACHED_TOKENS, {}),
        (1, CACHED_TOKENS, SAMPLING),
        (8, CACHED_TOKENS, {}),
        (8, 1920, {}),
        *((batch, CACHED_TOKENS, {}) for batch in (32, 128, 256)),
    ],
    "Llama-3.2-1B": [(batch, CACHED_TOKENS, {}) for batch in (1, 8, 32)],
    **{f"Llama-3-8B:{each}": [(batch, CACHED_TOKENS, {}) for batch in (1, 8)] for each in (GGUF, DESC_ACT)},
    "Llama-3-8B:int4": [(batch, CACHED_TOKENS, {}) for batch in (1, 8, 32, 64, 128, 256)],
    "Llama-3-8B:q4k": [(batch, CACHED_TOKENS, {}) for batch in (32, 64, 128, 256)],
    "Llama-3-8B:fp8": [(batch, CACHED_TOKENS, {}) for batch in (8, 32, 64)],
    **{
        name: [(batch, CACHED_TOKENS, {}) for batch in (1, 8)]
        for name in (f"Qwen3-30B-A3B:{GGUF}", "gpt-oss-20b:mxfp4")
    },
}
HEADINGS = [
    "model",
    "batch",
    "prompt",
    "tokens a second",
    "step, µs",
    "first token, ms",
    "first call, s",
    "GB",
    "of bandwidth",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help=f"one of {', '.join(CONFIGS)}, and any :FORMAT")
    names = parser.parse_args().model or RUNS
    with tempfile.TemporaryDirectory() as cache:
        dispatcher.configure(cache=cache)
        rows = [row for name in names for row in measure(name, build(*name.partition(":")[::2], 1.0))]
    print(f"\n{harness.machine()}\n")
    harness.print_table(HEADINGS, rows)


def measure(name: str, model: PreTrainedModel) -> Iterator[list[object]]:
    for batch, prompt, options in RUNS.get(name, [(1, CACHED_TOKENS, {})]):
        found = timed(
            model,
            partial(lt_tuner.generate, model),
            random_prompt(model, batch, prompt),
            NEW_TOKENS,
            **options,
        )
        step_s = (batch * NEW_TOKENS / found.tokens_a_second - found.first_token_s) / (NEW_TOKENS - 1)
        figures = (
            round(found.tokens_a_second),
            round(step_s * 1e6),
            found.first_token_s * 1e3,
            found.first_call_s,
        )
        yield [
            name + ", sampling" * bool(options),
            batch,
            prompt,
            *figures,
            found.peak_bytes / 1e9,
            f"{found.bandwidth:.0%}",
        ]


if __name__ == "__main__":
    main()
