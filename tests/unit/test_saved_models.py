"""A quantised model is saved as such, and opens with its own outputs or not at all."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

import lt_tuner
from lt_tuner import quantize
from lt_tuner.nn.embedding import QuantizedEmbedding
from lt_tuner.nn.quantize import untie_quantized
from tests.checkpoint_data import IDS, LAYERS, QUANTIZERS, assert_near, layer_of, same_bits
from tests.experts_data import tiny_mixture
from tests.helpers import python
from tests.models import FAMILIES, tiny_model, wide_model

pytestmark = pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
MARK = {"quant_method": "lt_tuner", "quantize_x": True}

# It never imports lt_tuner until the last lines, which save and run models that were only unpickled.
STRANGER = """
import pathlib, pickle, sys, transformers
root = pathlib.Path(sys.argv[1])
for folder in sorted(root.glob("*/")):
    try:
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    except RuntimeError as error:
        print(folder.name, "refused" if "mismatch" in str(error) else error)
assert "lt_tuner" not in sys.modules
pickle.loads((root / "model.pickle").read_bytes()).save_pretrained(root / "unpickled")
model, ids, logits = pickle.loads((root / "accelerated.pickle").read_bytes())
assert model(ids).logits.equal(logits)
"""


def mark_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def saved_mark(model, folder):
    model.save_pretrained(folder)
    assert (folder / "config.json").read_text().count("quantization_config") <= 1
    return mark_in(folder)


def test_transformers_alone_refuses_every_format_and_pickles_need_no_import(tmp_path):
    models = {
        **{name: quantize(wide_model("gpt2", n_layer=1), name) for name in QUANTIZERS},
        "head": quantize(tiny_model("llama"), "fp8", layers="lm_head"),
        "mixture": quantize(tiny_mixture("mixtral"), "fp8"),
        "only_experts": quantize(tiny_mixture("qwen3_moe"), "fp8", layers="*.experts"),
        "one_layer": quantize(tiny_model("llama"), "fp8", layers="*.0.*.o_proj"),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(models["one_layer"]))
    accelerated = lt_tuner.accelerate(tiny_mixture("mixtral"))
    (tmp_path / "accelerated.pickle").write_bytes(pickle.dumps((accelerated, IDS, accelerated(IDS).logits)))
    done = python("-c", STRANGER, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [f"{name} refused" for name in sorted(models)], done.stderr
    assert mark_in(tmp_path / "unpickled") == MARK


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("n", "k"), [(1, 256), (128, 256), (144, 256), (256, 256)])
def test_no_plain_layer_takes_codes_for_weights_in_either_layout(kind, n, k):
    state = layer_of(kind, n, k, bias=False)[0].state_dict()
    for plain in (nn.Linear(k, n), nn.Linear(n, k)):
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            plain.load_state_dict(state, strict=False)


@pytest.mark.parametrize("family", ["nomic_bert", "mixtral"])
def test_a_model_whose_original_format_joins_or_splits_matrices_comes_back(tmp_path, family):
    sizes = {**FAMILIES["llama"], "vocab_size": 101, "num_key_value_heads": 2}
    model = quantize(
        AutoModel.from_config(AutoConfig.for_model(family, **sizes)).eval(), "fp8", layers="*_proj"
    )
    model.save_pretrained(tmp_path)
    assert torch.equal(lt_tuner.load(tmp_path, "cpu")(IDS)[0], model(IDS)[0])


@pytest.mark.parametrize("kind", LAYERS)
def test_an_embedding_and_a_head_come_back_in_any_format(tmp_path, kind):
    model, (head, _, plain) = wide_model("llama", num_hidden_layers=0), layer_of(kind, 101, 256, bias=False)
    model.lm_head, model.model.embed_tokens = head, QuantizedEmbedding(copy.deepcopy(head))
    untie_quantized(model)
    model.save_pretrained(tmp_path)
    loaded = lt_tuner.load(tmp_path, "cpu")
    assert type(loaded.lm_head) is type(head)
    assert same_bits(loaded.state_dict(), model.state_dict())
    loaded.load_state_dict(model.state_dict())
    assert_near(loaded.model.embed_tokens(IDS), plain.weight[IDS], 2**-10)


def test_no_plain_model_passes_over_quantised_experts():
    state = quantize(tiny_mixture("mixtral"), "fp8", layers="*.experts").state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for \S*experts"):
        tiny_mixture("mixtral").load_state_dict(state, strict=False)


def test_only_models_with_quantised_layers_are_saved_as_quantised(tmp_path):
    model = tiny_model("llama")
    config, earlier = model.config, type(model)(model.config)
    quantize(model, "fp8")
    assert saved_mark(model, tmp_path) == saved_mark(model.model, tmp_path) == MARK
    for plain in (earlier, type(model)(model.config), type(model)(copy.deepcopy(model.config))):
        assert saved_mark(plain, tmp_path) is None
    assert model.config is model.model.config is config
    assert not hasattr(config, "quantization_config")


def test_a_mark_that_came_with_a_config_is_not_saved_with_plain_layers(tmp_path):
    quantize(tiny_model("llama"), "fp8").save_pretrained(tmp_path)
    assert saved_mark(AutoModel.from_config(AutoConfig.from_pretrained(tmp_path)), tmp_path) is None


def test_a_quantised_part_marks_the_whole_and_no_sub_config(tmp_path):
    vision = {**FAMILIES["bert"], "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    text = {**FAMILIES["llama"], "model_type": "llama", "vocab_size": 101}
    model = AutoModel.from_config(AutoConfig.for_model("llava", vision_config=vision, text_config=text))
    quantize(model.language_model, "nvfp4")
    assert saved_mark(model, tmp_path) == {"quant_method": "lt_tuner"}
    assert saved_mark(AutoModel.from_config(model.config.text_config), tmp_path) is None


def test_the_folder_records_which_layers_keep_16_bits(tmp_path):
    model = quantize(tiny_mixture("mixtral"), "fp8", quantize_x=False)
    assert saved_mark(model, tmp_path) == {**MARK, "quantize_x": False}
    for name, layer in model.named_modules():
        if hasattr(layer, "quantize_x"):
            layer.quantize_x = not name.endswith(("0.mlp.experts", "1.self_attn.q_proj"))
    kept = ["model.layers.0.mlp.experts", "model.layers.1.self_attn.q_proj"]
    assert saved_mark(model, tmp_path) == {**MARK, "quantize_x": kept}
    loaded = lt_tuner.load(tmp_path, "cpu")
    assert [name for name, each in loaded.named_modules() if not getattr(each, "quantize_x", True)] == kept
    assert torch.isfinite(loaded(IDS).logits).all()
