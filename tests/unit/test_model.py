"""The problems of a transformers model, from local configs."""

import json
import re
import sys
import warnings
from collections import Counter
from importlib.metadata import version

import pytest
import torch

from lt_tuner import InputError, LtTunerWarning
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.ranges import parse_tokens
from lt_tuner.problems.workload_entry import estimated_us
from lt_tuner.workloads.model import model_entries
from tests.kernel_cases import experts

transformers = pytest.importorskip("transformers")

GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "dtype": "float32"}
QWEN = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "num_hidden_layers": 28,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
SMALL = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
    "dtype": "float16",
}


@pytest.fixture
def read(tmp_path):
    warnings.simplefilter("error", LtTunerWarning)

    def counts(config, tokens=8, tp=1, merged=False, fused=False, **options):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        found = model_entries(
            str(tmp_path), parse_tokens(tokens), tp, ProblemOptions(**options), merged, fused
        )
        return {each.problem.key: each.count for each in found}

    return counts


def test_conv1d_is_stored_k_by_n_and_the_tied_head_counts(read):
    layers = {f"matmul 8x{nk} fp32 nn bias": 12 for nk in ("2304x768", "768x768", "3072x768", "768x3072")}
    assert read(GPT2) == {**layers, "matmul 8x50257x768 fp32 nt": 1}


def test_only_some_layers_have_a_bias(read):
    assert read(QWEN) == {
        "matmul 8x1536x1536 bf16 nt bias": 28,
        "matmul 8x256x1536 bf16 nt bias": 56,
        "matmul 8x1536x1536 bf16 nt": 28,
        "matmul 8x8960x1536 bf16 nt": 56,
        "matmul 8x1536x8960 bf16 nt": 28,
        "matmul 8x151936x1536 bf16 nt": 1,
    }


def test_tp_follows_the_models_plan(read):
    found = read(QWEN, tp=2)
    # The plan of transformers 5.0 leaves the head whole.
    head = 151936 if version("transformers").startswith("5.0.") else 75968
    assert found == {
        "matmul 8x768x1536 bf16 nt bias": 28,
        "matmul 8x128x1536 bf16 nt bias": 56,
        "matmul 8x1536x768 bf16 nt": 28,
        "matmul 8x4480x1536 bf16 nt": 56,
        "matmul 8x1536x4480 bf16 nt": 28,
        f"matmul 8x{head}x1536 bf16 nt": 1,
    }


def test_a_rowwise_layer_loses_its_bias(read):
    found = read({**SMALL, "mlp_bias": True}, tp=2)
    assert (found["matmul 8x160x256 fp16 nt bias"], found["matmul 8x256x160 fp16 nt"]) == (4, 2)


def test_split_heads_are_said(read):
    with pytest.warns(LtTunerWarning, match="does not divide the 2 heads of k_proj"):
        assert "matmul 8x64x256 fp16 nt" in read(SMALL, tp=4)


def test_a_size_that_tp_does_not_divide_gives_each_cards_share(read):
    found = read({**SMALL, "vocab_size": 1001, "intermediate_size": 321}, tp=2)
    shapes = {"161x256", "160x256", "256x161", "256x160", "501x256", "500x256"}
    assert {f"matmul 8x{each} fp16 nt" for each in shapes} <= found.keys()


