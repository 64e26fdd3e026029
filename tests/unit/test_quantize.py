"""`lt_tuner.quantize`, on a CPU."""

import copy
from itertools import product

import pytest
import torch
from torch import nn

import lt_tuner
from lt_tuner import InputError, LtTunerWarning, QuantizedLinear, UnsupportedError, quantize
from lt_tuner.formats.table import FORMATS
from tests.checkpoint_data import IDS, QUANTIZERS, assert_near, same_bits
from tests.models import tiny_model, wide_model

pytestmark = pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
# The most that each loses of Gaussian weights.
ERRORS = {name: 0.1 if each.bits < 8 else 0.03 for name, each in FORMATS.items()} | {
    "q4k": 0.08,
    "mxfp4": 0.12,
}


def quantised(model):
    return [name for name, each in model.named_modules() if isinstance(each, QuantizedLinear)]


@pytest.mark.parametrize(
    ("family", "format"),
    [*product(["qwen2", "gpt2"], QUANTIZERS), ("llama", "nvfp4"), ("bert", "fp8"), ("t5", "fp8")],
)
def test_a_model_computes_what_its_decoded_weights_give(family, format):
    model, plain = wide_model(family), wide_model(family)
    assert quantize(model, format) is model
    assert len(quantised(model)) >= 8
    for name in quantised(model):
        weight = plain.get_submodule(name).weight
        weight = weight.T if family == "gpt2" else weight
        assert_near(values := model.get_submodule(name).dequantize(), weight, ERRORS[format])
        weight.copy_(values)
    arguments = {"input_ids": IDS, **({"decoder_input_ids": IDS} if family == "t5" else {})}
    assert_near(model(**arguments).logits, plain(**arguments).logits, 1e-5)
    assert type(model.get_output_embeddings()) is nn.Linear


def test_what_is_left_is_named_with_its_reason():
    model = wide_model("llama", intermediate_size=96, tie_word_embeddings=False)
    with pytest.warns(LtTunerWarning) as caught:
        quantize(model, "Q4_K")
    assert [str(each.message) for each in caught] == [
        "12 of LlamaForCausalLM's 15 linear layers are quantised. Left alone: "
        "'model.layers.0.mlp.down_proj' and 1 like it, since its number of inputs is no multiple of 256; "
        "'lm_head', since it is the output head"
    ]
    assert caught[0].filename == __file__
    assert model.generate(IDS, max_new_tokens=2).shape == (1, 8)


def test_layers_that_are_not_plain_are_left_and_still_work():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    first, second, normed = (nn.Linear(32, 32) for _ in range(3))
    second.weight = first.weight
    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(
        first, second, Doubled(32, 32), nn.utils.parametrizations.weight_norm(normed), encoder
    ).eval()
    with torch.no_grad():
        expected = model(x := torch.randn(2, 3, 32))
        with pytest.warns(LtTunerWarning, match="shares its weight.*Doubled is no plain.*owner multiplies"):
            assert_near(quantize(model, "fp8")(x), expected, 0.03)
    assert quantised(model) == ["4.linear1", "4.linear2"]


@pytest.mark.parametrize("layers", [None, "*.layers.*"])
@pytest.mark.parametrize(
    ("family", "settings", "router"),
    [
        ("hunyuan_v1_moe", {"num_experts": 4, "moe_topk": 2, "head_dim": 32}, "mlp.gate.wg"),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 8}, "mlp.shared_expert_gate"),
        ("jetmoe", {"kv_channels": 32}, "mlp.router.layer"),
    ],
)
def test_routers_and_the_gates_of_shared_experts_are_left(family, settings, router, layers):
    model = tiny_model(family, **settings)
    with pytest.warns(LtTunerWarning, match="it is a router"):
        assert quantised(quantize(model, "fp8", layers=layers))
    assert type(model.model.layers[1].get_submodule(router)) is nn.Linear


def test_a_router_is_known_by_its_width_and_a_model_is_none_by_its_name():
    block = nn.ModuleDict({"choose": nn.Linear(8, 2), "gate_proj": nn.Linear(8, 8)})
    block["experts"] = nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])
    assert quantised(quantize(block, "fp8")) == ["gate_proj", "experts.0", "experts.1"]
    assert len(quantised(quantize(nn.ModuleDict({"router": tiny_model("llama")}), "fp8"))) == 14


def test_what_transformers_keeps_in_fp32_is_left_in_any_wrapper():
    model = nn.Sequential(tiny_model("t5"))
    with pytest.warns(LtTunerWarning, match="wo' and 1 like it, since transformers keeps it in fp32"):
        names = {name.rpartition(".")[2] for name in quantised(quantize(model, "fp8"))}
    assert names == {"q", "k", "v", "o", "wi_0", "wi_1"}


