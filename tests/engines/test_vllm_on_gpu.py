"""The same small checkpoints in vLLM's engine, with and without the plugin."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import lt_tuner
from tests.engines.checkpoints import WRITERS, error_of, write, write_adapter
from tests.engines.vllm_on_gpu import BATCHES
from tests.gpu.conftest import gpu  # noqa: F401


@pytest.fixture
def serve(engine, tmp_path):
    return partial(engine, "vllm_on_gpu", tmp_path / "model")


def assert_like_vllm(serve, tolerance, **settings):
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(serve, plugin="0", **settings, enforce_eager=True)
        ours, stock = serve(**settings), stock.result()
    errors = {batch: error_of(ours[batch], stock[batch]) for batch in BATCHES}
    assert max(errors.values()) < tolerance, errors
    assert not any(stock["stats"].values())
    assert ours["lines"][0].endswith("it leaves no layer to vLLM"), ours["lines"]
    assert ours["stats"]["hits"] + ours["stats"]["defaults"] > 0
    assert ours["stats"]["reasons"].keys() == {"no record"}  # none fell back for its strides or addresses
    return ours


@pytest.mark.parametrize("name", WRITERS)
def test_log_probabilities_match(serve, tmp_path, name):
    write(name, tmp_path / "model")
    # vLLM rounds x for FP8 weights, and a mixture's near ties choose other experts.
    ours = assert_like_vllm(serve, 0.1 if "fp8" in name or name == "mixture" else 0.025)
    assert any(
        key.startswith("experts" if name == "mixture" else "fused") for key in ours["stats"]["problems"]
    )


@pytest.mark.parametrize("name", ["bf16", "awq"])
def test_lora_adapters_apply(serve, tmp_path, name):
    write(name, tmp_path / "model")
    write_adapter(tmp_path / "adapter")
    assert_like_vllm(serve, 0.03, adapter=str(tmp_path / "adapter"))


def test_tuned_invariant_ranges_keep_a_rows_bits(serve, tmp_path):
    write("bf16", tmp_path / "model")
    shapes = ["1-128x1024x256", "1-128x256x512"]
    lt_tuner.search(shapes, op="linear", dtype="bf16", batch_invariant=True, budget=0.1, quiet=True)
    found = serve(environment={"VLLM_BATCH_INVARIANT": "1"}, tokens=128)
    assert found["lines"][0].startswith("takes 4 batch-invariant bf16 layers; it leaves 5 layers (no tuned")
    assert found["stats"]["hits"] > 0 == found["stats"]["misses"]
    for batch in BATCHES:
        assert torch.equal(found[batch], found[BATCHES[-1]][:batch])


def test_run_turns_the_plugin_on_and_lists_captured_sizes_first(serve, tmp_path):
    write("awq", tmp_path / "model")
    found = serve(plugin="", before=["-m", "lt_tuner", "run", "--", sys.executable])
    listed = found["log"].partition("Untuned, those in an engine's CUDA graphs first")[2].splitlines()[1:11]
    assert len(listed) == 10
    assert all(int(re.search(r"(\d+)x\d+x\d+", line)[1]) <= 72 for line in listed)