def test_merged_is_what_engines_run(read):
    assert read(QWEN, merged=True) == {
        "matmul 8x2048x1536 bf16 nt bias": 28,
        "matmul 8x1536x1536 bf16 nt": 28,
        "matmul 8x17920x1536 bf16 nt": 28,
        "matmul 8x1536x8960 bf16 nt": 28,
        "matmul 8x151936x1536 bf16 nt": 1,
    }
    # Four cards share two heads of keys, and a vocabulary that is padded to 1,024.
    assert list(read(SMALL, tp=4, merged=True)) == [
        f"matmul 8x{each} fp16 nt" for each in ("384x256", "256x128", "160x256", "256x80", "256x256")
    ]
    assert "matmul 8x50304x768 fp32 nt" in read({**GPT2, "n_layer": 1}, merged=True)


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"model_type": "llava", "text_config": {**SMALL, "dtype": "bfloat16"}}, "bf16"),
        (
            {"model_type": "llava", "text_config": {**SMALL, "dtype": "bfloat16"}, "torch_dtype": "float16"},
            "fp16",
        ),
    ],
)
def test_a_nested_dtype_counts_and_a_vision_tower_is_named(read, config, dtype):
    with pytest.warns(LtTunerWarning, match=r"such as \S*vision_tower.*see another M.*autotune") as caught:
        assert {key.split()[2] for key in read(config)} == {dtype}
    assert "assumed" not in str(caught[0].message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**SMALL, "dtype": None}, "it names no dtype, so fp32 is assumed"),
        (
            {"model_type": "whisper", "architectures": ["WhisperModel"], "dtype": "float16"},
            "its encoder and its decoder see different M",
        ),
        ({"model_type": "vit", "dtype": "float16"}, "it takes pixel_values"),
        (
            {**SMALL, "model_type": "bert", "architectures": ["BertModel"]},
            "such as pooler.dense, see another M",
        ),
    ],
)
def test_what_must_be_assumed_is_said(read, config, message):
    with pytest.warns(LtTunerWarning, match=f"{message}.*autotune"):
        assert read(config)


def test_a_linear_layer_with_a_product_of_its_own(read, monkeypatch):
    class Grouped(torch.nn.Linear):
        def forward(self, x):
            return (x[..., None, None, :] @ self.weight.view(2, -1, self.in_features).mT).flatten(-3)

    class Rewritten(torch.nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    def mlp(self, config, stock=transformers.models.llama.modeling_llama.LlamaMLP.__init__):
        stock(self, config)
        self.up_proj, self.down_proj = Grouped(256, 320), Rewritten(320, 256)

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "__init__", mlp)
    with pytest.warns(LtTunerWarning, match="skipped 2 layers of Grouped, whose product is its own"):
        found = read(SMALL)
    assert found["matmul 8x320x256 fp16 nt"] == found["matmul 8x256x320 fp16 nt"] == 2


def test_a_renamed_type_is_the_architecture_that_it_names(read):
    renamed = {
        "model_type": "acme_v1",
        "architectures": ["LlamaForCausalLM"],
        "auto_map": {"AutoConfig": "a.B"},
    }
    with pytest.warns(LtTunerWarning, match="no model type 'acme_v1', so this is its own LlamaForCausalLM"):
        found = read({**SMALL, **renamed})
    assert found == read(SMALL)


def operations(found):
    counts = Counter()
    for key, count in found.items():
        counts[" ".join([key.split()[0], *re.findall(r"scale=(\S+)", key)])] += count
    return counts


def _group(*targets, **weights):
    return {"targets": targets, "weights": weights}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "fp8"}, {"fp8_linear tensor": 14, "matmul": 1}),
        (
            {
                "quant_method": "fp8",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": ["layers.1.mlp"],
            },
            {"fp8_linear 128x128": 11, "matmul": 4},
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "ignore": ["lm_head", "re:.*o_proj$"],
                "config_groups": {
                    "all": _group("Linear", type="float", num_bits=8, strategy="channel"),
                    "mlp": _group("re:.*mlp", type="float", num_bits=4, group_size=16),
                },
            },
            {"w8a16_linear row": 6, "nvfp4_linear nvfp4": 6, "matmul": 3},
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.0*"]},
            {"nvfp4_linear nvfp4": 8, "matmul": 7},
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.0.mlp": {"quant_algo": "FP8"}},
            },
            {"fp8_linear tensor": 3, "matmul": 12},
        ),
    ],
)
def test_quantisation_settings_choose_each_layers_operation(read, settings, expected):
    config = {**SMALL, "quantization_config": settings}
    assert operations(read(config)) == operations(read(config, dtype="bf16")) == expected
    assert read(config, op="matmul") == read(SMALL)


