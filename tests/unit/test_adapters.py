"""PEFT's adapters, attached before and after `quantize`."""

import peft
import pytest
import torch
from torch import nn

import lt_tuner
from lt_tuner import LtTunerWarning, UnsupportedError, quantize
from lt_tuner.nn.linear import QuantizedLinear
from tests.checkpoint_data import IDS, QUANTIZERS, assert_near, by_transformers, write_gguf
from tests.experts_data import tiny_mixture
from tests.models import tiny_model, wide_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::lt_tuner.LtTunerWarning")
TARGETS = ["q_proj", "down_proj"]


def lora(targets=TARGETS, **settings):
    return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)


def quantised(model):
    return [name for name, each in model.named_modules() if isinstance(each, QuantizedLinear)]


def with_twin(format, family="llama"):
    """A quantised model, and a plain one with its decoded weights."""
    model, twin = (wide_model(family, num_hidden_layers=1) for _ in range(2))
    for name in quantised(quantize(model, format)):
        values = model.get_submodule(name).dequantize()
        twin.get_submodule(name).weight.copy_(values.T if family == "gpt2" else values)
    return model, twin


def saved_adapter(model, config, folder):
    """Returns the logits with it, which differ from those without."""
    before, adapted = model(IDS).logits, peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    after = adapted(IDS).logits.detach()
    assert (after - before).norm() > 0.01 * before.norm()
    return after


@pytest.mark.parametrize("format", QUANTIZERS)
@pytest.mark.parametrize("way", ["from_pretrained", "load_adapter"])
def test_a_saved_adapter_attaches_to_every_format(tmp_path, format, way):
    model, twin = with_twin(format)
    expected = saved_adapter(twin, lora(), tmp_path)
    if way == "load_adapter":
        model.load_adapter(str(tmp_path))
    else:
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert_near(model(IDS).logits, expected, 1e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", lora("all-linear")),
        ("llama", lora(use_dora=True)),
        ("llama", peft.IA3Config(target_modules=TARGETS, feedforward_modules=[], init_ia3_weights=False)),
        ("gpt2", lora(["c_proj", "c_attn"], fan_in_fan_out=True)),
    ],
)
def test_other_adapters_attach_and_come_off_but_are_never_merged(tmp_path, family, config):
    model, twin = with_twin("fp8", family)
    before, expected = model(IDS).logits, saved_adapter(twin, config, tmp_path)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path)
    for safe_merge in (False, True):
        with pytest.raises(UnsupportedError, match="merge an adapter"):
            adapted.merge_and_unload(safe_merge=safe_merge)
    assert_near(adapted(IDS).logits, expected, 1e-5)
    assert torch.equal(adapted.unload()(IDS).logits, before)


def test_a_new_adapter_gets_the_gradients_that_it_would_on_decoded_weights():
    gradients = []
    for model in with_twin("nvfp4"):
        torch.manual_seed(0)
        peft.get_peft_model(model, lora())(IDS, labels=IDS).loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.lora_A.default.weight.grad)
    assert_near(*gradients, 1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["v_proj", "embed_tokens", "lm_head"]])
def test_an_adapter_attaches_to_a_gguf_model_with_its_embedding_and_head(tmp_path, is_tied, targets):
    path = write_gguf(tmp_path / "model.gguf", tie_word_embeddings=is_tied, num_hidden_layers=1)
    expected = saved_adapter(by_transformers(path), lora(targets), tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(lt_tuner.load(path, "cpu"), tmp_path / "adapter")
    assert_near(adapted(IDS).logits, expected, 2**-9)
    fresh = peft.get_peft_model(lt_tuner.load(path, "cpu"), lora(targets))
    assert fresh(IDS).logits.shape == expected.shape


def test_an_adapter_for_quantised_experts_is_refused(tmp_path):
    config = lora(["q_proj"], target_parameters=["experts.down_proj"])
    adapted = peft.get_peft_model(tiny_mixture("mixtral", torch.float32), config)
    adapted.save_pretrained(tmp_path)
    with pytest.warns(LtTunerWarning, match="its adapter reads the weight"):
        assert quantize(adapted, "fp8")(IDS).logits.isfinite().all()
    model = quantize(tiny_mixture("mixtral", torch.float32), "fp8")
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="cannot be applied to a quantised"):
        peft.PeftModel.from_pretrained(model, tmp_path)


@pytest.mark.parametrize("layers", [None, "*.layers.*"])
@pytest.mark.parametrize(
    "config",
    [
        lora([*TARGETS, "lm_head"], modules_to_save=["o_proj"]),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=16),
    ],
)
def test_quantize_leaves_what_an_adapter_stores(config, layers):
    adapted = peft.get_peft_model(tiny_model("llama", tie_word_embeddings=False), config).eval()
    trained = {name for name, each in adapted.named_parameters() if each.requires_grad}
    expected = adapted(IDS).logits
    assert len(quantised(quantize(adapted, "fp8", layers=layers))) == 14
    assert trained <= dict(adapted.named_parameters()).keys()
    assert_near(adapted(IDS).logits, expected, 0.1)


def test_quantize_leaves_an_adapter_of_any_library():
    names = ["proj", "lora_A", "lora_up", "to_q_lora", "adapter", "floral"]
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    assert quantised(quantize(model, "fp8")) == ["proj", "floral"]