def test_a_layer_keeps_its_identity_its_bias_and_its_hooks_even_after_accelerate(recwarn):
    layer, seen = lt_tuner.accelerate(nn.Linear(32, 8)), []
    layer.register_forward_hook(lambda module, inputs, result: seen.append(result))
    bias, _ = layer.bias, layer(x := torch.randn(32))
    assert quantize(layer, "fp8") is layer
    assert (type(layer), layer.bias is bias) == (lt_tuner.FP8Linear, True)
    lt_tuner.restore(lt_tuner.accelerate(layer))(x)
    assert_near(seen[1], seen[0], 0.1)
    assert not recwarn


@pytest.mark.parametrize(
    ("layers", "count"),
    [
        ("*.mlp.*", 6),
        (["*.0.*.q_proj", "lm_head"], 2),
        (lambda name, layer: layer.out_features == 512, 4),
        ("*", 15),
    ],
)
def test_layers_can_be_chosen(layers, count, recwarn):
    model = quantize(wide_model("llama"), "fp8", layers=layers)
    assert (len(quantised(model)), len(recwarn)) == (count, 0)
    model.tie_weights()
    assert_near(model(IDS).logits, wide_model("llama")(IDS).logits, 0.1)


@pytest.mark.parametrize("format", QUANTIZERS)
def test_zeros_and_outliers_survive(format):
    layer = nn.Linear(256, 4, bias=False).half().requires_grad_(False)
    layer.weight[0], layer.weight[1, 7] = 0, 1e4
    values = quantize(copy.deepcopy(layer), format).dequantize()
    assert not values[0].any()
    assert_near(values[1], layer.weight[1], 0.2 if format == "mxfp4" else 0.05)
    assert not quantize(layer.apply(lambda each: each.weight.zero_()), format).dequantize().any()


@pytest.mark.parametrize("format", QUANTIZERS)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_saved_model_comes_back_and_is_never_misread(family, format, tmp_path):
    model = quantize(wide_model(family).bfloat16(), format)
    model.save_pretrained(tmp_path)
    loaded = lt_tuner.load(tmp_path, "cpu")
    assert same_bits(loaded.state_dict(), model.state_dict())
    assert_near(loaded(IDS).logits, model(IDS).logits, 2**-6)  # `bfloat16()` has rounded RoPE's frequencies
    if (family, format) == ("qwen2", "int4"):  # a standard checkpoint, which compressed-tensors decodes
        assert_near(type(model).from_pretrained(tmp_path)(IDS).logits, loaded(IDS).logits, 2**-6)
        return
    with pytest.raises(InputError, match=r"lt_tuner\.load"):
        type(model).from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("format", "value"), [*((name, torch.nan) for name in QUANTIZERS), ("nvfp4", torch.inf), ("q4k", 1e6)]
)
def test_a_weight_that_cannot_be_held_leaves_the_whole_model_as_it_was(format, value):
    model = wide_model("llama")
    model.model.layers[1].mlp.up_proj.weight[3, 5] = value
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj"):
        quantize(model, format)
    assert not quantised(model)


def test_too_little_memory_leaves_a_model_that_works_and_can_be_finished(monkeypatch):
    model, real = wide_model("llama"), lt_tuner.QuantizedWeight.quantize

    def scarce(weights, format):
        if len(weights) == 512:
            raise torch.OutOfMemoryError
        return real(weights, format)

    with monkeypatch.context() as patch:
        patch.setattr(lt_tuner.QuantizedWeight, "quantize", scarce)
        with pytest.raises(UnsupportedError, match=r"too little memory to quantise .*0\.mlp\.gate_proj"):
            quantize(model, "fp8")
    assert torch.equal(quantize(model, "fp8")(IDS).logits, quantize(wide_model("llama"), "fp8")(IDS).logits)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((nn.Linear(4, 4), "int3"), {}, f"choose from {', '.join(QUANTIZERS)}$"),
        ((nn.Linear(4, 4), "fp8"), {"quantize_x": "no"}, "True or False"),
        (("gpt2", "fp8"), {}, "must be a torch.nn.Module"),
        ((nn.Sequential(nn.Linear(4, 4)), "fp8"), {"layers": "mlp"}, "matches 'mlp'"),
        ((nn.Linear(4, 4), "fp8"), {"layers": 3}, "patterns of names"),
    ],
)
def test_bad_input_is_named(arguments, keywords, message):
    with pytest.raises(InputError, match=message):
        quantize(*arguments, **keywords)