def test_modelopts_own_file_and_fp8_experts(read, tmp_path):
    settings = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    found = read({**SMALL, "model_type": "mixtral"})
    assert operations(found) == {"fp8_linear tensor": 8, "fp8_experts tensor": 2, "matmul": 3}


def test_a_format_with_no_operation_is_not_tuned_as_another(read):
    with pytest.warns(LtTunerWarning, match="skipped 14 layers in 'hqq'"):
        assert list(read({**SMALL, "quantization_config": {"quant_method": "hqq"}})) == [
            "matmul 8x1000x256 fp16 nt"
        ]


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn"]}, {"g128": 6, "none": 9}),
        ({"quant_method": "gptq", "group_size": 64, "desc_act": True, "lm_head": True}, {"g64_desc_act": 15}),
        (
            {"quant_method": "gptq", "group_size": 32, "dynamic": {".*down": {"bits": 8}, "-:.*1.mlp": {}}},
            {"q4_0": 10, "q8_0": 1, "none": 4},
        ),
        (
            {"quant_method": "auto-round", "group_size": -1, "extra_config": {"o_proj": {"bits": 16}}},
            {"g128": 12, "none": 3},
        ),
    ],
)
def test_integer_checkpoints_give_each_layer_its_scale_mode(read, settings, layers):
    found = Counter()
    for key, count in read({**SMALL, "quantization_config": settings}).items():
        found[key.partition("scale=")[2].partition(" ")[0] or "none"] += count
    assert found == layers


def test_head_dim_and_ranges_of_tokens(read):
    found = read(SMALL, tokens="1,2-64,1", dtype="bf16")
    assert found["matmul 1x512x256 bf16 nt"] == found["matmul 2-64x256x512 bf16 nt"] == 2


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, "experts 8x640x256 fp16 nt silu experts=8 top_k=2"),
        ({"tp": 2, "dtype": "bf16"}, "experts 8x320x256 bf16 nt silu experts=8 top_k=2"),
        ({"op": "nvfp4_linear"}, "experts 8x640x256 fp16 nt b=fp4_e2m1 scale=nvfp4 silu experts=8 top_k=2"),
        (
            {"op": "fp8_linear", "scale_mode": "row"},
            "fp8_experts 8x640x256 fp16 nt b=fp8_e4m3 scale=row silu experts=8 top_k=2",
        ),
    ],
)
def test_experts_and_routers_are_listed(read, options, key):
    plan = {
        "layers.*.mlp.experts.gate_up_proj": "packed_colwise",
        "layers.*.mlp.experts.down_proj": "rowwise",
    }
    found = read({**SMALL, "model_type": "mixtral", "base_model_tp_plan": plan}, **options)
    assert found[key] == found[f"matmul 8x8x256 {key.split()[2]} nt"] == 2
    assert sum(found.values()) == 2 * 6 + 1


def test_a_router_that_widens_is_fp32_and_experts_have_their_share(read):
    found = read({"model_type": "deepseek_v3", "dtype": "bfloat16", "num_hidden_layers": 4})
    assert (
        found["matmul 8x256x7168 fp32 nt"]
        == found["experts 8x4096x7168 bf16 nt silu experts=256 top_k=8"]
        == 1
    )
    one, many = (estimated_us(experts(f"{m}x1536x2048", 128, 8)) for m in (1, 128))
    assert (round(one), round(many)) == (27, 405)


def test_experts_of_another_formula_are_said(read):
    with pytest.warns(
        LtTunerWarning, match="2 layers of experts left to transformers, since .* not plain SiLU"
    ):
        assert read({**SMALL, "model_type": "mixtral", "hidden_act": "relu"})["matmul 8x8x256 fp16 nt"] == 2


