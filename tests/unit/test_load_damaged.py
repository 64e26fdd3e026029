"""`lt_tuner.load` names what is wrong with a folder of safetensors, and opens what is only unusual."""

import json
import shutil
from math import inf, nan
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lt_tuner import InputError, UnsupportedError, load
from tests.checkpoint_data import IDS, MAKERS, assert_near, write_safetensors

Q = "model.layers.0.self_attn.q_proj"
EXPERTS = "model.layers.0.mlp.experts"
RELEASED = Path(__file__).parents[1] / "data" / "released_folders"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = shutil.copytree(RELEASED, tmp_path_factory.mktemp("sound") / "folders")
    for maker in MAKERS:
        write_safetensors(root / maker, maker)
    # The same experts, matrix by matrix.
    folder = shutil.copytree(root / "fp8_experts", root / "experts")
    tensors = load_file(folder / "model.safetensors")
    for stack, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        for suffix in ("", "_scale"):
            for number, whole in enumerate(tensors.pop(f"{EXPERTS}.{stack}{suffix}")):
                for part, each in zip(parts, whole.chunk(len(parts)), strict=True):
                    tensors[f"{EXPERTS}.{number}.{part}_proj.weight{suffix}"] = each.clone()
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", quantization_config=MAKERS["compressed-tensors FP8"][0])
    return root


@pytest.fixture
def changed(originals, tmp_path):
    def copy(name, change=None):
        folder = shutil.copytree(originals / name, tmp_path / name)
        if change:
            tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
            change(tensors)
            save_file(tensors, folder / "model.safetensors")
        return folder

    return copy


def edit(file, **changes):
    file.write_text(json.dumps({**(json.loads(file.read_text()) if file.exists() else {}), **changes}))


def last_set_to(key, value):
    return lambda tensors: tensors[key].view(-1)[-1:].copy_(torch.tensor([value]))


@pytest.mark.parametrize(
    ("value", "cause"), [(0, "zero"), (-1, "negative"), (nan, "finite"), (inf, "finite")]
)
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("transformers", f"{Q}.weight_scale_inv"),
        ("compressed-tensors FP8", f"{Q}.weight_scale"),
        ("ModelOpt FP8", f"{Q}.weight_scale"),
        ("ModelOpt NVFP4", f"{Q}.weight_scale"),
        ("ModelOpt NVFP4", f"{Q}.weight_scale_2"),
        ("compressed-tensors NVFP4", f"{Q}.weight_global_scale"),
        ("experts", f"{EXPERTS}.2.up_proj.weight_scale"),
        ("fp8_experts", f"{EXPERTS}.down_scale"),
    ],
)
def test_a_bad_scale_is_named(changed, name, key, value, cause):
    value = (
        nan if value == inf and key.endswith("scale") and "NVFP4" in name else value
    )  # e4m3 has no infinity
    with pytest.raises(InputError, match=f"'{key}' has a scale .*{cause}"):
        load(changed(name, last_set_to(key, value)), "cpu")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("fp8", f"{Q}.weight", nan),
        ("fp8", f"{Q}.weight", -nan),
        ("experts", f"{EXPERTS}.1.down_proj.weight", nan),
        ("fp8_experts", f"{EXPERTS}.gate_up", nan),
        ("fp8", f"{Q}.bias", nan),
        ("fp8", "model.norm.weight", -inf),
        ("fp8", "model.embed_tokens.weight", 1e6),
    ],
)
def test_weights_that_are_not_finite_are_named(changed, name, key, value):
    with pytest.raises(InputError, match=f"'{key}' .*(NaN|not finite)"):
        load(changed(name, last_set_to(key, value)), "cpu", torch.float16)


def test_a_saved_k_quant_scale_that_is_not_finite_is_named(changed):
    with pytest.raises(InputError, match=f"{Q}.*finite"):
        load(changed("q4k", lambda tensors: tensors[f"{Q}.weight"][5, :2].fill_(255)), "cpu")


@pytest.mark.parametrize(
    ("name", "scale", "byte", "rows"),
    [
        ("transformers", "weight_scale_inv", 0x80, 128),
        ("compressed-tensors FP8", "weight_scale", 0, 1),
        ("ModelOpt NVFP4", "weight_scale", 0x08, 1),
        ("ModelOpt NVFP4", "weight_scale", 0xF7, 1),  # as ModelOpt writes a block whose scale underflows
    ],
)
def test_weights_of_zero_may_have_a_scale_of_zero(changed, name, scale, byte, rows):
    def change(tensors):
        tensors[f"{Q}.weight"].view(torch.uint8)[:rows] = byte
        tensors[f"{Q}.{scale}"][0].zero_()

    is_used = load(changed(name, change), "cpu").get_submodule(Q).dequantize().any(1)
    assert is_used.tolist() == [False] * rows + [True] * (256 - rows)


@pytest.mark.parametrize(
    ("key", "like"),
    [
        ("model.layers.0.self_attn.q_norm.weight", "model.norm.weight"),
        ("model.layers.0.mlp.up_proj.bias", "model.norm.weight"),
        ("model.layers.1.self_attn.q_proj.weight", f"{Q}.weight"),
        ("model.layers.1.self_attn.q_proj.weight_scale", f"{Q}.weight_scale"),
        ("norm.weight", "model.norm.weight"),
    ],
)
def test_a_stray_tensor_is_named(changed, key, like):
    with pytest.raises(InputError, match=f"(no place for|twice).*'{key}'"):
        load(changed("fp8", lambda tensors: tensors.update({key: tensors[like].clone()})), "cpu")


