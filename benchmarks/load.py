"""Times `lt_tuner.load` on a checkpoint of random weights: `python -m benchmarks.load`."""

import argparse
import json
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedConfig

import lt_tuner
from benchmarks import harness
from benchmarks.decode_cases import CONFIGS, GGUF, write_q4_k_m
from tests.integer_data import random_layer, settings_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CONFIGS, default="Llama-3-8B")
    parser.add_argument("--weights", choices=(GGUF, "gptq", "awq"), default=GGUF)
    name, weights = (arguments := parser.parse_args()).model, arguments.weights
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        write = write_q4_k_m if weights == GGUF else partial(write_integers, weights)
        size = (file := write(CONFIGS[name], Path(directory))).stat().st_size
        seconds, *peaks = pool.submit(measure, file).result()
    print(f"\n{harness.machine()}\n")
    harness.print_table(
        ["model", "file, GB", "seconds", "on the card / file", "card's peak / file", "host's peak / file"],
        [[f"{name}:{weights}", size / 1e9, seconds, *(each / size for each in peaks)]],
    )


def write_integers(packing: str, config: PreTrainedConfig, directory: Path) -> Path:
    """Writes int4 in groups of 128. Layers of one shape have the same bytes."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layer, tensors = cache(lambda n, k: random_layer(packing, n, k, sym=False)[0]), {}
    for name, weight in model.named_parameters():
        own = (
            layer(*weight.shape)
            if "_proj" in name
            else {"weight": torch.full(weight.shape, 0.01, dtype=torch.half)}
        )
        tensors |= {name.replace("weight", key): each.contiguous().clone() for key, each in own.items()}
    save_file(tensors, file := directory / "model.safetensors")
    settings = {**config.to_dict(), "quantization_config": settings_of(packing, sym=False)}
    (directory / "config.json").write_text(json.dumps(settings))
    return file


def measure(file: Path) -> tuple[float, int, int, int]:
    """In a new process. The host's peak is all of its resident memory, with torch and CUDA."""
    started = time.perf_counter()
    model = lt_tuner.load(file)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return (
        seconds,
        torch.cuda.memory_allocated(model.device),
        torch.cuda.max_memory_reserved(),
        1024 * int(peak_kib),
    )


if __name__ == "__main__":
    main()
