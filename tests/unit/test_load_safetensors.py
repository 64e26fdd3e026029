"""`lt_tuner.load` on FP8 and NVFP4 safetensors, as each of their makers writes them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from lt_tuner import InputError, UnsupportedError, load
from tests.checkpoint_data import IDS, MAKERS, assert_near, write_safetensors

Q = "model.layers.1.self_attn.q_proj"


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
        (f"{Q}.weight", torch.ones(256, 256, dtype=torch.int8), InputError, f"{Q} of .* not torch.int8"),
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
        ({"quant_method": "awq"}, "quantised with 'awq'"),
        ({"weight_block_size": [192, 192]}, r"blocks of \[192, 192\]"),
        ({"config_groups": {"0": {"weights": {"block_structure": [64, 64]}}}}, r"blocks of \[64, 64\]"),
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
