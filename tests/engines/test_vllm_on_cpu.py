"""The plugin in vLLM's own loader, layers, compiler and compile cache, against the decoded model."""

from functools import partial

import pytest
import torch

from tests.engines.checkpoints import PROMPT, error_of, write

FEW, MANY = 5, len(PROMPT)
TOLERANCE = 0.02
ROUNDED_X = 0.08  # vLLM's own FP8 product


@pytest.fixture
def load(engine, tmp_path):
    return partial(engine, "vllm_on_cpu", tmp_path / "model")


def fusions(calls):
    return {name.partition(" ")[2] for name in calls if name.startswith("fused")}


@pytest.mark.parametrize("name", ["bf16", "fp16", "gemma", "fp8-rows"])
def test_few_tokens_are_fused_and_many_stay_with_vllm(load, tmp_path, name):
    expected, found = write(name, tmp_path / "model"), load()
    (few, calls), (many, calls_of_many) = found[FEW], found[MANY]
    assert error_of(few, expected[:FEW]) < TOLERANCE
    assert error_of(many, expected) < (ROUNDED_X if "fp8" in name else TOLERANCE)
    assert fusions(calls) == {"norm", "residual", "norm gelu_tanh" if name == "gemma" else "norm silu"}
    assert calls_of_many == {"matmul": 1}  # the head
    (line,) = found["lines"]
    assert "8 FP8 layers up to 64 tokens" in line or "layers up to 32 tokens" in line
    assert line.endswith("it leaves no layer to vLLM")


@pytest.mark.parametrize("name", ["awq", "gptq", "desc_act", "w4a16"])
def test_int4_is_fused_at_any_size_and_held_once(load, tmp_path, name):
    if name == "desc_act" and not has_desc_act():
        pytest.skip("this vLLM has no desc_act")
    expected, found = write(name, tmp_path / "model"), load()
    for tokens in (FEW, MANY):
        assert error_of(found[tokens][0], expected[:tokens]) < TOLERANCE / 4
        assert fusions(found[tokens][1]) == {"norm", "residual", "norm silu"}
    assert found["bytes"] < 1.1 * (tmp_path / "model" / "model.safetensors").stat().st_size


def has_desc_act():
    from vllm.model_executor.kernels.linear import MPLinearLayerConfig

    return "has_g_idx" in MPLinearLayerConfig.__dataclass_fields__


@pytest.mark.parametrize("name", ["fp16", "fp8-rows", "awq", "gptq"])
def test_shards_are_right_and_keep_their_all_reduce(load, tmp_path, name):
    expected, found = write(name, tmp_path / "model"), load(ranks=2)
    logits, calls = found[FEW]
    assert error_of(logits, expected[:FEW]) < TOLERANCE
    assert error_of(found[MANY][0], expected) < (ROUNDED_X if "fp8" in name else TOLERANCE)
    assert fusions(calls) == {"silu"}


def test_a_compile_cache_from_before_the_plugin_is_not_used_but_its_own_is(load, tmp_path):
    expected = write("bf16", tmp_path / "model")
    before, first, second, after = (load(plugin=each) for each in "0110")
    assert before[FEW][1] == after[FEW][1] == {}
    assert before["lines"] == []
    assert fusions(first[FEW][1]) == fusions(second[FEW][1]) != set()
    loaded = ["Directly load AOT compilation" in each["log"] for each in (first, second, after)]
    assert loaded == [False, loaded[2], loaded[2]]  # wherever vLLM alone reuses its cache
    assert torch.equal(first[FEW][0], second[FEW][0])
    assert error_of(second[FEW][0], expected[:FEW]) < TOLERANCE


@pytest.mark.parametrize("name", ["bf16", "fp8-rows", "awq"])
def test_weights_reloaded_in_place_are_used(load, tmp_path, name, monkeypatch):
    old = write(name, tmp_path / "model")
    seed = torch.manual_seed
    monkeypatch.setattr(torch, "manual_seed", lambda _: seed(1))
    new = write(name, tmp_path / "other")
    assert error_of(old, new) > 0.5
    assert error_of(load(reload=str(tmp_path / "other"))["reloaded"][0], new[:FEW]) < TOLERANCE


@pytest.mark.parametrize("name", ["bf16", "awq"])
def test_without_compilation_each_layer_is_one_call(load, tmp_path, name):
    expected, found = write(name, tmp_path / "model"), load(enforce_eager=True)
    assert error_of(found[FEW][0], expected[:FEW]) < TOLERANCE
    assert [sum(found[tokens][1].values()) for tokens in (FEW, MANY)] == [9, 9 if name == "awq" else 1]


def test_batch_invariance_leaves_untuned_layers_to_vllm(load, tmp_path):
    write("bf16", tmp_path / "model")
    found = load(environment={"VLLM_BATCH_INVARIANT": "1"}, enforce_eager=True)
    assert found["lines"] == [
        "takes no layer; it leaves 9 layers (no tuned batch-invariant range covers them) to vLLM"
    ]
    assert found[FEW][1] == {}
