"""Each of transformers' private names is still where the adapter looks, and still means the same."""

import pkgutil
from importlib import import_module

import pytest
import torch

from lt_tuner.adapters import huggingface
from tests.experts_data import tiny_mixture
from tests.models import tiny_model


@pytest.mark.parametrize(
    "place", [huggingface.FP8_LINEAR, huggingface.COMPRESSED_FP8_LINEAR, huggingface.NVFP4_LINEAR]
)
def test_its_quantised_layers_are_found(place):
    import_module(place[0])
    assert issubclass(huggingface.imported_class(*place), torch.nn.Module)


def test_its_files_and_kernels_are_fetched_where_we_look(tmp_path):
    (tmp_path / "present").touch()
    found = [huggingface.cached_file(str(tmp_path), name, None) for name in ("present", "absent")]
    assert found == [str(tmp_path / "present"), None]
    assert callable(pkgutil.resolve_name(huggingface.GET_KERNEL))


def test_a_layer_of_experts_is_known_and_takes_our_implementation(monkeypatch):
    block = tiny_mixture("mixtral").model.layers[0].mlp
    layer, x = block.experts, torch.randn(3, 4)
    assert [each for each in block.modules() if huggingface.is_experts(each)] == [layer]
    assert huggingface.has_default_glu(layer, is_fp8=False)
    torch.testing.assert_close(huggingface.apply_glu(layer, x), torch.nn.functional.silu(x[:, :2]) * x[:, 2:])
    fp8 = import_module(huggingface.FP8_LINEAR[0])
    for interface in (huggingface.experts_interface(), fp8.FP8ExpertsInterface):
        monkeypatch.setattr(interface, "_global_mapping", dict(interface._global_mapping))
    layer.config = huggingface.ExpertsConfig(layer.config, "probe", lambda *_: "ours")
    assert layer(x, x, x) == "ours"
    assert all(callable(layer.config.stock_forward(layer, is_fp8)) for is_fp8 in (False, True))


def test_a_model_tells_its_types_ties_and_spare_tensors():
    t5, gpt2 = tiny_model("t5"), tiny_model("gpt2")
    assert huggingface.fp32_patterns(t5) == ["wo"]
    assert huggingface.dtype_plan(t5, torch.float16) == {"wo": torch.float32}
    assert any("relative_attention_bias" in each for each in huggingface.ignored_keys(t5))
    assert type(gpt2.transformer.h[0].mlp.c_fc) is huggingface.conv1d()
    model = huggingface.from_config(type(gpt2), gpt2.config)
    assert huggingface.tied_weights(model) == {"lm_head.weight": "transformer.wte.weight"}
    model.lm_head.weight = own = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    huggingface.untie(model, {"lm_head.weight"})
    model.tie_weights()
    assert model.lm_head.weight is own


def test_a_checkpoints_experts_are_renamed_and_stacked():
    conversions = huggingface.Conversions(tiny_mixture("mixtral"))
    name, pattern = conversions.renamed("model.layers.0.block_sparse_moe.experts.2.w3.weight")
    assert (name, conversions.part_of_stack(pattern)) == ("model.layers.0.mlp.experts.gate_up_proj", 1)
