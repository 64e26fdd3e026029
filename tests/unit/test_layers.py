"""The quantised layers as modules, on a CPU."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import nn
from torch.nn.utils import prune

import lt_tuner
from lt_tuner import InputError, QuantizedLinear, UnsupportedError, dispatcher
from lt_tuner.formats import blocks
from lt_tuner.nn.embedding import QuantizedEmbedding
from lt_tuner.nn.quantized_experts import QuantizedExperts
from tests.checkpoint_data import LAYERS, assert_near, layer_of, same_bits

EVERY_LAYER = pytest.mark.parametrize("kind", LAYERS)


def as_saved(tensors):
    """FP8 codes gain a leading dimension, and int4 has an empty weight."""
    if (weight := tensors.get("weight")) is None:
        return {**tensors, "weight": torch.empty(0, dtype=torch.int32)}
    return {**tensors, "weight": weight[None] if weight.is_floating_point() else weight}


@pytest.fixture(autouse=True)
def few_rows_at_a_time(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(blocks, "_WEIGHTS_AT_ONCE", 2**15)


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
def test_a_layer_is_made_from_a_weight_or_from_a_state_dict(kind):
    layer, tensors, _ = layer_of(kind)
    again = QuantizedLinear.from_state_dict(layer.format, layer.state_dict())
    plain = through_a_file(QuantizedLinear(*layer.quantized_weights, layer.bias))
    assert (type(again), type(plain)) == (type(layer), QuantizedLinear)
    for each in (again, plain):
        assert same_bits(each.state_dict(), as_saved(tensors))
        assert torch.equal(each(x := torch.randn(512).half()), layer(x))


@EVERY_LAYER
@torch.no_grad()
def test_all_layers_of_a_format_trace_to_one_graph_of_one_operator(kind):
    graphs, x = [], torch.randn(2, 512).half()
    torch.compiler.reset()
    run = torch.compile(
        lambda layer: layer(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for layer, *_ in (layer_of(kind, 8), layer_of(kind, 8)):
        assert torch.equal(run(layer), layer(x))
    calls = [str(node.target) for each in graphs for node in each.graph.nodes if node.op.startswith("call")]
    assert calls == [f"lt_tuner.{layer.format}_linear"]


def test_a_pruned_bias_is_still_added():
    layer, x = layer_of("row")[0], torch.zeros(512).half()
    prune.l1_unstructured(layer, "bias", 0.5)
    assert torch.equal(layer(x), layer.bias.half())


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
    assert same_bits(change(layer).state_dict(), as_saved(tensors))


@EVERY_LAYER
def test_a_state_dict_is_loaded_in_place_and_not_shared(kind):
    (layer, *_), (other, tensors, _) = layer_of(kind), layer_of(kind)
    before, addresses = copy.deepcopy(layer), [each.data_ptr() for each in layer.buffers()]
    layer.load_state_dict(given := load(save(other.state_dict())))
    given["weight"].view(torch.uint8).zero_()
    assert same_bits(layer.state_dict(), as_saved(tensors))
    assert [each.data_ptr() for each in layer.buffers()] == addresses
    assert torch.equal(layer(x := torch.randn(512)), other(x))
    assert not torch.equal(before(x), other(x))


@EVERY_LAYER
def test_a_layer_on_the_meta_device_is_assigned_its_tensors(kind):
    layer, tensors, _ = layer_of(kind)
    assert layer.to("meta").state_dict()["weight"].is_meta
    layer.load_state_dict(tensors, assign=True)
    assert same_bits(layer.state_dict(), as_saved(tensors))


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
    assert same_bits(layer.state_dict(), as_saved(tensors))


def test_missing_and_unexpected_keys_are_reported():
    report = layer_of("row")[0].load_state_dict({"codes": torch.ones(1)}, strict=False)
    assert (sorted(report.missing_keys), report.unexpected_keys) == (
        ["bias", "weight", "weight_scale"],
        ["codes"],
    )


@EVERY_LAYER
def test_the_weight_reads_as_a_plain_one(kind, monkeypatch):
    layer, _, plain = layer_of(kind)
    assert_near(F.linear(torch.eye(512), layer.weight).T, plain.weight, 2**-10)
    assert torch.equal(layer.weight.T, layer.dequantize().T)
    weight, row = layer.weight, layer.dequantize()[3]
    with torch.inference_mode():
        assert torch.equal(weight.data.view(2, 100, -1)[0].unbind()[3].contiguous(), row)
    assert weight[3].tolist() == weight.numpy()[3].tolist() == row.tolist()
    assert f"{weight[3, 0]:.3f}" == f"{row[0]:.3f}"
    for own in (weight[3].clone(), copy.deepcopy(weight[3]), through_a_file(weight[3]), weight[[3]][0]):
        assert torch.equal(own.neg_(), -row)
    assert torch.equal(torch.empty(512).copy_(weight[3]), row)
    monkeypatch.setattr(layer, "dequantize", None)
    assert (layer.half().weight.dtype, layer.weight.shape, layer.weight.device.type) == (
        torch.float16,
        (200, 512),
        "cpu",
    )


WRITES = [
    "layer.weight.data.normal_()",
    "layer.weight.data = new",
    "layer.weight.data += new",
    "layer.weight.data[0] = 1",
    "layer.weight = new",
    "layer.weight = nn.Parameter(new)",
    "layer.weight = None",
    "layer.weight[:4].add_(1)",
    "layer.weight[[0, 2]] = 1",
    "layer.weight[0].data = new[0]",
    "layer.weight.T[1:].detach()[0, 0].zero_()",
    "layer.weight.reshape(-1).contiguous().float().cpu().mul_(2)",
    "layer.weight.chunk(2)[1].zero_()",
    "next(iter(layer.weight)).zero_()",
    "layer.weight.view(torch.int32).zero_()",
    "layer.weight.set_(new)",
    "new.set_(layer.weight)",
    "layer.weight.apply_(abs)",
    "torch.neg(new, out=layer.weight)",
    "torch.max(new, 0, out=(layer.weight[0], torch.empty(512, dtype=torch.int64)))",
    "torch._foreach_add_([new, layer.weight], 1)",
    "torch.from_dlpack(layer.weight).zero_()",
    "torch.utils.swap_tensors(layer.weight, new)",
    "torch.func.functional_call(layer, {'weight': new}, new)",
    "nn.init.orthogonal_(layer.weight)",
    "nn.init.eye_(layer.weight)",
    "nn.Parameter(layer.weight).data.zero_()",
    "layer.reset_parameters()",
    "layer.weight.numpy()[0] = 1",
    "np.asarray(layer.weight[0]).fill(1)",
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_write_to_a_weight_raises(write, mode):
    linear, new = layer_of("q4k", 8)[0], torch.ones(8, 512)
    for layer in (linear, QuantizedEmbedding(linear)):
        with mode(), pytest.raises((UnsupportedError, ValueError), match=r"cannot be written|read-only"):
            exec(write, {"layer": layer, "new": new, "torch": torch, "nn": nn, "np": np})


@pytest.mark.parametrize("write", WRITES[:4] + WRITES[4:11:3] + ["torch.neg(new, out=layer.weight)"])
@torch.no_grad()
def test_a_write_to_a_weight_raises_in_a_compiled_function_too(write):
    names = {"torch": torch, "nn": nn}
    exec(f"def function(layer, new):\n    {write}\n    return layer(new)", names)
    torch.compiler.reset()
    with pytest.raises((UnsupportedError, RuntimeError), match="cannot be written"):
        torch.compile(names["function"], backend="eager")(layer_of("row", 8)[0], torch.ones(8, 512))


def test_a_compiled_or_exported_model_reads_a_weight():
    class Reading(nn.Sequential):
        def forward(self, x):
            return x @ self[0].weight.T

    model, x = Reading(layer_of("row", 8)[0]), torch.randn(2, 512, requires_grad=True)
    result = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    result.sum().backward()
    torch.testing.assert_close(x.grad[0], model[0].dequantize().sum(0))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), result)


def fp8_stack(*shape, scales=None):
    return dispatcher.FP8Weight(torch.randn(shape).to(torch.float8_e4m3fn), torch.ones(scales or shape[:2]))


def test_stored_names_and_the_experts_plain_ones_cannot_be_written():
    experts, new = QuantizedExperts(fp8_stack(2, 8, 4), fp8_stack(2, 4, 4)), torch.ones(2, 4, 4)
    for write in (
        lambda: setattr(experts, "down_proj", nn.Parameter(new)),
        lambda: setattr(experts, "down", new),
        lambda: experts.register_parameter("down_proj", nn.Parameter(new)),
        lambda: setattr(layer_of("row")[0], "weight_scale", torch.ones(200, 1)),
    ):
        with pytest.raises(UnsupportedError, match="cannot be written"):
            write()
    with pytest.raises(RuntimeError, match="down_proj cannot be applied"):
        experts.load_state_dict({"down_proj": new}, strict=False)


def test_an_embedding_lists_its_tables_buffers():
    table = layer_of("q6k", bias=False)[0]
    assert dict(QuantizedEmbedding(table).named_buffers()).keys() == {"table.codes", "table.scales"}


@pytest.mark.parametrize(("quantize_x", "op"), [(True, "fp8_linear"), (False, "w8a16_linear")])
def test_quantize_x_chooses_the_product_and_outlasts_copies_and_loads(quantize_x, op):
    _, tensors, _ = layer_of("row")
    layer = through_a_file(lt_tuner.FP8Linear(**tensors, quantize_x=quantize_x))
    layer.load_state_dict(tensors)
    dispatcher.stats(reset=True)
    with torch.no_grad():
        layer(torch.randn(70, 512).half())
    assert [each.split()[0] for each in dispatcher.stats()["problems"]] == [op]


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
        (lambda: QuantizedLinear(BYTES), "must be a QuantizedWeight"),
        (lambda: QuantizedLinear(fp8_stack(2, 8, 4)), "must have 2 dimensions"),
        (lambda: QuantizedLinear(fp8_stack(8, 4, scales=3)), "take one scale"),
        (lambda: QuantizedLinear(dispatcher.NVFP4Weight(BYTES, BYTES, 1.0, "tiled")), "plain scales"),
        (lambda: QuantizedLinear.from_state_dict("fp8", {"weight": BYTES}), "has weight, weight_scale"),
        (lambda: QuantizedExperts(fp8_stack(2, 8, 4), fp8_stack(2, 4, 8)), r"\(E, 2I, H\)"),
        (lambda: QuantizedExperts(fp8_stack(2, 8, 4), BYTES), "down must be a QuantizedWeight"),
        (lambda: layer_of("row")[0](torch.ones(512, dtype=torch.int32)), "not torch.int32"),
        (lambda: layer_of("q4k")[0](torch.ones(256)), "need x of"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
