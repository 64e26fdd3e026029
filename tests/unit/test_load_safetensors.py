"""`lt_tuner.load` on FP8 and NVFP4 safetensors, as each of their makers writes them."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma2Config

from lt_tuner import InputError, UnsupportedError, load, quantize
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.problems import ProblemOptions
from lt_tuner.workloads import Workload
from tests.checkpoint_data import IDS, MAKERS, assert_near, write_safetensors
from tests.models import tiny_model, wide_model

Q = "model.layers.1.self_attn.q_proj"
FP8_X = {"type": "float", "num_bits": 8, "dynamic": True}


def group(target="Linear", x=None, **weights):
    weights = {"type": "float", "num_bits": 8, "strategy": "channel", **weights}
    return {"targets": [target], "weights": weights, "input_activations": x}


def compressed(*groups):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": dict(enumerate(groups)),
        "ignore": ["lm_head"],
    }


def rounding(model):
    """The last parts of the names of the layers that round x."""
    return {
        name.rpartition(".")[2] for name, each in model.named_modules() if getattr(each, "quantize_x", False)
    }


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("maker", MAKERS)
def test_the_logits_are_those_of_the_decoded_weights(tmp_path, maker, shards):
    expected = write_safetensors(tmp_path, maker, shards=shards)(IDS).logits
    model = load(tmp_path, "cpu", torch.float32)
    assert_near(model(IDS).logits, expected, 1e-5)
    assert [name for name, each in model.named_parameters() if each.dim() > 1] == [
        "model.embed_tokens.weight"
    ]
    own_type = load(tmp_path / "config.json", "cpu")(IDS).logits
    assert own_type.dtype == torch.bfloat16
    assert_near(own_type, expected, 2**-5)


def test_transformers_reads_its_own_format_the_same(tmp_path):
    write_safetensors(tmp_path, "transformers", "llama", dequantize=True)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_near(load(tmp_path, "cpu", "float32")(IDS).logits, reference(IDS).logits, 2**-7)


def test_names_without_the_base_models_prefix_and_the_generation_config_are_understood(tmp_path):
    def rename(tensors):
        for key in list(tensors):
            tensors[key.removeprefix("model.")] = tensors.pop(key)
        tensors["layers.0.self_attn.k_proj.k_scale"] = torch.ones(())

    expected = write_safetensors(tmp_path, "ModelOpt NVFP4", change=rename)(IDS).logits
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 2}))
    model = load(tmp_path, "cpu", torch.float32)
    assert_near(model(IDS).logits, expected, 1e-5)
    assert model.generate(IDS).shape == (1, 8)


@pytest.mark.parametrize("new_name", [None, "scale", "weight_scales"])
@pytest.mark.parametrize(
    ("maker", "name"),
    [
        ("transformers", "weight_scale_inv"),
        ("compressed-tensors FP8", "weight_scale"),
        ("compressed-tensors NVFP4", "weight_scale"),
        ("compressed-tensors NVFP4", "weight_global_scale"),
        ("ModelOpt NVFP4", "weight_scale_2"),
    ],
)
def test_a_scale_that_is_missing_or_named_otherwise_is_named(tmp_path, maker, name, new_name):
    def change(tensors):
        scale = tensors.pop(f"{Q}.{name}")
        tensors |= {f"{Q}.{new_name}": scale} if new_name else {}

    write_safetensors(tmp_path, maker, change=change)
    with pytest.raises(InputError, match=f"lacks {Q}.{name};.*{new_name or ''}"):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("key", "tensor", "error", "message"),
    [
        (f"{Q}.pre_quant_scale", torch.ones(256), UnsupportedError, "pre_quant_scale', whose meaning"),
        (f"{Q}.weight_zero_point", torch.ones(1), UnsupportedError, "weight_zero_point', whose meaning"),
        (f"{Q}.weight_scale", torch.ones(256, 8), InputError, f"{Q} of .* take one scale"),
        (f"{Q}.weight", torch.ones(256, 256), InputError, f"{Q} of .* not torch.float32"),
        (f"{Q}.weight", torch.ones(256, 256, dtype=torch.int8), UnsupportedError, "weight' .* I8, a format"),
        (f"{Q}.weight", torch.ones(256, 256).to(torch.float8_e5m2), UnsupportedError, "F8_E5M2, a format"),
        (f"{Q}.qweight", torch.ones(256, 32, dtype=torch.int32), UnsupportedError, "AWQ or GPTQ"),
        (f"{Q}.weight_scale", torch.ones(256, 8, dtype=torch.uint8), UnsupportedError, "MXFP8, a format"),
        (f"{Q}.weight", torch.ones(256, 128).to(torch.float8_e4m3fn), InputError, r"\(256, 128\), where"),
        (
            "model.embed_tokens.weight_scale",
            torch.ones(()),
            UnsupportedError,
            "embed_tokens.* no plain linear",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_would_change_the_result_is_never_ignored(tmp_path, key, tensor, error, message):
    write_safetensors(
        tmp_path, "compressed-tensors FP8", change=lambda tensors: tensors.update({key: tensor})
    )
    with pytest.raises(error, match=message):
        load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with 'bitsandbytes'"),
        ({"weight_block_size": [192, 192]}, r"blocks of \[192, 192\]"),
        ({"fmt": "e5m2"}, "e5m2', a format that lt-tuner lacks"),
        (compressed(group(strategy="block", block_structure=[64, 64])), r"blocks of \[64, 64\]"),
        (compressed(group(type="int", num_bits=3)), "integers of 3 bits, a format"),
        (compressed(group(num_bits=4, group_size=64)), "float4 in groups of 64', a format"),
        ({**compressed(group()), "sparsity_config": {"format": "sparse-24-bitmask"}}, "bitmask', a format"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ', a format"),
        ({"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
    ],
)
def test_settings_that_we_do_not_compute_are_refused(tmp_path, settings, message):
    write_safetensors(tmp_path, "transformers", **settings)
    with pytest.raises(UnsupportedError, match=message):
        load(tmp_path, "cpu")


@pytest.mark.parametrize("name", ["model-1.safetensors", "config.json", "model.safetensors.index.json"])
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    write_safetensors(tmp_path, "transformers", shards=2)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(InputError, match=name):
        load(tmp_path, "cpu")


def test_a_missing_shard_or_tensor_is_named(tmp_path):
    write_safetensors(tmp_path, "transformers", shards=2, change=lambda tensors: tensors.pop(f"{Q}.bias"))
    with pytest.raises(InputError, match=f"lacks '{Q}.bias'"):
        load(tmp_path, "cpu")
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"no file 'model-1\.safetensors'"):
        load(tmp_path, "cpu")


def test_e8m0_scales_may_be_stored_as_bytes(tmp_path):
    def write(folder, as_stored, **settings):
        def change(tensors):
            for key in [each for each in tensors if each.endswith("scale_inv")]:
                shape = tensors[key].shape
                tensors[key] = as_stored(torch.arange(shape.numel()).view(shape) % 3 - 12)

        write_safetensors(tmp_path / folder, "transformers", change=change, **settings)
        return load(tmp_path / folder, "cpu", torch.float32)(IDS).logits

    def as_bytes(exponents):
        return (exponents + 127).byte()

    assert torch.equal(
        write("bytes", as_bytes, scale_fmt="ue8m0"), write("floats", torch.exp2, scale_fmt="ue8m0")
    )
    with pytest.raises(InputError, match=r"not torch\.uint8"):
        write("unexplained", as_bytes)
    with pytest.raises(InputError, match="scale_inv' has a scale that is not finite"):
        write("nan", lambda exponents: as_bytes(exponents).fill_(255), scale_fmt="ue8m0")


MLP, ATTENTION = {"gate_proj", "up_proj", "down_proj"}, {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.parametrize(
    ("maker", "settings", "expected"),
    [
        ("transformers", {}, MLP | ATTENTION),
        ("transformers", {"activation_scheme": "static"}, MLP | ATTENTION),
        ("transformers", {"activation_scheme": None}, set()),
        ("compressed-tensors FP8", compressed(group()), set()),
        ("compressed-tensors FP8", compressed(group(x={"type": "int", "num_bits": 8})), set()),
        ("compressed-tensors FP8", compressed(group(x=FP8_X), group("re:.*mlp.*")), ATTENTION),
        ("compressed-tensors FP8", compressed(group("re:.*_proj"), group("up_proj", FP8_X)), {"up_proj"}),
        ("compressed-tensors FP8", {"config_groups": {"FP8_DYNAMIC": ["Linear"]}}, MLP | ATTENTION),
        (
            "compressed-tensors FP8",
            {**compressed(group(x=FP8_X)), "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
            MLP | ATTENTION,
        ),
        ("ModelOpt FP8", {}, MLP | ATTENTION),
        ("ModelOpt FP8 blocks", {}, set()),
    ],
)
def test_activations_are_rounded_only_where_the_checkpoint_does(tmp_path, maker, settings, expected):
    write_safetensors(tmp_path, maker, **settings)
    model = load(tmp_path, "cpu")
    assert rounding(model) == expected
    operations = Counter()
    for each in Workload(model=tmp_path, tokens=64).entries(ProblemOptions()):
        operations[each.problem.op] += each.count
    assert operations == Counter(fp8_linear=2 * len(expected), w8a16_linear=14 - 2 * len(expected), matmul=1)


@pytest.mark.parametrize(("given", "expected"), [(None, ATTENTION), (False, set()), (True, MLP | ATTENTION)])
def test_quantize_x_overrides_the_checkpoint_and_is_saved(tmp_path, given, expected):
    write_safetensors(tmp_path, "compressed-tensors FP8", **compressed(group(x=FP8_X), group("re:.*mlp.*")))
    model = load(tmp_path, "cpu", quantize_x=given)
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", "cpu")
    assert rounding(model) == rounding(again) == expected
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    with pytest.raises(InputError, match="quantize_x must be"):
        load(tmp_path, "cpu", quantize_x="no")


RELEASED = Path(__file__).parents[1] / "data" / "released_folders"


@pytest.mark.parametrize(("name", "layers"), [("q4k", 5), ("nvfp4", 7), ("fp8", 7), ("fp8_experts", 5)])
def test_a_folder_that_the_first_release_saved_opens_whole(name, layers):
    model, outputs = load(RELEASED / name, "cpu"), load_file(RELEASED / name / "outputs.safetensors")
    assert_near(model(outputs["ids"]).logits, outputs["logits"], 1e-5)
    found = [each for each in model.modules() if isinstance(each, QuantizedModule)]
    assert len(found) == layers
    assert all(each.quantize_x == name.startswith("fp8") for each in found)


def test_layers_that_transformers_keeps_in_fp32_have_its_range_although_quantised():
    """The results of this T5's `wo` are beyond fp16."""
    outputs = load_file(RELEASED / "fp8_t5" / "outputs.safetensors")
    model = load(RELEASED / "fp8_t5", "cpu", torch.float16)
    assert isinstance(model.encoder.block[0].layer[1].DenseReluDense.wo, QuantizedModule)
    assert_near(model(outputs["ids"], decoder_input_ids=outputs["ids"]).logits, outputs["logits"], 0.02)


