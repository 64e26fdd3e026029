"""A GGUF file's metadata reaches the model, as the original model and llama.cpp both show."""

import math
import shutil
import subprocess
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy
import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from benchmarks import gguf_files
from lt_tuner import load
from lt_tuner.checkpoints.gguf.architectures import ARCHITECTURES, MIXTRAL
from tests.checkpoint_data import assert_near
from tests.models import tiny_model

IDS = torch.arange(3, 43)[None]
CONTEXT = 2048
NONE = MappingProxyType({})


class Case(NamedTuple):
    family: str
    settings: dict = NONE  # of the original model
    keys: dict = NONE  # beside those that the settings give
    tensors: dict = NONE
    zeroed: tuple = ()  # biases that are zero, and left out of the file
    as_llama_cpp: bool = True


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


def yarn(**values):
    return rope("yarn", factor=8.0, original_max_position_embeddings=CONTEXT // 8, **values)


def longrope(family, original, pairs=16, **values):
    """llama.cpp chooses the factors by its context of 256, and transformers by the 40 tokens."""
    short, long = numpy.linspace(1, 2, pairs).tolist(), numpy.linspace(1.5, 9, pairs).tolist()
    gain = math.sqrt(1 + math.log(CONTEXT / original) / math.log(original))
    settings = rope(
        "longrope", short_factor=short, long_factor=long, original_max_position_embeddings=original, **values
    )
    keys = {".rope.scaling.original_context_length": original, ".rope.scaling.attn_factor": gain}
    if family == "phi3":
        settings["original_max_position_embeddings"] = original
    else:
        keys[".rope.scaling.type"] = "longrope"
    return Case(family, settings, keys, {"rope_factors_short": short, "rope_factors_long": long})


def llama3(original):
    bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": original}
    settings = rope("llama3", rope_theta=5e5, factor=32.0, **bounds)
    config = tiny_model("llama", **settings, max_position_embeddings=2**17).config
    divisors = 5e5 ** -(torch.arange(16) / 16) / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    return Case("llama", {**settings, "max_position_embeddings": 2**17}, tensors={"rope_freqs": divisors})


def evenly(divisor, gain):
    """The settings of a model that divides every frequency, and multiplies the cosines and sines."""
    factors = {"short_factor": [divisor] * 16, "long_factor": [divisor] * 16}
    return rope("longrope", **factors, attention_factor=gain, original_max_position_embeddings=CONTEXT)


def gemma3_rope(settings):
    sliding = {"rope_type": "default", "rope_theta": 40.0}
    both = {"full_attention": settings["rope_parameters"], "sliding_attention": sliding}
    return {**GEMMA, "num_hidden_layers": 6, "rope_parameters": both}


LINEAR = rope("linear", factor=4.0)
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
GEMMA_27B = {**GEMMA, "hidden_size": 16, "intermediate_size": 16, "query_pre_attn_scalar": 8}
CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
GRANITE = {
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 6.0,
}
GRANITE_4 = {
    ".attention.head_count_kv": [1, 1],
    ".expert_count": 0,
    ".expert_used_count": 0,
    ".expert_shared_feed_forward_length": 96,
    ".ssm.conv_kernel": 4,
    ".rope.scaling.finetuned": True,
}
# transformers' norms of the latent vectors keep their default epsilon, whatever the config's.
LATENT = {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16, "rms_norm_eps": 1e-6}
PLAIN = {
    "llama": {"head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen2": {},
    "qwen3": {"head_dim": 48},
    "gemma2": GEMMA | CAPS,
    "gemma3_text": {**GEMMA, "num_hidden_layers": 7, "final_logit_softcapping": 3.0},
    "phi3": {},
    "granite": GRANITE,
    "olmo2": {"tie_word_embeddings": False},
    "smollm3": {"num_hidden_layers": 5},
    "gpt2": {"n_inner": 48, "layer_norm_epsilon": 0.01},
    "mixtral": {},
    "qwen2_moe": {"tie_word_embeddings": False},
    "qwen3_moe": {"norm_topk_prob": True},
    "gpt_oss": {"sliding_window": 8, "tie_word_embeddings": False, **rope("default")},
    "deepseek_v2": LATENT,
}
CASES = {
    **{family: Case(family, settings) for family, settings in PLAIN.items()},
    **{
        f"{family} {name}": Case(family, PLAIN[family] | scaling)
        for family in ("llama", "qwen2", "qwen3", "gemma2", "granite", "olmo2", "smollm3")
        for name, scaling in {"linear": LINEAR, "yarn": yarn()}.items()
    },
    "gpt-oss's yarn": Case("gpt_oss", PLAIN["gpt_oss"] | yarn(truncate=False), as_llama_cpp=False),
    "qwen3_moe yarn": Case("qwen3_moe", PLAIN["qwen3_moe"] | yarn()),
    "deepseek_v2 yarn": Case("deepseek_v2", LATENT | yarn(mscale=0.7, mscale_all_dim=0.7)),
    "deepseek_v3": Case("deepseek_v3", LATENT | {"first_k_dense_replace": 1}),
    "deepseek_v3 with no groups": Case(
        "deepseek_v3",
        LATENT | {"n_group": 1, **yarn(mscale=1.0, mscale_all_dim=1.0)},
        {".expert_group_count": None, ".expert_group_used_count": None},
    ),
    "untied head": Case("qwen2", {"tie_word_embeddings": False}),
    "untied gpt2": Case("gpt2", {"tie_word_embeddings": False}),
    "biases": Case("llama", BIASES),
    "some biases": Case("llama", BIASES, zeroed=("o_proj.bias", "gate_proj.bias")),
    "granite's biases": Case("granite", GRANITE | BIASES),
    "qwen3's biases": Case("qwen3", {"attention_bias": True}, as_llama_cpp=False),
    "smollm3's biases": Case("smollm3", BIASES, as_llama_cpp=False),
    "granite 4": Case("granite", GRANITE, GRANITE_4),
    "granite's defaults": Case("granite", {"attention_multiplier": 32**-0.5}, {".attention.scale": None}),
    "no optional key": Case(
        "smollm3",
        {"num_key_value_heads": 2, **rope("default", rope_theta=1e4)},
        dict.fromkeys([".rope.freq_base", ".rope.dimension_count", ".attention.head_count_kv"]),
    ),
    "a factor alone": Case("llama", LINEAR, {".rope.scaling.type": None}),
    "scale_linear": Case(
        "llama", LINEAR, {".rope.scaling.type": None, ".rope.scaling.factor": None, ".rope.scale_linear": 4.0}
    ),
    "no scaling": Case("llama", {}, {".rope.scaling.type": "none", ".rope.scaling.factor": 4.0}),
    "linear with a gain": Case(
        "llama", evenly(4.0, 1.3), {".rope.scaling.factor": 4.0, ".rope.scaling.attn_factor": 1.3}
    ),
    "yarn with a gain": Case(
        "qwen2",
        yarn(attention_factor=1.3 * (1 + 0.1 * math.log(8))),
        {".rope.scaling.yarn_attn_factor": None, ".rope.scaling.attn_factor": 1.3},
    ),
    "yarn's own keys": Case(
        "qwen2", yarn(attention_factor=1.5, beta_fast=8.0, beta_slow=2.0), as_llama_cpp=False
    ),
    "DeepSeek's yarn": Case("qwen3", yarn(), {".rope.scaling.yarn_attn_factor": 1 / (1 + 0.1 * math.log(8))}),
    "llama 3.1": llama3(8192),
    "other rope_freqs": llama3(64),
    "llama's longrope": longrope("llama", 32),
    "phi3 long": longrope("phi3", 32),
    "phi3 short": longrope("phi3", 512),
    "phi3 partial": longrope("phi3", 32, pairs=12, partial_rotary_factor=0.75),
    "phi3 linear": Case(
        "phi3", evenly(4.0, 1.0), {".rope.scaling.type": "linear", ".rope.scaling.factor": 4.0}
    ),
    "phi3's window": Case("phi3", {"sliding_window": 6}, as_llama_cpp=False),
    "phi 4": Case("phi3", {}, {".attention.sliding_window": 0}),
    "gemma2 27B": Case("gemma2", {**GEMMA_27B, **CAPS, "num_hidden_layers": 46}),
    "gemma3 27B": Case("gemma3_text", {**GEMMA_27B, "num_hidden_layers": 62}),
    "gemma3 linear": Case("gemma3_text", gemma3_rope(LINEAR)),
    "gemma3 yarn": Case("gemma3_text", gemma3_rope(yarn())),
    "gemma3's period": Case(
        "gemma3_text",
        {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
        {".attention.sliding_window_pattern": 2},
    ),
    "gemma3's pattern": Case(
        "gemma3_text",
        {**GEMMA, "layer_types": ["full_attention", "sliding_attention"]},
        {".attention.sliding_window_pattern": [False, True]},
        as_llama_cpp=False,
    ),
    "gemma3 with no window": Case(
        "gemma3_text", {**GEMMA, "layer_types": ["full_attention"] * 2}, {".attention.sliding_window": None}
    ),
}


def written(path, case):
    """The original model, whose weights are large enough that every setting shows in its logits."""
    shared = {"initializer_range": 0.15, "max_position_embeddings": CONTEXT, "pad_token_id": 0}
    if case.family != "gpt2":
        shared["rms_norm_eps"] = 0.003
    model = tiny_model(case.family, **{**shared, **case.settings}, attn_implementation="eager")
    for name, each in model.requires_grad_(False).state_dict().items():
        if each.dim() == 1 or name.endswith("bias"):
            each.add_(torch.randn_like(each) / 5).mul_(not name.endswith(case.zeroed))
        if ".experts." in name and each.dim() == 3:  # enough to reach gpt-oss's clamp
            each.normal_(0, 0.5 if case.family == "gpt_oss" and "gate_up" in name else 0.1)
    tensors = [each for each in gguf_files.float_tensors(model) if each[1].any()]
    tensors += [(f"{name}.weight", numpy.float32(each), None) for name, each in case.tensors.items()]
    gguf_files.write(path, model.config, tensors, case.keys)
    return model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    """A function from a file to llama.cpp's stop tokens and logits."""
    root = Path(shutil.which("llama-quantize") or "/absent/bin/llama-quantize").resolve().parents[1]
    if not (root / "include/llama.h").exists() or not shutil.which("cc"):
        pytest.skip("needs a C compiler, and llama.cpp on the PATH with its headers, as conda-forge has it")
    source, program = Path(__file__).parents[1] / "llama_cpp_oracle.c", tmp_path_factory.mktemp("c") / "run"
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lllama"]
    subprocess.run(["cc", source, "-o", program, *flags], check=True)

    def run(path):
        done = subprocess.run([program, path, *map(str, IDS[0].tolist())], capture_output=True)
        assert done.returncode == 0, done.stderr[-1000:]
        stops, *rows = done.stdout.split(b"\n")
        return set(map(int, stops.split())), torch.tensor([[list(map(float, row.split())) for row in rows]])

    return run


def test_every_architecture_has_a_case():
    assert {each.model_type for each in (*ARCHITECTURES.values(), MIXTRAL)} == PLAIN.keys()


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_the_original_models(path, name):
    original, model = written(path, CASES[name]), load(path, "cpu")
    assert type(model) is type(original)
    assert_near(model(IDS).logits, original(IDS).logits, 2e-4)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.as_llama_cpp])
def test_the_logits_are_llama_cpps(llama_cpp, path, name):
    written(path, CASES[name])
    is_rounded = CASES[name].family.startswith(("gemma", "gpt2"))  # llama.cpp's GELU is a table in fp16
    assert_near(load(path, "cpu")(IDS).logits, llama_cpp(path)[1], 5e-3 if is_rounded else 2e-4)


def test_phi3_takes_the_yarn_that_its_config_cannot_name(llama_cpp, path):
    keys = {"type": "yarn", "factor": 8.0, "original_context_length": CONTEXT // 8}
    written(path, Case("phi3", keys={f".rope.scaling.{key}": value for key, value in keys.items()}))
    assert_near(load(path, "cpu")(IDS).logits, llama_cpp(path)[1], 2e-4)


def test_llama_3s_scaling_keeps_its_name(path):
    original = written(path, CASES["llama 3.1"])
    assert load(path, "cpu").config.rope_parameters == pytest.approx(original.config.rope_parameters)


def with_keys(path, keys):
    written(path, Case("llama", keys=keys))
    return load(path, "cpu")


def vocabulary(*texts):
    """Tokens from 20 on have those texts, and are control tokens."""
    tokens, types = [f"t{id}" for id in range(101)], [1] * 101
    tokens[20 : 20 + len(texts)], types[20 : 20 + len(texts)] = texts, [3] * len(texts)
    return {"tokens": tokens, "token_type": types, "eos_token_id": 90}


STOPS = [
    ({"eos_token_id": 9, "eot_token_id": 7, "eom_token_id": 8, "fim_sep_token_id": 6}, [9, 7, 8, 6]),
    (vocabulary("<|eot_id|>", "<|start_header_id|>", "<|eom_id|>", "<|end_of_text|>"), [90, 20, 22, 23]),
    (vocabulary("<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|file_sep|>"), [90, 20, 21, 22, 23]),
    (vocabulary("<end_of_turn>", "<|end|>", "</s>"), [90, 20, 21, 22]),
    (vocabulary("<|end|>", "<|return|>", "<|call|>") | {"eot_token_id": 21}, [90, 21, 22]),
]


def of_tokenizer(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "stops"),
    [
        *STOPS,
        (vocabulary("</s>") | {"token_type": [1] * 101}, 90),
        ({"eos_token_id": 9, "eot_token_id": 2**32 - 1, "padding_token_id": 5000}, 9),
        ({"model": "llama"}, 2),
        ({}, None),
    ],
)
def test_stop_tokens_are_known_by_key_and_by_text(path, keys, stops):
    assert with_keys(path, of_tokenizer(keys)).generation_config.eos_token_id == stops


@pytest.mark.parametrize(("keys", "stops"), STOPS)
def test_llama_cpp_stops_at_the_same_tokens(llama_cpp, path, keys, stops):
    written(path, Case("llama", keys=of_tokenizer(keys)))
    assert llama_cpp(path)[0] == set(stops)


def test_generate_stops_at_the_end_of_a_turn(path):
    unstopped = with_keys(path, {}).generate(IDS, max_new_tokens=6)[0, IDS.shape[1] :].tolist()
    stopped = with_keys(path, of_tokenizer({"eot_token_id": unstopped[2]})).generate(IDS, max_new_tokens=6)
    assert stopped[0, IDS.shape[1] :].tolist() == unstopped[: unstopped.index(unstopped[2]) + 1]


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "penalty_repeat": 1.1},
            {
                "do_sample": True,
                "temperature": 0.6,
                "top_k": 20,
                "top_p": 0.9,
                "min_p": 0.05,
                "repetition_penalty": 1.1,
            },
        ),
        ({"top_k": -1, "mirostat": 0}, {"do_sample": True, "top_k": 0}),
        ({"temp": 0.0, "top_k": 20}, {}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {}),
        ({}, {}),
    ],
)
def test_sampling_defaults_reach_generate_and_can_be_saved(path, tmp_path, keys, settings):
    model = with_keys(path, {f"general.sampling.{key}": value for key, value in keys.items()})
    found = model.generation_config.to_diff_dict()
    assert {key: found[key] for key in found.keys() - {"transformers_version"}} == settings
    assert model.generate(IDS, max_new_tokens=2).shape[1] == IDS.shape[1] + 2
    model.generation_config.save_pretrained(tmp_path)
