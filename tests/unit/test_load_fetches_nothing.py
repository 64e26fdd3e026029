"""`lt_tuner.load` takes no kernel from the Hub, and asks it nothing about a local folder."""

import json
import shutil
import socket
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.integrations import hub_kernels
from transformers.utils import import_utils

import lt_tuner
from tests.checkpoint_data import assert_near
from tests.models import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")

RELEASED = Path(__file__).parents[1] / "data" / "released_folders"
IDS = torch.arange(3, 11)[None]


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """All that would have gone to the Hub. transformers hides many such failures, so they are listed."""
    found = []

    def ask(*arguments, **keywords):
        found.append(arguments)
        raise RuntimeError("the Hub was asked")

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", ask)
    monkeypatch.setattr(socket.socket, "connect", ask)
    monkeypatch.setattr(hub_kernels, "get_kernel", ask)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", ask)  # which on a GPU fetches the norms'
    if find_spec("kernels"):
        monkeypatch.setattr("kernels.get_kernel", ask)
    yield found
    assert not found
    assert hub_kernels.get_kernel is ask


def folder_with(tmp_path, **changes):
    folder = shutil.copytree(RELEASED / "fp8_experts", tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_implementation": "kernels-community/flash-attn3"},
        {"_attn_implementation": "flash_attention_2"},
        {"_attn_implementation_internal": "kernels-community/flash-attn3"},
        {"attn_implementation": {"": "kernels-community/flash-attn3"}},
        {"experts_implementation": "sonicmoe"},
        {"auto_map": {"AutoConfig": "someone/code--mine.Config", "AutoModelForCausalLM": "mine.Model"}},
    ],
    ids=str,
)
def test_nothing_is_fetched_then_or_later(tmp_path, changes):
    folder = folder_with(tmp_path, **changes)
    model, outputs = lt_tuner.load(folder, "cpu"), load_file(folder / "outputs.safetensors")
    assert_near(model.train().eval().to("cpu")(outputs["ids"]).logits, outputs["logits"], 1e-5)
    assert model.generate(IDS, min_new_tokens=2, max_new_tokens=2).shape == (1, 10)
    assert not model.use_kernels
    assert model.config._attn_implementation == "sdpa"
    assert model.config._experts_implementation in ("auto", "grouped_mm")


def test_an_implementation_in_torch_is_kept(tmp_path):
    model = lt_tuner.load(folder_with(tmp_path, attn_implementation="eager"), "cpu")
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mra"},
        {"model_type": "dpt", "backbone": "someone/backbone"},
        {"vision_config": {"model_type": "timm_wrapper", "architecture": "hf-hub:someone/tower"}},
    ],
    ids=str,
)
def test_a_model_that_cannot_do_without_the_hub_is_refused(tmp_path, changes):
    with pytest.raises(lt_tuner.UnsupportedError, match="the Hub"):
        lt_tuner.load(folder_with(tmp_path, **changes), "cpu")


@torch.no_grad()
def test_a_model_that_asks_for_its_own_kernel_does_without(tmp_path, monkeypatch):
    model = lt_tuner.quantize(tiny_model("rwkv"), "fp8", layers="*.key")
    model.save_pretrained(tmp_path)
    for name in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(sys.modules[type(model).__module__], name, lambda: True)
    assert_near(lt_tuner.load(tmp_path, "cpu")(IDS).logits, model(IDS).logits, 1e-5)


def test_a_model_whose_import_asks_for_a_kernel_does_without(tmp_path, monkeypatch, asked):
    sizes = {"hidden_size": 32, "num_heads": 2, "num_layers": 1, "max_position_embeddings": 16}
    config = transformers.GPTNeoConfig(vocab_size=16, attention_types=[[["global"], 1]], **sizes)
    model = lt_tuner.quantize(transformers.GPTNeoForCausalLM(config).eval(), "fp8")
    model.save_pretrained(tmp_path)
    # As if it had never been imported.
    asked.clear()
    for version in (2, 3, 4):
        getattr(import_utils, f"is_flash_attn_{version}_available").cache_clear()
    monkeypatch.delitem(sys.modules, name := type(model).__module__)
    monkeypatch.setattr(
        "lt_tuner.checkpoints.configs.named_class",
        lambda names: getattr(import_module(name), *names),
    )
    assert_near(lt_tuner.load(tmp_path, "cpu")(IDS).logits, model(IDS).logits, 1e-5)
