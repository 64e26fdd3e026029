"""The quantised layers as modules, on a CPU."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save

import lt_tuner
from lt_tuner import InputError, UnsupportedError
from lt_tuner.formats import k_quant
from tests.checkpoint_data import LAYERS, assert_near, layer_of, same_bits

EVERY_LAYER = pytest.mark.parametrize("kind", LAYERS)


@pytest.fixture(autouse=True)
def few_rows_at_a_time(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(k_quant, "_WEIGHTS_AT_ONCE", 2**15)


@EVERY_LAYER
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 2**-10), (torch.float32, 2**-10), (torch.float16, 2**-9), (torch.bfloat16, 2**-7)],
)
def test_a_layer_multiplies_x_of_any_type(kind, dtype, tolerance):
    layer, _, plain = layer_of(kind)
    x = torch.randn(2, 3, 512).to(dtype)
    result = layer.to(dtype)(x)
    assert result.dtype == dtype
    assert_near(result, plain(x.double()), tolerance)


@EVERY_LAYER
def test_autocast_and_gradients_work_as_for_a_plain_layer(kind):
    layer, _, plain = layer_of(kind)
    with torch.autocast("cpu"):
        assert layer(torch.randn(512)).dtype == torch.bfloat16
    layer(x := torch.randn(512, requires_grad=True)).sum().backward()
    assert_near(x.grad, plain.weight.sum(0), 2**-10)


def through_a_file(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@EVERY_LAYER
@pytest.mark.parametrize(
    "change",
    [
        torch.nn.Module.half,
        torch.nn.Module.double,
        lambda layer: torch.nn.Sequential(layer).to("cpu", torch.bfloat16)[0],
        lambda layer: layer.type(torch.float16),
        copy.deepcopy,
        through_a_file,
        lambda layer: pickle.loads(pickle.dumps(layer)),
    ],
)
def test_the_state_dict_has_the_formats_own_bytes_whatever_is_done_to_the_layer(kind, change):
    layer, tensors, _ = layer_of(kind, bias=False)
    assert same_bits(change(layer).state_dict(), tensors)


@EVERY_LAYER
def test_a_state_dict_is_loaded_in_place_and_not_shared(kind):
    (layer, *_), (other, tensors, _) = layer_of(kind), layer_of(kind)
    before, addresses = copy.deepcopy(layer), [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict(given := load(save(other.state_dict())))
    given["weight"].view(torch.uint8).zero_()
    assert same_bits(layer.state_dict(), tensors)
    assert [each.data_ptr() for each in layer.buffers()] == addresses
    assert torch.equal(layer(x := torch.randn(512)), other(x))
    assert not torch.equal(before(x), other(x))


@EVERY_LAYER
def test_a_layer_on_the_meta_device_is_assigned_its_tensors(kind):
    layer, tensors, _ = layer_of(kind)
    assert layer.to("meta").state_dict()["weight"].is_meta
    layer.load_state_dict(tensors, assign=True)
    assert same_bits(layer.state_dict(), tensors)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("row", lambda state: state.pop("weight_scale"), "weight_scale must come with"),
        ("nvfp4", lambda state: state.pop("weight_scale_2"), "weight_scale_2 must come with"),
        ("row", lambda state: state.update(weight_scale=torch.ones(())), "size mismatch: the layer's scales"),
        ("row", lambda state: state.update(weight=torch.ones(200, 512)), "must be float8_e4m3fn"),
        ("q4k", lambda state: state.update(weight=state["weight"][:, :144]), "size mismatch"),
        ("q6k", lambda state: state.update(weight=torch.ones(200, 512)), "must be uint8"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing_even_if_not_strict(kind, change, message):
    (layer, tensors, _), (_, other, _) = layer_of(kind, bias=False), layer_of(kind, bias=False)
    change(other)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(other, strict=False)
    assert same_bits(layer.state_dict(), tensors)


def test_missing_and_unexpected_keys_are_reported():
    report = layer_of("row")[0].load_state_dict({"codes": torch.ones(1)}, strict=False)
    assert (sorted(report.missing_keys), report.unexpected_keys) == (
        ["bias", "weight", "weight_scale"],
        ["codes"],
    )


@EVERY_LAYER
def test_the_weight_reads_as_a_plain_one_and_refuses_to_be_written(kind, monkeypatch):
    layer, _, plain = layer_of(kind)
    assert_near(F.linear(torch.eye(512), layer.weight).T, plain.weight, 2**-10)
    assert torch.equal(layer.weight.T, layer.dequantize().T)
    for write in (
        lambda: layer.weight.data.normal_(),
        lambda: torch.neg(plain.weight.float(), out=layer.weight),
    ):
        with pytest.raises(UnsupportedError, match="cannot be written"):
            write()
    monkeypatch.setattr(layer, "dequantize", None)
    assert (layer.half().weight.dtype, layer.weight.shape, layer.weight.device.type) == (
        torch.float16,
        (200, 512),
        "cpu",
    )


BYTES = torch.zeros(4, 8, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lt_tuner.Q4KLinear(256, 8), "weight must be a tensor"),
        (lambda: lt_tuner.Q6KLinear(BYTES), "Q6_K blocks must be"),
        (lambda: lt_tuner.NVFP4Linear(BYTES, BYTES, torch.ones(())), r"scales \(N, K/16\)"),
        (lambda: lt_tuner.NVFP4Linear(BYTES, BYTES[:, :1], 1.0), "weight_scale_2 must be a tensor"),
        (lambda: lt_tuner.FP8Linear(BYTES.view(torch.float8_e4m3fn), torch.ones(3)), "take one scale"),
        (lambda: lt_tuner.FP8Linear(BYTES.view(torch.float8_e4m3fn), torch.ones(4), torch.ones(8)), "bias"),
        (lambda: layer_of("row")[0](torch.ones(512, dtype=torch.int32)), "not torch.int32"),
        (lambda: layer_of("q4k")[0](torch.ones(256)), "need x of"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
