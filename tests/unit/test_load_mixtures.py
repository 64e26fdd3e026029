"""`load` keeps a mixture's experts quantised, from every kind of checkpoint."""

import json

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

import lt_tuner
from benchmarks import gguf_files
from lt_tuner import InputError, LtTunerWarning, QuantizedExperts, UnsupportedError, dispatcher
from lt_tuner.problems import ProblemOptions
from lt_tuner.workloads import Workload
from tests.checkpoint_data import IDS, MAKERS, Kind, assert_near, same_bits, stored
from tests.experts_data import tiny_mixture
from tests.integer_data import random_layer, settings_of
from tests.models import tiny_model

SCHEMES = {
    "awq": {"sym": False, "group_size": 32},
    "gptq": {"group_size": 32, "desc_act": True},
    "gptq_v2": {"bits": 8, "group_size": -1},
    "compressed-tensors": {"group_size": 64},
    "gptqmodel": {"bits": 8, "group_size": 32, "sym": False},
}


def matrix_of(maker, n, k):
    """One matrix's tensors as the maker stores a linear layer, and its values."""
    if maker in SCHEMES:
        tensors, values = random_layer(maker, n, k, size=0.1, **SCHEMES[maker])
        return tensors | ({"bias": torch.zeros(n).half()} if maker == "gptq" else {}), values
    _, parts, values = stored(MAKERS[maker][1], n, k)
    return MAKERS[maker][2](parts), values


def write_mixture(folder, family, maker, change=None, names=("experts.", "expert."), **sizes):
    """Quantises the matrices that have any of those names. Returns the model with their values."""
    tiny_mixture(family, **sizes).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    quantised = dict(tensors)
    for key in [each for each in tensors if any(name in each for name in names)]:
        parts, tensors[key] = matrix_of(maker, *quantised.pop(key).shape)
        quantised |= {key.removesuffix("weight") + name: each.contiguous() for name, each in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    if change:
        change(quantised)
    own = settings_of(maker, **SCHEMES[maker]) if maker in SCHEMES else MAKERS[maker][0]
    save(folder, quantised, own or {"quant_method": "modelopt"})
    return plain


def save(folder, tensors, settings):
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def assert_is_saved_whole(model, folder):
    model.save_pretrained(folder)
    loaded = lt_tuner.load(folder, "cpu", "float32")
    assert same_bits(loaded.state_dict(), model.state_dict())
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def assert_lists_what_runs(model, source):
    dispatcher.stats(reset=True)
    model.bfloat16()(IDS)
    entries = Workload(model=str(source), tokens=IDS.shape[1]).entries(ProblemOptions(dtype="bf16"))
    ran = {key: count for key, count in dispatcher.stats()["problems"].items() if "experts=" in key}
    assert {each.problem.key: each.count for each in entries if each.problem.experts} == ran != {}


@pytest.mark.parametrize(
    ("family", "maker", "sizes"),
    [
        ("qwen3_moe", "transformers", {"hidden_size": 192, "moe_intermediate_size": 256}),
        ("deepseek_v3", "transformers", {"moe_intermediate_size": 128, "hidden_size": 256}),
        ("mixtral", "compressed-tensors FP8", {"num_local_experts": 12}),
        ("mixtral", "ModelOpt FP8", {}),
        ("qwen3_moe", "ModelOpt NVFP4", {}),
        ("mixtral", "compressed-tensors NVFP4", {}),
        ("qwen3_moe", "awq", {}),
        ("mixtral", "gptq", {}),
        ("qwen2_moe", "gptq_v2", {}),
        ("deepseek_v3", "compressed-tensors", {"moe_intermediate_size": 64}),
    ],
)
def test_a_checkpoints_experts_give_the_logits_of_their_values(tmp_path, family, maker, sizes):
    expected = write_mixture(tmp_path, family, maker, **sizes)(IDS).logits
    model = lt_tuner.load(tmp_path, "cpu", "float32")
    assert type(model.model.layers[0].mlp.experts) is QuantizedExperts
    torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert_is_saved_whole(model, tmp_path / "saved")


def without(*words):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if all(word in key for word in words)]


@pytest.mark.parametrize(
    ("maker", "change", "sizes", "error", "message"),
    [
        ("gptqmodel", None, {}, UnsupportedError, "int8 of .* never widened"),
        ("awq", without("0.mlp.experts.1.gate_proj", "qzeros"), {}, InputError, "1.gate_proj.qzeros"),
        (
            "gptq",
            lambda tensors: tensors["model.layers.0.mlp.experts.1.up_proj.bias"].add_(1),
            {},
            UnsupportedError,
            "no bias",
        ),
        (
            "transformers",
            without("1.mlp.experts.2.up_proj", "scale"),
            {},
            InputError,
            "2.up_proj.weight_scale_inv",
        ),
        ("transformers", without("1.mlp.experts.3.down_proj"), {}, InputError, "the down of expert 3"),
        ("transformers", None, {"moe_intermediate_size": 192}, UnsupportedError, "no multiple of 128"),
    ],
)
def test_experts_that_cannot_be_loaded_are_named(tmp_path, maker, change, sizes, error, message):
    write_mixture(tmp_path, "qwen3_moe", maker, change, **sizes)
    with pytest.raises(error, match=message):
        lt_tuner.load(tmp_path, "cpu")


