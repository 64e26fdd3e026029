"""Times vLLM's engine with and without the plugin: `python -m benchmarks.serving`. It needs vLLM.

The engines start together from empty caches, and are then timed in turn. Weights are random.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median, quantiles
from typing import Any

import torch

import lt_tuner
from benchmarks import harness
from benchmarks.decode_cases import CONFIGS
from lt_tuner.adapters.pytorch import spin

_PROMPT, _NEW_TOKENS, _BATCHES, _LONG_PROMPT = 128, 256, (1, 8, 32), 4096
_CAPTURED = [1, 2, 4, *range(8, 257, 8)]
_SETTLING_STEPS, _TIMED_STEPS = 3, 3
_HOST_CYCLES = 40_000_000  # in which the host queues a whole step
_PROMPT_ROUNDS = 30  # for each round of steps, since the host disturbs prompts more
_NEW_LENGTHS = 16
_CACHE_TOKENS = 21_500
_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    # With no checkpoint to read these from, vLLM would quantise nothing.
    "modules_in_block_to_quantize": [
        *(f"self_attn.{name}_proj" for name in "qkvo"),
        *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    ],
}
_ENVIRONMENTS = {
    "vLLM": {"LT_TUNER_VLLM": "0"},
    "Marlin": {"LT_TUNER_VLLM": "0", "VLLM_DISABLED_KERNELS": "MacheteLinearKernel"},
    "plugin": {"LT_TUNER_VLLM": "1"},
}


class Engine:
    def __init__(self, folder: str, model: str, weights: str, layers: int | None) -> None:
        from vllm import LLM

        config = config_of(model, weights, layers)
        Path(folder, "config.json").write_text(json.dumps(config))
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        token_bytes = 4 * size * config["num_key_value_heads"] * config["num_hidden_layers"]
        is_short = weights == "invariant"  # whose ranges must cover every size
        self._llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            quantization="fp8" if weights == "fp8" else None,
            max_model_len=_LONG_PROMPT + 1,
            max_num_seqs=_CAPTURED[-1],
            max_num_batched_tokens=_CAPTURED[-1] if is_short else _LONG_PROMPT,
            enable_prefix_caching=False,
            kv_cache_memory_bytes=token_bytes * _CACHE_TOKENS,
            gpu_memory_utilization=0.01,  # beside a fixed cache, only a check of free memory
            compilation_config={"cudagraph_capture_sizes": _CAPTURED},
        )
        self._llm.apply_model(_randomise_codes)
        self._engine, self._ids = self._llm.llm_engine, map(str, count())
        self._vocabulary, self._random = range(config["vocab_size"]), random.Random(0)

    def steps(self) -> dict[str, float]:
        times = {}
        for batch in _BATCHES:
            times[f"step at batch {batch}"], times[f"on the GPU at batch {batch}"] = self._steps_us(batch)
        return times | {f"on the GPU, captured {batch}": time for batch, time in self._every_size()}

    def prompts(self) -> dict[str, float]:
        return {f"prompt of {length}": self._prompt_us(length) for length in (_PROMPT, _LONG_PROMPT)}

    def new_lengths(self) -> dict[str, float]:
        lengths = self._random.sample(range(_CAPTURED[-1] + 1, _LONG_PROMPT), _NEW_LENGTHS)
        return {"new length of prompt": mean(map(self._prompt_us, lengths))}

    def peak(self) -> dict[str, float]:
        torch.cuda.reset_peak_memory_stats()
        self._prompt_us(_LONG_PROMPT)
        return {"peak, MB": torch.cuda.max_memory_allocated() / 1e6}

    def _steps_us(self, batch: int) -> tuple[float, float]:
        """Returns a step's time by the clock, and on the GPU alone halfway through the tokens."""
        running = self._add(batch, _PROMPT, 2 * _NEW_TOKENS)
        before, on_gpu, after = self._steps(_NEW_TOKENS // 2), self._gpu_us(), self._steps(_NEW_TOKENS // 2)
        self._abort(running)
        return median(before + after), on_gpu

    def _prompt_us(self, length: int) -> float:
        times = []
        for _ in range(5 if length == _PROMPT else 1):
            self._add(1, length, 1)
            started = time.perf_counter()
            while self._engine.has_unfinished_requests():
                self._engine.step()
            times.append(1e6 * (time.perf_counter() - started))
        return min(times)

    def _every_size(self) -> Iterator[tuple[int, float]]:
        """Times a batch that shrinks through the captured sizes. Long sequences make way for new ones."""
        for first in range(0, len(_CAPTURED), 5):
            sizes = _CAPTURED[::-1][first : first + 5]
            running = self._add(sizes[0], 1, 1000)
            for size in sizes:
                self._abort(running[size:])
                running = running[:size]
                yield size, self._gpu_us()
            self._abort(running)

    def _abort(self, ids: list[str]) -> None:
        self._engine.abort_request(ids)
        self._steps(_SETTLING_STEPS)

    def _add(self, batch: int, prompt: int, new: int) -> list[str]:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False)
        ids = [next(self._ids) for _ in range(batch)]
        for each in ids:
            tokens = self._random.choices(self._vocabulary, k=prompt)
            self._engine.add_request(each, {"prompt_token_ids": tokens}, sampling)
        return ids

    def _steps(self, steps: int) -> list[float]:
        times = []
        while len(times) < steps and self._engine.has_unfinished_requests():
            started = time.perf_counter()
            self._engine.step()
            times.append(1e6 * (time.perf_counter() - started))
        return times

    def _gpu_us(self) -> float:
        """Holds the GPU while a step is queued, since at large batches the clock times the host."""
        times = []
        for _ in range(_TIMED_STEPS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            spin(_HOST_CYCLES)
            start.record()
            self._engine.step()
            end.record()
            end.synchronize()
            times.append(1e3 * start.elapsed_time(end))
        return median(times)


def config_of(model: str, weights: str, layers: int | None) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = {**CONFIGS[model].to_dict(), "dtype": "bfloat16", "max_position_embeddings": 2 * _LONG_PROMPT}
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    return config | ({"quantization_config": _GPTQ} if weights == "int4" else {})


def _randomise_codes(model: torch.nn.Module) -> None:
    """The dummy loader leaves integers unset, and zeros draw less power than real weights."""
    for name, weight in model.named_parameters():
        if name.endswith("qweight"):
            weight.data.view(-1).view(torch.uint8).random_(256)


def serve(parent: Connection, environment: dict[str, str], *model: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "LT_TUNER_KERNEL_CACHE")
        os.environ.update(environment | dict.fromkeys(caches, folder), VLLM_ENABLE_V1_MULTIPROCESSING="0")
        started = time.perf_counter()
        engine = Engine(folder, *model)
        parent.send(time.perf_counter() - started)
        for method in iter(parent.recv, None):
            parent.send(getattr(engine, method)())


def race(cases: Sequence[tuple[str, str, int | None]], rounds: int, cache: str) -> None:
    spawn, engines = multiprocessing.get_context("spawn"), {}
    for case in cases:
        is_invariant = case[1] == "invariant"
        for name, environment in _ENVIRONMENTS.items():
            if name != "Marlin" or case[1] == "int4":
                engines[case, name], theirs = spawn.Pipe()
                own = environment | (
                    {"VLLM_BATCH_INVARIANT": "1", "LT_TUNER_CACHE": cache} if is_invariant else {}
                )
                spawn.Process(target=serve, args=(theirs, own, *case)).start()
                theirs.close()

    found = {key: defaultdict(list, {"start-up, s": [each.recv()]}) for key, each in engines.items()}
    for method in [*["steps", "new_lengths", *["prompts"] * _PROMPT_ROUNDS] * rounds, "peak"]:
        for key in random.sample(list(engines), len(engines)):
            engines[key].send(method)
            for what, value in engines[key].recv().items():
                found[key][what].append(value)
    for each in engines.values():
        each.send(None)
    for case in cases:
        report(case, {name: each for (own, name), each in found.items() if own == case})


def _undisturbed(times: list[float]) -> float:
    """Returns the first decile. A shared host has fast and slow spells, and a median may fall in either."""
    return quantiles(times, n=10)[0]


def report(case: Any, found: dict[str, dict[str, list[float]]]) -> None:
    *rivals, _ = found
    print(f"\n{harness.machine()}; {case[0]}, {case[1]}, in microseconds\n")
    rows = []
    for what in found["plugin"]:
        summary = _undisturbed if what.startswith("prompt") else median
        values = [summary(each[what]) for each in found.values()]
        rows.append([what, *values, *(f"{each / values[-1]:.3f}" for each in values[:-1])])
    harness.print_table(["", *found, *(f"over {each}" for each in rivals)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases",
        nargs="*",
        default=["Llama-3-8B:bf16"],
        help="MODEL:WEIGHTS[:LAYERS], with bf16, fp8, int4 or invariant. All must fit the card at once.",
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0.3, help="to tune each invariant stretch")
    parser.add_argument("--cache", help="that holds the invariant ranges, or gets them")
    arguments = parser.parse_args()
    parts = (each.split(":") for each in arguments.cases)
    cases = [(model, weights, int(layers[0]) if layers else None) for model, weights, *layers in parts]
    with tempfile.TemporaryDirectory() as folder:
        cache = arguments.cache or folder
        for model, weights, _ in cases:
            if weights == "invariant":
                Path(folder, "config.json").write_text(json.dumps(config_of(model, weights, 1)))
                options = {
                    "merged": True,
                    "batch_invariant": True,
                    "budget": arguments.budget,
                    "cache": cache,
                }
                lt_tuner.search(model=folder, tokens=f"1-{_CAPTURED[-1]}", quiet=True, **options)
        race(cases, arguments.rounds, cache)


if __name__ == "__main__":
    main()
