"""Stand-ins for the Hub's kernels. Like those, they are opaque operators that write to their arguments."""

from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.backend_cases import model_step

calls = Counter()


@torch.library.custom_op("lt_tuner_tests::silu", mutates_args=["out"])
def silu(out: torch.Tensor, x: torch.Tensor) -> None:
    calls["silu"] += 1
    out.copy_(F.silu(x))


@torch.library.custom_op("lt_tuner_tests::rms_norm", mutates_args=["out"])
def rms_norm(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    calls["norm"] += 1
    out.copy_(F.rms_norm(x.float(), weight.shape, weight.float(), eps))


@torch.library.custom_op("lt_tuner_tests::rotate", mutates_args=["x"])
def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    calls["rotary"] += 1
    first, second = x.chunk(2, -1)
    x.copy_(x * cos + torch.cat([-second, first], -1) * sin)


class NormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        rms_norm(out := torch.empty_like(x), x, weight, eps)
        return out


class Norm(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return NormFunction.apply(hidden_states, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        silu(out := torch.empty_like(x), x)
        return out


class Rotary(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        q, k = q.clone(), k.clone()
        for each in (q, k):
            rotate(each, cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim))
        return q, k


class Repository(NamedTuple):
    layer: type

    def load(self):
        return self.layer


def mapped(device, **layers):
    """A context in which `kernels` finds these layers under their keywords."""
    mapping = {name: {torch.device(device).type: Repository(layer)} for name, layer in layers.items()}
    return pytest.importorskip("kernels").use_kernel_mapping(mapping, inherit_mapping=False)


def llama_with_kernels(folder, device, monkeypatch):
    """From `from_pretrained`, with its arguments for a step."""
    from transformers.integrations import hub_kernels

    if not hub_kernels.is_kernels_available():
        pytest.skip("transformers finds no version of kernels that it takes")
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda: None)  # the Hub's own
    model, arguments = model_step("llama", torch.float16, device)
    model.save_pretrained(folder)
    with mapped(device, RMSNorm=Norm, SiLU=Silu, rotary_pos_emb=Rotary):
        model = type(model).from_pretrained(folder, device_map=device, use_kernels=True)
    return model, arguments