def test_a_packed_router_is_widened_and_the_layers_that_run_are_listed(tmp_path):
    expected = write_mixture(tmp_path, "qwen3_moe", "awq", names=("mlp.",), num_local_experts=8)(IDS).logits
    with pytest.warns(LtTunerWarning, match="2 int4 tensors .* are widened"):
        model = lt_tuner.load(tmp_path, "cpu", "float32")
    assert_near(model(IDS).logits, expected, 1e-5)
    assert_lists_what_runs(model, tmp_path)


def write_gpt_oss(folder, change=None, **changes):
    model = tiny_mixture("gpt_oss", torch.float32, **changes)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [each for each in tensors if each.endswith("_proj")]:
        experts, k, n = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(121, 129, (experts, n, k // 32), dtype=torch.uint8)
    if change:
        change(tensors)
    save(
        folder,
        tensors,
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    )


@pytest.mark.parametrize("changes", [{}, {"swiglu_limit": 1.5}], ids=str)
def test_gpt_oss_gives_the_logits_of_transformers_dequantised_load(tmp_path, changes):
    write_gpt_oss(tmp_path, **changes)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    model = lt_tuner.load(tmp_path, "cpu", "float32")
    assert model.model.layers[0].mlp.experts.format == "mxfp4"
    assert_near(model(IDS).logits, theirs.float()(IDS).logits, 1e-5)
    assert_is_saved_whole(model, tmp_path / "saved")
    assert_lists_what_runs(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", lambda each: each.fill_(255), "down_proj_blocks.* NaN"),
        ("gate_up_proj_blocks", lambda each: each[:, 2:].contiguous(), "where the config gives"),
        ("gate_up_proj_bias", lambda each: each[1:], "another shape"),
    ],
)
def test_a_damaged_gpt_oss_is_named(tmp_path, name, change, message):
    key = f"model.layers.1.mlp.experts.{name}"
    write_gpt_oss(tmp_path, lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(InputError, match=message):
        lt_tuner.load(tmp_path, "cpu")


def write_gguf(path, family, kinds, change=list):
    """Returns the model of the same file with every tensor decoded. `kinds` are gate's, up's and down's."""
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 1,
    }
    if family == "mixtral":
        del sizes["moe_intermediate_size"]
    config, of_experts = (
        tiny_model(family, **sizes).config,
        dict(zip(("gate", "up", "down"), kinds, strict=True)),
    )
    kind_of = lambda name, _: of_experts[name.split("_")[1]] if "_exps" in name else Kind.Q8_0  # noqa: E731
    tensors = change(list(gguf_files.random_tensors(config, kind_of)))
    gguf_files.write(
        path,
        config,
        [(name, gguf.dequantize(each, kind) if kind else each, None) for name, each, kind in tensors],
    )
    plain = lt_tuner.load(path, "cpu")
    gguf_files.write(path, config, tensors)
    return plain


def merged(tensors):
    (name, gate, kind), (_, up, _) = parts = [
        each for each in tensors if "gate_exps" in each[0] or "up_exps" in each[0]
    ]
    both = torch.cat([torch.from_numpy(gate), torch.from_numpy(up)], 1).numpy()
    return [
        *(each for each in tensors if all(each is not part for part in parts)),
        (name.replace("gate", "gate_up"), both, kind),
    ]


@pytest.mark.filterwarnings("ignore:2 Q8_0 tensors")  # DeepSeek's attn_k_b and attn_v_b
@pytest.mark.parametrize(
    ("family", "kinds", "change"),
    [
        ("qwen3_moe", (Kind.Q4_K, Kind.Q4_K, Kind.Q6_K), list),
        ("qwen3_moe", (Kind.IQ4_XS, Kind.IQ4_XS, Kind.Q5_1), merged),
        ("mixtral", (Kind.Q4_0, Kind.Q5_K, Kind.Q8_0), list),
        ("qwen2_moe", (Kind.Q2_K, Kind.Q3_K, Kind.IQ4_NL), list),
        ("deepseek_v2", (Kind.Q4_K, Kind.Q4_K, Kind.Q5_0), list),
        ("gpt_oss", (Kind.MXFP4,) * 3, list),
    ],
)
def test_a_gguf_mixture_gives_the_logits_of_its_decoded_file(tmp_path, family, kinds, change):
    expected = write_gguf(path := tmp_path / "model.gguf", family, kinds, change)(IDS).logits
    model = lt_tuner.load(path, "cpu")
    assert type(model.model.layers[0].mlp.experts) is QuantizedExperts
    assert_near(model(IDS).logits, expected, 2e-3)
    assert_is_saved_whole(model, tmp_path / "saved")
    assert_lists_what_runs(model, path)


def test_gguf_experts_of_a_type_that_would_be_widened_are_refused(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", "qwen3_moe", (Kind.Q4_K, Kind.IQ3_S, Kind.Q4_K))
    with pytest.raises(UnsupportedError, match=r"ffn_up_exps.* is IQ3_S, and experts are never widened"):
        lt_tuner.load(path, "cpu")