def test_an_operation_applies_to_the_layers_that_can_have_it(read):
    with pytest.warns(LtTunerWarning, match="skipped 2 layers .*K cannot be 320"):
        found = read({**SMALL, "dtype": "bfloat16"}, op="q4k_linear")
    assert {tuple(key.split()[0:3:2]) for key in found} == {("q4k_linear", "bf16")}


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"dtype": "fp8"}, "scaled_matmul 8x2304x768 fp8_e4m3 nt out=bf16 scale=tensor bias"),
        ({"scale_mode": "row"}, "scaled_matmul 8x2304x768 fp8_e4m3 nt out=bf16 scale=row bias"),
        ({"dtype": "int8"}, "matmul 8x2304x768 int8 nt out=int32"),
        (
            {"op": "nvfp4_linear", "dtype": "fp16"},
            "nvfp4_linear 8x2304x768 fp16 nt b=fp4_e2m1 scale=nvfp4 bias",
        ),
        ({"epilogue": "none"}, "matmul 8x2304x768 fp32 nn"),
    ],
)
def test_options(read, options, key):
    assert read({**GPT2, "n_layer": 1}, **options)[key] == 1


def test_an_unknown_architecture_falls_back_to_its_type(read):
    with pytest.warns(LtTunerWarning, match="no LLaMAForCausalLM, so this is a LlamaForCausalLM"):
        assert "matmul 8x1000x256 fp16 nt" in read({**SMALL, "architectures": ["LLaMAForCausalLM"]})


def test_a_kernel_named_in_the_config_is_not_fetched(read, capfd):
    assert read({**SMALL, "attn_implementation": "someone/kernel"}) == read(SMALL)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ('{"model_type": ', {}, "not valid JSON"),
        ("[]", {}, "no JSON object"),
        ("{}", {}, "no model_type"),
        ({**SMALL, "quantization_config": "fp8"}, {}, "no sense"),
        ({"model_type": "nothing"}, {}, "model type 'nothing'"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, {}, "needs remote code"),
        ({**SMALL, "architectures": ["Mine"], "auto_map": {"AutoModel": "a.Mine"}}, {}, "needs remote code"),
        ({**SMALL, "hidden_size": "wide"}, {}, "cannot build"),
        ({**SMALL, "num_hidden_layers": 10**9}, {}, "limit of 1,024"),
        ({**SMALL, "vision_depth": 10**9}, {}, "limit of 1,024"),
        (GPT2, {"tp": 2}, "no tensor-parallel plan"),
        (SMALL, {"tp": 3, "merged": True}, "does not divide model.layers.0.self_attn.q_proj evenly"),
        (SMALL, {"tp": 2, "fused": True}, "goes with neither"),
        ({**SMALL, "quantization_config": {"quant_method": "lt_tuner"}}, {}, "names no format: pass --op"),
        (GPT2, {"fused": True, "dtype": "tf32"}, "only fp16, bf16 and fp32"),
        ({"model_type": "t5", "dtype": "bfloat16"}, {"fused": True}, "its encoder and its decoder"),
        ({**SMALL, "quantization_config": {"quant_method": "fp8", "ignored_layers": 3}}, {}, "no sense"),
        (SMALL, {"op": "cumsum"}, "which cumsum is not"),
        (SMALL, {"dtype": "fp17"}, "^unknown dtype"),
    ],
)
def test_a_bad_model_is_refused_in_one_line(read, config, arguments, message):
    with pytest.raises(InputError, match=message) as caught:
        read(config, **arguments)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["", "absent", "absent/config.json"])
def test_a_missing_path(tmp_path, name):
    with pytest.raises(InputError, match=r"cannot read .*No such file"):
        model_entries(str(tmp_path / name), [range(1, 2)], 1, ProblemOptions(), False, False)


def test_an_unreachable_hub(monkeypatch):
    def unreachable(name):
        raise OSError("no connection\nand much advice")

    monkeypatch.setattr(transformers.PreTrainedConfig, "get_config_dict", unreachable)
    with pytest.raises(InputError, match=r"no file or folder, and the hub gave no config: no connection$"):
        model_entries("someone/model", [range(1, 2)], 1, ProblemOptions(), False, False)


def test_a_missing_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"lt-tuner\[transformers\]"):
        read(SMALL)
