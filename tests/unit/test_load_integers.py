"""`load` on AWQ, GPTQ, AutoRound and compressed-tensors checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import lt_tuner
from lt_tuner import InputError, LtTunerWarning, QuantizedLinear, UnsupportedError
from tests.checkpoint_data import IDS, assert_near, same_bits
from tests.integer_data import random_layer, settings_of, write_integers
from tests.models import wide_model

CT, ASYMMETRIC = "compressed-tensors", {"sym": False}
Q = "model.layers.0.self_attn.q_proj"
BY_OWNERS = Path(__file__).parents[1] / "data/integers"


def load(folder):
    return lt_tuner.load(folder, "cpu", torch.float32)


def formats_in(model):
    """The scale modes of the quantised layers."""
    layers = (each for each in model.modules() if isinstance(each, QuantizedLinear))
    return {each.quantized_weights[0].kind.check(each.codes, each.scales, "plain") for each in layers}


def assert_same(model, expected):
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            weight = expected.get_submodule(name).weight
            assert torch.equal(layer.dequantize(), weight.T if hasattr(layer, "nf") else weight), name
    assert_near(model(IDS).logits, expected(IDS).logits, 1e-4)


@pytest.mark.filterwarnings("error::lt_tuner.LtTunerWarning")
@pytest.mark.parametrize(
    ("packing", "scheme", "sizes", "mode"),
    [
        ("awq", ASYMMETRIC, {}, "g128"),
        ("awq", {**ASYMMETRIC, "group_size": -1}, {"intermediate_size": 352}, "g128"),
        ("gptq", {"group_size": 32}, {}, "q4_0"),
        ("gptq", {**ASYMMETRIC, "desc_act": True}, {"intermediate_size": 352}, "g128_desc_act"),
        ("gptq", {"group_size": 64}, {"family": "gpt2"}, "g64"),
        ("gptq", {"bits": 8}, {}, "q8_0"),
        ("gptq", {"bits": 2, "group_size": 32}, {}, "g32"),
        ("gptq", {"group_size": 256}, {"intermediate_size": 608}, "g128"),
        ("gptq", {"group_size": 192}, {}, "g64"),
        ("gptqmodel", {**ASYMMETRIC, "group_size": 32}, {}, "g32"),
        ("gptq_v2", {**ASYMMETRIC, "group_size": 64, "desc_act": True}, {}, "g64_desc_act"),
        (CT, {**ASYMMETRIC, "dtype": torch.bfloat16, "group_size": 32, "desc_act": True}, {}, "g32_desc_act"),
        (CT, {"group_size": -1}, {}, "g128"),
        (CT, {"bits": 8, "group_size": -1, "dtype": torch.bfloat16}, {}, "q8_0"),
    ],
    ids=str,
)
def test_a_checkpoint_stays_quantised_with_its_own_weights_and_is_saved_so(
    tmp_path, packing, scheme, sizes, mode
):
    expected, model = write_integers(tmp_path, packing, scheme, **sizes), load(tmp_path)
    assert formats_in(model) == {mode}
    assert_same(model, expected)
    model.save_pretrained(tmp_path / "saved")
    assert same_bits(load(tmp_path / "saved").state_dict(), model.state_dict())


@pytest.mark.parametrize("file", sorted(BY_OWNERS.glob("*.safetensors")), ids=lambda file: file.stem)
def test_what_the_owners_tools_wrote_decodes_as_they_decode_it(tmp_path, file):
    with safe_open(file, "pt") as opened:
        settings, tensors = json.loads(opened.metadata()["quantization_config"]), load_file(file)
    decoded = tensors.pop("decoded")  # which the owner has rounded
    sizes = {"hidden_size": 576, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    plain = wide_model("llama", num_hidden_layers=1, intermediate_size=32, **sizes)
    others = {key: each.data for key, each in plain.named_parameters() if not key.startswith(Q)}
    save_file(others | {f"{Q}.{key}": each for key, each in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps({**plain.config.to_dict(), "quantization_config": settings})
    )
    assert torch.equal(load(tmp_path).get_submodule(Q).dequantize(decoded.dtype), decoded)


@pytest.mark.parametrize("scheme", [ASYMMETRIC, {"bits": 8, "group_size": -1}], ids=str)
def test_compressed_tensors_own_loader_agrees(tmp_path, scheme):
    write_integers(tmp_path, CT, scheme)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_near(load(tmp_path)(IDS).logits, theirs(IDS).logits, 1e-4)


def test_gptqs_overrides_and_a_packed_head(tmp_path):
    layers = {"k_proj": None, "v_proj": {"bits": 8}, "up_proj": {"group_size": 64}, "lm_head": {}}
    dynamic = {"+:.*_proj": {}, ".*v_proj": {"bits": 8}, "-:.*k_proj": {}, r".*\.up_": {"group_size": 64}}
    sizes = {"tie_word_embeddings": False, "vocab_size": 104}
    expected = write_integers(
        tmp_path, "gptq", layers=layers, settings={"dynamic": dynamic, "lm_head": True}, **sizes
    )
    model = load(tmp_path)
    assert formats_in(model) == {"g128", "g64", "q8_0"}
    assert isinstance(model.lm_head, QuantizedLinear)
    assert_same(model, expected)


@pytest.mark.parametrize(
    ("name", "packing"),
    [
        (None, "gptq"),
        ("auto_round:auto_gptq", "gptq"),
        ("auto_round", "gptq_v2"),
        ("auto_round:auto_awq", "awq"),
    ],
)
def test_auto_rounds_packings(tmp_path, name, packing):
    extra = {"model.layers.0.mlp.up_proj": {"group_size": 32}, "k_proj": {"bits": 16, "data_type": "float"}}
    settings = {
        "quant_method": "auto-round",
        "packing_format": name,
        "data_type": "int",
        "extra_config": extra,
    }
    layers = {"up_proj": {"group_size": 32}, "k_proj": None}
    expected = write_integers(tmp_path, packing, ASYMMETRIC, layers=layers, settings=settings)
    assert_same(load(tmp_path), expected)


@pytest.mark.parametrize("in_config", [None, {"quant_method": "gptq", "bits": 4}])
def test_gptqs_own_file_of_settings_counts(command, tmp_path, in_config):
    expected = write_integers(tmp_path, "gptq_v2", scheme := {**ASYMMETRIC, "group_size": 64})
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": in_config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings_of("gptq_v2", **scheme)))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-64g.safetensors")
    listed = command("shapes", "--model", tmp_path, "--tokens", "1", "--dtype", "fp32")
    assert "int4_linear 1x512x256 fp32 nt b=int4 scale=g64" in listed.out
    assert_same(load(tmp_path), expected)


@pytest.mark.parametrize(
    ("packing", "scheme", "sizes", "count"),
    [
        ("gptq_v2", {"bits": 8, **ASYMMETRIC}, {"family": "gpt2"}, 4),
        ("gptq", {"bits": 8, "desc_act": True}, {}, 7),
        ("awq", {"group_size": 16}, {}, 7),
        (CT, {"bits": 8, "dtype": torch.bfloat16, "size": 1e-6}, {}, 7),
        (CT, {"group_size": -1}, {"intermediate_size": 100}, 1),
    ],
    ids=str,
)
def test_what_no_format_holds_is_widened_and_its_cost_is_said(tmp_path, packing, scheme, sizes, count):
    expected = write_integers(tmp_path, packing, scheme, **sizes)
    with pytest.warns(LtTunerWarning, match=rf"{count} int\d tensors .* widened .* MB"):
        assert_same(load(tmp_path), expected)


def with_activations(**activations):
    group = settings_of(CT)["config_groups"]["group_0"] | {"input_activations": activations}
    return {"config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("packing", "settings", "message"),
    [
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "backend 'llm-awq'"),
        ("gptq", {"bits": 3}, "3 bits"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter"),
        ("gptq", {"quant_method": "auto-round", "act_bits": 8}, "act_bits"),
        ("gptq", {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "packing_format"),
        (CT, {"format": "marlin-24"}, "format 'marlin-24'"),
        (CT, with_activations(num_bits=8, type="int"), "input_activations"),
    ],
    ids=str,
)
def test_a_setting_that_would_change_the_result_is_refused_by_name(tmp_path, packing, settings, message):
    write_integers(tmp_path, packing, settings=settings)
    with pytest.raises(UnsupportedError, match=message):
        load(tmp_path)


def filled(name, value, place=0):
    return lambda tensors: tensors[f"{Q}.{name}"].view(-1)[place].fill_(value)


@pytest.mark.parametrize(
    ("settings", "change", "error", "message"),
    [
        ({}, filled("qzeros", 0x7777777F), UnsupportedError, "qzeros.* for 0 or for 16"),
        ({}, filled("scales", torch.nan), InputError, "scales.* not finite"),
        ({}, filled("scales", 0, ...), InputError, "scales.* only scales of zero"),
        ({}, filled("g_idx", 2), InputError, "g_idx.* beyond the 2"),
        ({}, lambda tensors: tensors.pop(f"{Q}.qzeros"), InputError, f"lacks {Q}.qzeros"),
        (
            {},
            lambda tensors: tensors.update({f"{Q}.pre_scale": torch.ones(1)}),
            UnsupportedError,
            "pre_scale",
        ),
        (
            {},
            lambda tensors: tensors["model.layers.0.mlp.up_proj.bias"].fill_(1),
            InputError,
            "no place for .*bias",
        ),
        (
            {},
            lambda tensors: tensors.update({"model.layers.0.mlp.act.scales": torch.ones(9)}),
            InputError,
            "act.scales",
        ),
        ({"group_size": 64}, None, InputError, r"scales.* is F16 \[4, 256\].* 8 groups"),
        ({"group_size": 0}, None, InputError, "group_size"),
        ({"bits": 8}, None, InputError, "qweight.* 8 bits"),
        ({"format": "gptq_v2"}, None, InputError, "both formats"),
        ({"dynamic": {"(": {}}}, None, InputError, "pattern"),
    ],
)
def test_damage_is_named(tmp_path, settings, change, error, message):
    write_integers(tmp_path, "gptq", settings=settings, change=change)
    with pytest.raises(error, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 1e-6), (torch.bfloat16, 1e-20), (torch.bfloat16, 1e20)]
)
def test_scales_of_any_size_are_kept_exactly(dtype, size):
    tensors, values = random_layer(CT, 24, 256, sym=False, dtype=dtype, size=size)
    layer = QuantizedLinear.from_state_dict("int4", tensors)
    assert torch.equal(layer.dequantize(torch.float64), values)
    assert torch.equal(layer.state_dict()["weight_scale"], tensors["weight_scale"])


def test_a_state_dict_never_passes_for_another_format():
    symmetric, other = (random_layer(CT, 8, 128, group_size=32, sym=each)[0] for each in (True, False))
    layer = QuantizedLinear.from_state_dict("int4", symmetric)
    with pytest.raises(RuntimeError, match="another kind"):
        layer.load_state_dict(other)
    with pytest.raises(RuntimeError, match="size mismatch"):
        torch.nn.Linear(128, 8).load_state_dict(layer.state_dict(), strict=False)
    # Their rows have as many bytes.
    iq4 = QuantizedLinear.from_state_dict("iq4_nl", {"weight": torch.zeros(8, 8, 18, dtype=torch.uint8)})
    q4k = lt_tuner.Q4KLinear(torch.zeros(8, 144, dtype=torch.uint8))
    for one, another in ((iq4, q4k), (q4k, iq4)):
        with pytest.raises(RuntimeError, match="blocks must be"):
            one.load_state_dict(another.state_dict())
