"""`--model` gives the very problems that the model then runs."""

from collections import Counter

import pytest
import torch
from torch._inductor import config

import lt_tuner
from lt_tuner.integrations import inductor as backend
from lt_tuner.nn.experts_interface import route_under_backend
from lt_tuner.problems import ProblemOptions
from lt_tuner.workloads import Workload
from tests.checkpoint_data import MAKERS, write_gguf, write_safetensors
from tests.models import tiny_model, wide_model

pytestmark = pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")


def listed(source, options=None, **workload):
    entries = Workload(model=source, **workload).entries(ProblemOptions(dtype="bf16", **options or {}))
    return {each.problem.key: each.count for each in entries}


def recorded(model, tmp_path):
    with torch.no_grad(), lt_tuner.record(tmp_path / "recorded.json"):
        model(torch.zeros(1, 5, dtype=torch.long))
    entries = Workload(files=[tmp_path / "recorded.json"]).entries(ProblemOptions())
    return {each.problem.key: each.count for each in entries if each.problem.dtype == "bf16"}


def under_the_backend(model, tokens, monkeypatch):
    """It stops after the pass, since Inductor would take far longer."""
    found = Counter()

    def stop(graph, launches):
        found.update(each.problem.key for each in launches)
        raise LookupError

    monkeypatch.setattr(backend, "rewrite", stop)
    route_under_backend()  # this file imports the backend before transformers
    torch.compiler.reset()
    with torch.no_grad(), pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="LookupError"):
        torch.compile(model, backend="lt_tuner", fullgraph=True)(torch.zeros(tokens, 1, dtype=torch.long))
    return dict(found)


@pytest.mark.parametrize("maker", MAKERS)
def test_a_quantised_folder(tmp_path, maker):
    write_safetensors(tmp_path, maker)
    assert listed(tmp_path, tokens=5) == recorded(lt_tuner.load(tmp_path, "cpu", "bfloat16"), tmp_path)


def test_a_gguf_file_of_mixed_types(tmp_path, monkeypatch):
    model = lt_tuner.load(file := write_gguf(tmp_path / "model.gguf"), "cpu", "bfloat16")
    assert listed(file, tokens=5) == recorded(model, tmp_path)
    assert listed(file, tokens=5, fused=True) == under_the_backend(model, 5, monkeypatch)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(lt_tuner.InputError, match="cut short"):
        listed(file)


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("qwen2", 1), ("llama", 40), ("gemma", 20), ("phi3", 4), ("gpt2", 4), ("qwen3_moe", 2)],
)
def test_fused_is_what_the_backend_makes(tmp_path, monkeypatch, family, tokens):
    (model := tiny_model(family).bfloat16()).config.save_pretrained(tmp_path)
    products = listed(tmp_path, tokens=tokens, fused=True)
    assert any(key.startswith("experts") for key in products) == (family == "qwen3_moe")
    products = {key: count for key, count in products.items() if not key.startswith("experts")}
    assert products == under_the_backend(model, tokens, monkeypatch)


def test_fused_under_coordinate_descent(tmp_path, monkeypatch):
    """torchao turns it on for the whole process, as do many programs."""
    (model := tiny_model("qwen2").bfloat16()).config.save_pretrained(tmp_path)
    with config.patch(coordinate_descent_tuning=True):
        assert listed(tmp_path, tokens=1, fused=True) == under_the_backend(model, 1, monkeypatch)
        assert config.coordinate_descent_tuning


@pytest.mark.parametrize(
    ("weights", "options"),
    [("nvfp4", {"op": "nvfp4_linear"}), ("fp8", {"op": "fp8_linear", "scale_mode": "row"})],
)
def test_fused_quantised_layers(tmp_path, monkeypatch, weights, options):
    (model := wide_model("qwen2", tie_word_embeddings=False).bfloat16()).config.save_pretrained(tmp_path)
    lt_tuner.quantize(model, weights, layers="*")
    assert listed(tmp_path, options, tokens=3, fused=True) == under_the_backend(model, 3, monkeypatch)


def test_a_range_is_cut_where_the_backend_changes_its_ways(tmp_path):
    tiny_model("llama").config.save_pretrained(tmp_path)
    found = {key for key in listed(tmp_path, tokens="8-40", fused=True) if "x192x64" in key}
    assert found == {
        "fused_linear 8-16x192x64 bf16 nt norm silu",
        "fused_linear 17-32x192x64 bf16 nt norm silu",
        "fused_linear 33-40x192x64 bf16 nt 96+96",
    }
