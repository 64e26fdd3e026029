"""`accelerate` on transformers' own quantised layers."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.integrations import compressed_tensors, finegrained_fp8, nvfp4

import lt_tuner
from lt_tuner import LtTunerWarning
from tests.checkpoint_data import assert_near, same_bits, stored


def foreign_layer(kind, monkeypatch):
    _, tensors, values = stored(kind, 144, 256)
    weight, scale = tensors["weight"], tensors["weight_scale"]
    if kind == "row":
        layer = compressed_tensors.CompressedTensorsFP8Linear(256, 144)
        state = {"weight_scale": scale.T}
    elif kind == "nvfp4":
        kernel = SimpleNamespace(swizzled_sf_shape=lambda n, k: (1, 1))  # which would come from the Hub
        monkeypatch.setattr(nvfp4, "load_nvfp4_kernel", lambda: kernel)
        layer = nvfp4.NVFP4Linear(256, 144)
        layer.weight, divisor = weight, 1 / tensors["weight_scale_2"].view(1)
        state = {"weight_sf_rowmajor": scale.view(torch.uint8), "weight_global_scale": divisor}
    else:
        layer = finegrained_fp8.FP8Linear(256, 144, (128, 128) if kind == "128x128" else None)
        state = {"weight_scale_inv": scale}
    layer.load_state_dict({**layer.state_dict(), "weight": weight, **state})
    return layer, values


@pytest.mark.parametrize("kind", ["tensor", "128x128", "row", "nvfp4"])
def test_a_layer_is_routed_and_restored(kind, monkeypatch, recwarn):
    layer, values = foreign_layer(kind, monkeypatch)
    stock, state, x = type(layer), copy.deepcopy(layer.state_dict()), torch.randn(3, 256).half()
    lt_tuner.accelerate(layer)
    assert not [each for each in recwarn if each.category is LtTunerWarning]
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            assert_near(copy.deepcopy(layer)(x).detach(), x.double() @ values.T, 2**-10)
    assert same_bits(layer.state_dict(), state)
    assert type(lt_tuner.restore(layer)) is stock


def test_a_layer_that_cannot_be_routed_is_named():
    model = nn.Sequential(nn.Linear(8, 8), finegrained_fp8.FP8Linear(8, 8, (64, 64)))
    with pytest.warns(LtTunerWarning, match=r"1 of .* 2 .*blocks of \(64, 64\)"):
        lt_tuner.accelerate(model)
    assert type(model[1]) is finegrained_fp8.FP8Linear
