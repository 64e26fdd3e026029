"""GGUF files that llama.cpp makes of real models. They need `llama-quantize` on the PATH, and downloads."""

import shutil
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lt_tuner
from benchmarks import gguf_files
from lt_tuner.checkpoints.gguf.file import read_header
from tests.checkpoint_data import assert_near, by_transformers

TEXT = "The capital of France is Paris, and the capital of Germany is Berlin. The capital of Italy is"


@pytest.mark.filterwarnings("error::lt_tuner.LtTunerWarning")
@pytest.mark.parametrize(
    ("name", "mix", "kinds"),
    [
        ("openai-community/gpt2", "Q5_K_M", {"Q5_K", "Q6_K"}),
        ("openai-community/gpt2", "Q2_K", {"Q2_K", "Q3_K"}),
        ("HuggingFaceTB/SmolLM2-135M", "Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}),
        ("HuggingFaceTB/SmolLM2-135M", "IQ4_XS", {"IQ4_XS", "IQ4_NL"}),
    ],
)
@torch.no_grad()
def test_the_logits_are_those_of_transformers_dequantised_load(tmp_path, name, mix, kinds):
    if not shutil.which("llama-quantize"):
        pytest.skip("needs llama.cpp's llama-quantize, which conda-forge has")
    try:
        original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    whole, path = tmp_path / "whole.gguf", tmp_path / "model.gguf"
    gguf_files.write(whole, original.config, gguf_files.float_tensors(original))
    subprocess.run(["llama-quantize", whole, path, mix], check=True, capture_output=True)
    whole.unlink()
    assert {each.kind for each in read_header(path).tensors.values()} >= kinds

    model, ids = lt_tuner.load(path, "cpu"), tokenizer(TEXT, return_tensors="pt").input_ids
    logits, reference = model(ids).logits.log_softmax(-1), by_transformers(path)
    assert_near(logits, reference(ids).logits.log_softmax(-1), 1e-3)
    assert_near(logits, original(ids).logits.log_softmax(-1), 0.3 if mix == "Q2_K" else 0.1)
    assert torch.equal(
        *(each.generate(ids, max_new_tokens=2, do_sample=False) for each in (model, reference))
    )
