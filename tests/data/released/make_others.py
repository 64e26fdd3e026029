"""Wrote others.pt, under commit 69e6250: the weights and accelerated layers that a program could pickle."""

from pathlib import Path

import torch
from transformers.pytorch_utils import Conv1D

import lt_tuner
from lt_tuner import dispatcher
from lt_tuner.integrations.experts_interface import RoutedConfig


def main():
    torch.manual_seed(0)
    x, values = torch.randn(3, 256).half(), torch.randn(8, 256)
    blocks = torch.randint(256, (8, 210), dtype=torch.uint8)
    blocks[:, -2:] = torch.tensor([2**-13]).half().view(torch.uint8)
    weights = [
        lt_tuner.Q4KWeight.quantize(values),
        lt_tuner.Q6KWeight.from_blocks(blocks),
        dispatcher.FP8Weight(values.to(torch.float8_e4m3fn), torch.rand(8), False),
        dispatcher.NVFP4Weight(*lt_tuner.nvfp4.quantize(values)),
    ]
    norm = dispatcher.RMSNorm(torch.rand(256).half(), 1e-5, 1.0)
    conv1d = lt_tuner.accelerate(Conv1D(8, 256).half())
    conv1d.kept = conv1d.forward  # as a hook keeps it
    stored = {
        "x": x,
        "weights": weights,
        "norm": norm,
        "products": [dispatcher.fused_linear(x, each, norm=norm) for each in weights],
        "conv1d": (conv1d, conv1d(x)),
        # Around a plain value, since transformers' own pickles need not outlast its versions.
        "config": RoutedConfig("stock"),
    }
    torch.save(stored, Path(__file__).with_name("others.pt"))


if __name__ == "__main__":
    with torch.no_grad():
        main()
