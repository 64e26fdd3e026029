"""Wrote the files beside it, under commit 69e6250. They show what that release stores, so keep them."""

import pickle
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import lt_tuner
from lt_tuner.integrations.layers.embedding import KQuantEmbedding
from lt_tuner.integrations.layers.fp8_experts import FP8Experts

FOLDER = Path(__file__).parent


def codes(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def q6k(rows):
    blocks = torch.randint(256, (rows, 210), dtype=torch.uint8)
    blocks[:, -2:] = torch.tensor([2**-13]).half().view(torch.uint8)
    return lt_tuner.Q6KLinear(blocks, dtype=torch.float32)


def quantised():
    model = nn.ModuleDict(
        {name: lt_tuner.quantize(nn.Linear(256, 8), name) for name in ("q4k", "nvfp4", "fp8")}
    )
    model["q6k"] = q6k(8)
    model["fp8_tensor"] = lt_tuner.FP8Linear(codes(8, 256), torch.tensor(0.01), dtype=torch.float32)
    model["fp8_blocks"] = lt_tuner.FP8Linear(codes(8, 256), torch.rand(1, 2) / 100, dtype=torch.float32)
    model["embedding"] = KQuantEmbedding(q6k(8), padding_idx=0)
    model["head"] = model["embedding"].table
    model["experts"] = FP8Experts.quantize(torch.randn(3, 16, 256) / 16, torch.randn(3, 256, 8))
    return model


def main():
    torch.manual_seed(0)
    model, x = quantised(), torch.randn(3, 256)
    inputs = dict.fromkeys(model, (x,))
    inputs["embedding"] = (torch.tensor([7, 0, 2]),)
    inputs["experts"] = x, torch.tensor([[0, 1], [2, 0], [1, 2]]), torch.rand(3, 2)
    torch.save(model, FOLDER / "quantised.pt")
    (FOLDER / "quantised.pickle").write_bytes(pickle.dumps(model))
    save_file(model.state_dict(), FOLDER / "quantised.safetensors")
    calls = {name: (inputs[name], layer(*inputs[name])) for name, layer in model.items()}
    accelerated = lt_tuner.accelerate(
        nn.Sequential(nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 4, bias=False))
    )
    calls["accelerated"] = (x,), accelerated(x)
    torch.save(accelerated, FOLDER / "accelerated.pt")
    torch.save(calls, FOLDER / "calls.pt")


if __name__ == "__main__":
    with torch.no_grad():
        main()
