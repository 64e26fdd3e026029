"""Times encoders under the backend, beside Inductor alone: `python -m benchmarks.encoders`."""

import argparse
import copy
from collections.abc import Callable
from itertools import product

import torch
from transformers import AutoModel, BertConfig, ViTConfig

from benchmarks import harness
from lt_tuner.integrations.inductor import BACKEND

MODELS = {
    "BERT-base, 32x128": (BertConfig(), lambda: torch.randint(30000, (32, 128))),
    "ViT-B/16, batch 64": (ViTConfig(), lambda: torch.randn(64, 3, 224, 224)),
    "ViT-B/16 with tanh's GELU": (
        ViTConfig(hidden_act="gelu_pytorch_tanh"),
        lambda: torch.randn(64, 3, 224, 224),
    ),
}
TYPES = ("fp32", "bf16", "autocast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    layers = parser.parse_args().layers
    rows = [[*each, *measure(compiled(*each, layers))] for each in product(MODELS, TYPES)]
    print(f"{harness.machine()}; times in microseconds, as CUDA graphs\n")
    harness.print_table(["model", "type", "Inductor", "ours", "gain"], rows)


def compiled(name: str, kind: str, layers: int) -> dict[str, Callable[[int], object]]:
    torch.compiler.reset()
    config, draw = copy.deepcopy(MODELS[name][0]), MODELS[name][1]
    config.num_hidden_layers, dtype = layers, torch.bfloat16 if kind == "bf16" else torch.float32
    with torch.device("cuda"):
        model, inputs = AutoModel.from_config(config).to(dtype).eval(), draw()
    inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs

    def rival(backend: object) -> Callable[[int], object]:
        whole = torch.compile(model, backend=backend)
        whole = torch.no_grad()(torch.autocast("cuda", torch.bfloat16, enabled=kind == "autocast")(whole))
        whole(inputs)
        return lambda _: whole(inputs)

    return {"Inductor": rival("inductor"), "ours": rival(BACKEND)}


def measure(rivals: dict[str, Callable[[int], object]]) -> list[object]:
    theirs, ours = harness.gpu_us(rivals, 1, rounds=15).values()
    return [theirs, ours, theirs / ours]


if __name__ == "__main__":
    main()