@pytest.mark.parametrize("architecture", ["Qwen2ForCausalLM", "Qwen2Model"])
def test_tensors_that_the_model_rightly_ignores_are_no_strays(originals, changed, architecture):
    def change(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        for name in ("q_proj.input_scale", "k_scale", "v_proj.v_scale", "rotary_emb.inv_freq"):
            tensors[f"model.layers.0.self_attn.{name}"] = torch.ones(1)
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(1)

    folder = changed("transformers", change)
    edit(folder / "config.json", architectures=[architecture], num_nextn_predict_layers=1)
    expected = load(originals / "transformers", "cpu").model(IDS).last_hidden_state
    assert torch.equal(load(folder, "cpu").base_model(IDS).last_hidden_state, expected)


def settings(method, **values):
    return {"quantization_config": {"quant_method": method, **values}}


def group(**values):
    return settings("compressed-tensors", config_groups={"all": {"targets": ["Linear"], **values}})


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        *[
            ("config.json", {key: value}, key)
            for key, value in [
                ("hidden_size", "large"),
                ("model_type", ["qwen2"]),
                ("architectures", "Qwen2Model"),
                ("dtype", "brain"),
                ("text_config", 3),
                ("rms_norm_eps", nan),
                ("quantization_config", "fp8"),
                ("num_hidden_layers", 10**9),
                ("num_labels", 10**9),
            ]
        ],
        ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": "big"}}, "rope_theta"),
        ("config.json", {"hidden_act": "nothing"}, "nothing"),
        ("config.json", {"vocab_size": 10**12}, "another shape to 'model.embed_tokens.weight'"),
        ("config.json", {"intermediate_size": 10**12}, "mlp.* only .* bytes"),
        ("config.json", settings(["fp8"]), "quant_method"),
        ("config.json", settings("fp8", weight_block_size="big"), "weight_block_size"),
        ("config.json", settings("fp8", activation_scheme=1), "activation_scheme"),
        ("config.json", settings("fp8", ignored_layers="lm_head"), "ignored_layers"),
        ("config.json", settings("lt_tuner", quantize_x="false"), "quantize_x"),
        ("config.json", settings("compressed-tensors", config_groups=[1]), "config_groups"),
        ("config.json", group(weights="fp8"), "weights"),
        ("config.json", group(input_activations={"num_bits": "8"}), "num_bits"),
        ("config.json", group(targets=["re:("]), "pattern"),
        ("hf_quant_config.json", {"quantization": ["FP8"]}, "'quantization' in .*hf_quant"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": 8}}, "quant_algo"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("generation_config.json", {"do_sample": "false"}, "do_sample"),
        ("generation_config.json", {"max_new_tokens": -1}, "max_new_tokens"),
        (INDEX, {}, "weight_map"),
        (INDEX, {"weight_map": ["model.safetensors"]}, "weight_map"),
        (INDEX, {"weight_map": {"some.weight": 1}}, "some.weight"),
        (INDEX, {"weight_map": {"some.weight": None}}, "some.weight"),
        (INDEX, {"weight_map": {"some.weight": "a\0b"}}, "no file"),
        (INDEX, {"weight_map": {"some.weight": "../ModelOpt FP8/model.safetensors"}}, "outside its folder"),
        (
            INDEX,
            {"weight_map": {"some.weight": str(RELEASED / "fp8/model.safetensors")}},
            "outside its folder",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named_in_one_line(changed, file, changes, message):
    folder = changed("ModelOpt FP8")
    edit(folder / file, **changes)
    with pytest.raises(InputError, match=message) as caught:
        load(folder, "cpu")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("changes", [{"model_type": "mine"}, {"architectures": ["Mine"]}])
def test_a_model_with_code_of_its_own_is_not_taken_for_another(changed, changes):
    folder = changed("fp8")
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "mine.Mine"}, **changes)
    with pytest.raises(UnsupportedError, match="needs remote code"):
        load(folder, "cpu")


def test_the_index_chooses_between_two_tensors_of_one_name(changed):
    folder = changed("fp8")
    save_file({"model.norm.weight": torch.full((32,), 2.0)}, folder / "norm.safetensors")
    edit(folder / INDEX, weight_map={"model.norm.weight": "norm.safetensors", "x": "model.safetensors"})
    outputs = load_file(folder / "outputs.safetensors")
    assert_near(load(folder, "cpu")(outputs["ids"]).logits, 2 * outputs["logits"], 1e-5)
    edit(folder / INDEX, weight_map={"y": "norm.safetensors", "x": "model.safetensors"})
    with pytest.raises(InputError, match=r"'model\.norm\.weight' is in two files"):
        load(folder, "cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_is_read(changed, encoding):
    folder = changed("fp8")
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding)
    outputs = load_file(folder / "outputs.safetensors")
    assert_near(load(folder, "cpu")(outputs["ids"]).logits, outputs["logits"], 1e-5)