def test_a_soft_cap_on_the_attention_survives_saving(tmp_path):
    sizes = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "head_dim": 8,
    }
    config = Gemma2Config(**sizes, attn_logit_softcapping=0.01, initializer_range=1.0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    quantize(model, "fp8").save_pretrained(tmp_path)
    ids = torch.arange(3, 11)[None]
    with torch.no_grad():
        torch.testing.assert_close(load(tmp_path, device="cpu")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "t5", "bert"])
@pytest.mark.parametrize("shard", ["50KB", "1GB"])
def test_an_unquantised_folder_opens_as_transformers_opens_it(tmp_path, family, shard):
    (model := tiny_model(family)).save_pretrained(tmp_path, max_shard_size=shard)
    found = load(tmp_path, "cpu")
    assert type(found) is type(model)
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
    found.half().save_pretrained(tmp_path / "again")
    assert "quantization_config" not in (tmp_path / "again" / "config.json").read_text()


def test_quantised_tensors_without_their_settings_are_refused(tmp_path):
    quantize(wide_model("llama"), "fp8", layers="*_proj").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"has quantised tensors.* but no quantization_config"):
        load(tmp_path, "cpu")


def test_a_folder_without_weights_is_refused(tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"no config\.json with weights in safetensors"):
        load(tmp_path, "cpu")
