"""`lt-tuner bench`, with a CPU in the GPU's place."""

import json

import pytest
import torch

from lt_tuner.checks import bench
from lt_tuner.cuda import device
from tests.checkpoint_data import write_gguf
from tests.kernel_cases import HOPPER
from tests.models import tiny_model, wide_model
from tests.unit.test_tokenizers import gguf_with

SHORT = ("--prompt", "5", "--new-tokens", "4")


@pytest.fixture
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(device, "require_gpu", lambda index: torch.device("cpu"))
    monkeypatch.setattr(device, "card", lambda index: HOPPER)
    monkeypatch.setattr(bench, "peak_bytes_a_second", lambda index: 1e9)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda place: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda place: 1_250_000_000)


def test_a_folder_in_fp32_is_timed_in_bf16_at_each_batch(on_a_cpu, command, tmp_path):
    tiny_model("llama", eos_token_id=list(range(101))).save_pretrained(tmp_path)
    done = command("bench", tmp_path, "--batch", "1,3", "--batch", "3", *SHORT, "--json")
    found = json.loads(done.out)
    assert (done.status, found["dtype"], [each["batch"] for each in found["results"]]) == (0, "bf16", [1, 3])
    for each in found["results"]:
        assert min(each["ours"]["tokens_a_second"], each["stock"]["first_token_s"]) > 0
        assert each["logits_error"] < 0.02


def test_a_gguf_file_is_compared_with_its_decoded_weights(on_a_cpu, command, tmp_path):
    done = command("bench", write_gguf(tmp_path / "model.gguf"), *SHORT)
    _, _, heading, _, stock, ours, note = done.out.splitlines()
    assert heading.split("  ")[0] == "batch"
    assert (stock.split()[:2], ours.split()[0], "1.25 GB" in ours) == (["1", "stock"], "lt-tuner", True)
    assert "of stock's; the same top token" in note


@pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
def test_random_weights_need_only_a_config(on_a_cpu, command, tmp_path):
    wide_model("mixtral").config.save_pretrained(tmp_path)
    done = command(
        "bench", tmp_path / "config.json", "--random-weights", "--quantize", "fp8", *SHORT, "--json"
    )
    assert json.loads(done.out)["results"][0]["ours"]["peak_bytes"] == 1_250_000_000


def test_a_batch_that_does_not_fit_loses_no_other(on_a_cpu, command, tmp_path, monkeypatch):
    def generate(model, ids, **options):
        if len(ids) > 1:
            raise torch.OutOfMemoryError
        return model.generate(ids, **options)

    monkeypatch.setattr(bench, "generate", generate)
    tiny_model("llama").save_pretrained(tmp_path)
    rows = [
        line
        for line in command("bench", tmp_path, "--batch", "2,1", *SHORT).out.splitlines()
        if "lt-tuner " in line
    ]
    assert ["out of memory" in row for row in rows] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--batch", "0"], "--batch"),
        (["--batch", "1,5000"], "from 1 to 4,096"),
        (["--new-tokens", "1"], "from 2 to"),
        (["--dtype", "fp32"], "bf16 or fp16"),
        (["--quantize", "q3"], "format"),
        (["--prompt", "2000"], "2,048 positions"),
        (["--random-weights", "--gguf-file", "a.gguf"], "reads no GGUF file"),
    ],
)
def test_bad_options_are_named(on_a_cpu, command, tmp_path, arguments, message):
    tiny_model("llama").save_pretrained(tmp_path)
    done = command("bench", tmp_path, *arguments)
    assert (done.status, message in done.err) == (2, True)


def test_an_encoder_is_refused(on_a_cpu, command, tmp_path):
    tiny_model("bert").save_pretrained(tmp_path)
    assert "no decoder-only language model" in command("bench", tmp_path).err


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_is_downloaded(command):
    assert command("bench", "no/such-model").status == 3


def test_a_step_reads_only_the_chosen_experts():
    model = tiny_model("mixtral")
    experts = sum(each.nbytes for name, each in model.named_parameters() if "experts" in name)
    assert bench.weight_bytes(model, 1000) - bench.weight_bytes(model, 1) == experts // 2


def test_text_is_the_prompt_and_its_answer_is_printed(on_a_cpu, command, tmp_path):
    path = gguf_with(tmp_path, "gpt2", pre="qwen2")
    done = command("bench", path, "--text", "sure", "--new-tokens", "4", "--json")
    found = json.loads(done.out)
    assert (done.status, bool(found["answer"])) == (0, True)
    tiny_model("llama").save_pretrained(tmp_path / "bare")
    done = command("bench", tmp_path / "bare", "--text", "sure")
    assert (done.status, "has no tokeniser" in done.err) == (2, True)


def test_the_first_call_that_is_timed_is_the_first_of_all(on_a_cpu, command, tmp_path, monkeypatch):
    counts, generate = [], bench.generate

    def counted(*arguments, **options):
        counts.append(options["max_new_tokens"])
        return generate(*arguments, **options)

    monkeypatch.setattr(bench, "generate", counted)
    command("bench", gguf_with(tmp_path, "gpt2", pre="qwen2"), "--text", "sure", "--new-tokens", "4")
    assert counts[:2] == [2, 4]
