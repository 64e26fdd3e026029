"""`load` and `accelerate` on checkpoints that the compressed-tensors package writes itself."""

import copy

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM

import lt_tuner
from lt_tuner import LtTunerWarning, UnsupportedError, dispatcher
from tests.checkpoint_data import IDS, assert_near, same_bits
from tests.models import wide_model

# By strategy, a matrix with the weights that share a scale along its last dimension.
GROUPED = {
    "tensor": lambda weights: weights.view(1, -1),
    "channel": lambda weights: weights[:, None],
    "block": lambda weights: weights.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2),
    "tensor_group": lambda weights: weights.unflatten(1, (-1, 16)),
}


@torch.no_grad()
def write(folder, scheme, **changes):
    """Returns the logits of the weights as that package decompresses them."""
    model, plain = wide_model("qwen2").bfloat16(), wide_model("qwen2").bfloat16()
    group = preset_name_to_scheme(scheme, ["Linear"]).model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    layers = {name: each for name, each in model.named_modules() if name.endswith("_proj")}
    for layer in layers.values():
        settings, divisor = layer.quantization_scheme.weights, getattr(layer, "weight_global_scale", None)
        groups = GROUPED[settings.strategy](layer.weight.float())
        if divisor is not None:
            divisor.copy_(generate_gparam(groups.min(), groups.max()))
        layer.weight_scale.copy_(calculate_qparams(groups.amin(-1), groups.amax(-1), settings, divisor)[0])
        for name, scale in layer.named_parameters():
            if name.startswith("input") and name.endswith("scale"):
                scale.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, layer in layers.items():
        plain.get_submodule(name).weight.copy_(layer.weight)
    return plain(IDS).logits


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
@torch.no_grad()
def test_the_weights_stay_compressed_and_give_their_logits(tmp_path, scheme, recwarn):
    expected = write(tmp_path, scheme)
    assert_near(lt_tuner.load(tmp_path, "cpu")(IDS).logits, expected, 2**-6)

    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    state = model.state_dict()
    assert_near(lt_tuner.accelerate(lt_tuner.accelerate(model))(IDS).logits, expected, 2**-6)
    assert same_bits(model.state_dict(), state)
    assert not [each for each in recwarn if each.category is LtTunerWarning]

    stock = AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    assert torch.equal(lt_tuner.restore(model)(IDS).logits, stock)
    with pytest.warns(LtTunerWarning, match="like it, since compressed-tensors has decompressed"):
        assert torch.equal(lt_tuner.accelerate(model)(IDS).logits, stock)


@torch.no_grad()
def test_integer_weights_are_left_to_that_package(tmp_path):
    expected = write(tmp_path, "W8A8")
    with pytest.raises(UnsupportedError, match="int8"):
        lt_tuner.load(tmp_path, "cpu")
    with pytest.warns(LtTunerWarning, match="for another format"):
        model = lt_tuner.accelerate(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_near(model(IDS).logits, expected, 0.1)


@pytest.mark.parametrize(
    ("changes", "op"), [({}, "fp8_linear"), ({"input_activations": None}, "w8a16_linear")]
)
@torch.no_grad()
def test_accelerate_rounds_activations_only_if_the_scheme_does(tmp_path, changes, op):
    expected = write(tmp_path, "FP8_DYNAMIC", **changes)
    model = lt_tuner.accelerate(AutoModelForCausalLM.from_pretrained(tmp_path))
    dispatcher.stats(reset=True)
    assert_near(model(IDS).logits, expected, 2**-6)
    assert {each.split()[0] for each in dispatcher.stats()["problems"]} == {op, "matmul"}


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4"])
@torch.no_grad()
def test_an_accelerated_layer_keeps_its_scales_when_saved_copied_or_compiled(tmp_path, scheme):
    write(tmp_path, scheme)
    layer = lt_tuner.accelerate(AutoModelForCausalLM.from_pretrained(tmp_path)).model.layers[0].mlp.up_proj
    x = torch.linspace(-1, 1, layer.in_features).bfloat16()[None]
    expected = layer(x)
    assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), expected)
    torch.save(layer, tmp_path / "layer.pt")
    copies = torch.load(tmp_path / "layer.pt", weights_only=False), copy.deepcopy(layer)
    layer.weight_scale.zero_()
    for each in copies:
        with torch.autocast("cpu"):  # under which nn.Linear would take FP8 codes for weights
            assert torch.equal(each(x), expected)
        assert torch.equal(each(x), expected)
