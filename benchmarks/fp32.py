"""Times untuned fp32 GEMMs beside SGEMM, and unchanged fp32 models: `python -m benchmarks.fp32`."""

import copy
from contextlib import nullcontext
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from transformers import AutoModel, BertConfig, ViTConfig

import lt_tuner
from benchmarks import harness
from lt_tuner import dispatcher

# (N, K) of BERT-base and of ViT-L.
LAYERS = [(768, 768), (3072, 768), (768, 3072), (1024, 1024), (4096, 1024), (1024, 4096)]
ROWS = (1024, 4096, 16384)
# Near the sizes at which SGEMM stays the default.
OTHERS = [
    (96, 8192, 4096),
    (384, 1536, 1536),
    (640, 640, 2560),
    (1000, 1001, 999),
    (40000, 96, 200),
    (6000, 6000, 48),
]
_WAYS = ("fp32", "fp16x3")


def main() -> None:
    print(f"{harness.machine()}; times in microseconds, and errors against float64 over SGEMM's\n")
    layers = [(m, *layer) for m, layer in product(ROWS, LAYERS)]
    rows = {shape: measure(*shape) for shape in [(4096,) * 3, *layers, *OTHERS]}
    headings = ["shape", "SGEMM", *(f"{way}'s {what}" for what in ("gain", "error") for way in _WAYS)]
    harness.print_table(headings, (["x".join(map(str, shape)), *row] for shape, row in rows.items()))
    for at, way in enumerate(_WAYS, 1):
        harness.summarise(f"the layers' gain, {way}", [rows[shape][at] for shape in layers])
    models = {
        "BERT-base, 32x128": (BertConfig(), torch.randint(30000, (32, 128))),
        "ViT-B/16, 64": (ViTConfig(), torch.randn(64, 3, 224, 224)),
    }
    print()
    harness.print_table(
        ["model", "stock", *headings[2:]], ([name, *run(*each)] for name, each in models.items())
    )


def measure(m: int, n: int, k: int) -> list[float]:
    x, bias = torch.randn(m, k, device="cuda"), torch.randn(n, device="cuda")
    weights = torch.randn(min(harness.copies_past_l2(4 * n * k), 8), n, k, device="cuda").unbind()
    calls = {
        "stock": F.linear,
        "fp32": dispatcher.linear,
        "fp16x3": partial(dispatcher.linear, precision="fp16x3"),
    }
    rivals = {
        name: lambda at, call=call: call(x, weights[at % len(weights)], bias) for name, call in calls.items()
    }
    exact = F.linear(x.double(), weights[0].double(), bias.double())
    errors = {name: float((rival(0) - exact).norm()) for name, rival in rivals.items()}
    return _row(harness.gpu_us(rivals, len(weights), rounds=5), errors)


@torch.no_grad()
def run(config: object, inputs: torch.Tensor) -> list[float]:
    with torch.device("cuda"):
        model, inputs, errors = AutoModel.from_config(config).eval(), inputs.cuda(), {}
    # Else cuDNN's TF32 in the first layer would hide all other errors.
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    exact = copy.deepcopy(model).double()(inputs.double() if inputs.is_floating_point() else inputs)[0]

    def microseconds(name: str) -> float:
        dispatcher.configure(precision="fp32" if name == "stock" else name)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with nullcontext() if name == "stock" else lt_tuner.route_torch():
            errors[name] = float((model(inputs)[0] - exact).norm())
            start.record()
            for _ in range(3):
                model(inputs)
            end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end) / 3

    return _row(harness.shuffled_rounds(["stock", *_WAYS], 5, microseconds), errors)


def _row(times: dict[str, float], errors: dict[str, float]) -> list[float]:
    gains = [times["stock"] / times[way] for way in _WAYS]
    return [times["stock"], *gains, *(errors[way] / errors["stock"] for way in _WAYS)]


if __name__ == "__main__":
    main()
