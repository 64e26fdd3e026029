"""Tiny mixtures of experts under `accelerate`, the backend and `quantize`."""

import copy
import pickle
from functools import partial
from inspect import unwrap

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear
from transformers.integrations.moe import use_experts_implementation

import lt_tuner
from lt_tuner import LtTunerWarning, dispatcher
from lt_tuner.dispatcher import plans
from lt_tuner.nn.experts_interface import is_routed, route_under_backend
from lt_tuner.nn.quantized_experts import QuantizedExperts
from tests import router_cases
from tests.checkpoint_data import IDS, QUANTIZERS, same_bits
from tests.experts_data import E4M3, assert_logits_near, in_fp8, problems_run, tiny_mixture, with_experts_of
from tests.models import MIXTURES

quietly = pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture(autouse=True)
def from_zero(monkeypatch):
    route_under_backend()  # another test's file may have imported the backend before transformers
    dispatcher.stats(reset=True)
    monkeypatch.setattr(plans, "_warned", set())


@pytest.mark.parametrize("family", MIXTURES)
def test_accelerate_routes_experts_and_routers_until_restore(family):
    model = tiny_mixture(family)
    twin, expected, keys = type(model)(model.config), model(IDS).logits, list(model.state_dict())
    assert_logits_near(lt_tuner.accelerate(lt_tuner.accelerate(model))(IDS).logits, expected)
    assert list(model.state_dict()) == keys
    router = "matmul 6x8x64 fp32" if family == "deepseek_v3" else "matmul 6x4x64 bf16"
    assert (problems_run(dispatcher, "experts"), problems_run(dispatcher, router)) == (2, 2)
    dispatcher.stats(reset=True)
    twin.bfloat16()(IDS)
    assert torch.equal(lt_tuner.restore(model)(IDS).logits, expected)
    assert dispatcher.stats()["misses"] == 0


def test_an_accelerated_model_is_copied_and_saved(tmp_path):
    model = lt_tuner.accelerate(tiny_mixture("mixtral"))
    expected = model(IDS).logits
    assert torch.equal(copy.deepcopy(model)(IDS).logits, expected)
    model.save_pretrained(tmp_path)
    assert_logits_near(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, expected)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_gradients_and_fp32_take_the_models_own_implementation(implementation):
    model = lt_tuner.accelerate(tiny_mixture("qwen3_moe", experts_implementation=implementation))
    model.requires_grad_()(IDS).logits.sum().backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.any()
    model.requires_grad_(False).float()(IDS)
    assert problems_run(dispatcher, "experts") == 0


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt_oss", {}, "have biases, or are transposed"),
        ("mixtral", {"hidden_act": "relu"}, "not plain SiLU"),
    ],
)
def test_another_formula_is_left_to_transformers_and_said(compiled, family, changes, cause):
    model = tiny_mixture(family, experts_implementation="grouped_mm", **changes)
    expected = model(IDS).logits
    with pytest.warns(LtTunerWarning, match=f"the backend leaves .*{cause}"):
        assert_logits_near(compiled(model)(IDS).logits, expected)
    assert problems_run(dispatcher, "grouped_matmul") == 4
    with pytest.warns(LtTunerWarning, match=f"experts' and 1 like it, since .*{cause}"):
        assert_logits_near(lt_tuner.accelerate(model)(IDS).logits, expected)
    assert problems_run(dispatcher, "experts") == 0


@pytest.mark.parametrize(
    ("family", "prepare"),
    [
        ("mixtral", lambda model: model.set_experts_implementation("batched_mm")),
        ("qwen3_moe", lambda model: None),
        ("deepseek_v3", lt_tuner.accelerate),
        ("qwen3_moe", partial(lt_tuner.quantize, format="fp8", layers="*.experts")),
    ],
)
def test_the_backend_takes_experts_and_routers(compiled, family, prepare):
    prepare(model := tiny_mixture(family))
    result = compiled(model)(IDS).logits
    assert problems_run(dispatcher, "experts") == 2
    assert problems_run(dispatcher, f"matmul 6x{8 if family == 'deepseek_v3' else 4}x64") == 2
    assert_logits_near(result, model(IDS).logits)


@pytest.mark.parametrize("name", [*router_cases.FUSED, *router_cases.LEFT])
def test_a_routers_tail_is_one_call_where_the_graph_shows_its_formula(compiled, nodes, name):
    run, given = (
        partial(router_cases.layer, (router_cases.FUSED | router_cases.LEFT)[name]),
        router_cases.inputs(5, 40, "cpu"),
    )
    given[0].copy_(torch.rand(5, 40).argsort() / 8)  # a CPU breaks ties in no fixed way
    torch.testing.assert_close(compiled(run)(*given), run(*given), rtol=0.02, atol=1e-6)
    scorings = [each.args[2] for each in nodes if "choose_experts" in str(each.target)]
    assert scorings == [name.split(",")[0]] * (name in router_cases.FUSED)
    assert any("topk" in str(each.target) for each in nodes) == (name in router_cases.LEFT)


@quietly
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "gpt_oss"])
def test_the_backend_finds_each_familys_router(compiled, nodes, family):
    sizes = {"norm_topk_prob": True} if family == "qwen3_moe" else {"moe_intermediate_size": 32}
    model = lt_tuner.quantize(tiny_mixture(family, num_hidden_layers=1, **sizes), "mxfp4", layers="*.experts")
    assert_logits_near(compiled(model)(IDS).logits, model(IDS).logits)
    assert sum("choose_experts" in str(each.target) for each in nodes) == 1


def test_other_backends_and_eager_calls_stay_stock():
    model = tiny_mixture("mixtral")
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(IDS).logits, model(IDS).logits)
    assert dispatcher.stats()["misses"] == 0


@pytest.mark.parametrize("family", MIXTURES)
def test_quantised_experts_compute_their_decoded_weights_and_are_stored_whole(tmp_path, family):
    model = lt_tuner.quantize(tiny_mixture(family, torch.float32), "fp8", layers="*.experts")
    expected = model(IDS).logits
    layer = model.model.layers[1].mlp.experts
    assert type(layer) is QuantizedExperts
    torch.testing.assert_close(
        expected, with_experts_of(tiny_mixture(family, torch.float32), model)(IDS).logits
    )
    assert same_bits(pickle.loads(pickle.dumps(layer)).half().state_dict(), layer.state_dict())
    other = model.model.layers[0].mlp.experts
    model.save_pretrained(tmp_path)
    assert torch.equal(lt_tuner.load(tmp_path, "cpu", "float32")(IDS).logits, expected)
    other.load_state_dict(layer.state_dict())
    assert same_bits(other.state_dict(), layer.state_dict())
    with pytest.raises(RuntimeError, match="down_scale must come with the rest"):
        other.load_state_dict(dict(list(layer.state_dict().items())[:3]), strict=False)


@quietly
@pytest.mark.parametrize(
    ("family", "format"),
    [*(("qwen3_moe", each) for each in QUANTIZERS), ("gpt_oss", "mxfp4"), ("gpt_oss", "fp8")],
)
def test_quantize_converts_experts_to_any_format_and_they_come_back(tmp_path, family, format):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256} if family == "qwen3_moe" else {}
    plain = tiny_mixture(family, torch.float32, num_hidden_layers=1, **sizes)
    model = lt_tuner.quantize(lt_tuner.accelerate(copy.deepcopy(plain)), format, layers="*.experts")
    expected, layer = model(IDS).logits, model.model.layers[0].mlp.experts
    assert (type(layer), layer.format) == (QuantizedExperts, format)
    torch.testing.assert_close(expected, with_experts_of(plain, model)(IDS).logits, rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path)
    loaded = lt_tuner.load(tmp_path, "cpu", "float32")
    assert torch.equal(loaded(IDS).logits, expected)
    loaded.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
    assert same_bits(loaded.state_dict(), model.state_dict())


@quietly
def test_accelerate_routes_transformers_own_fp8_experts():
    model, plain = tiny_mixture("qwen3_moe"), tiny_mixture("qwen3_moe")
    others = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    replace_with_fp8_linear(model, others, FineGrainedFP8Config())
    for ours, theirs in zip(model.model.layers, plain.model.layers, strict=True):
        tensors = {}
        for name, weight in theirs.mlp.experts.named_parameters():
            packed, values = in_fp8(weight.to(E4M3).to(weight.dtype), "128x128")
            tensors |= {name: packed.codes, f"{name}_scale_inv": packed.scales}
            weight.copy_(values)
        ours.mlp.experts.load_state_dict(tensors, assign=True)
    assert_logits_near(lt_tuner.accelerate(model).requires_grad_(False)(IDS).logits, plain(IDS).logits)
    assert problems_run(dispatcher, "experts 6x256x64 bf16 nt b=fp8_e4m3") == 2


def fp8_experts():
    """transformers' own, which on a CPU can only run once they are dequantised."""
    model = tiny_mixture("qwen3_moe", experts_implementation="eager")
    replace_with_fp8_linear(model, ["lm_head", ".*self_attn"], FineGrainedFP8Config())
    layer = model.model.layers[0].mlp.experts.to_empty(device="cpu").requires_grad_(False)
    for name, parameter in layer.named_parameters():
        parameter.copy_(torch.ones(parameter.shape) if "scale" in name else torch.randn(parameter.shape))
    return layer


CAPS = [{"limit": 7.0}, {"limit": 1e4}, {"limit": 7.0, "swiglu_alpha": 1.7}]


@pytest.mark.parametrize("settings", [*CAPS, {"gate_softcap": 1e3, "up_softcap": 1e3}])
def test_fp8_experts_with_a_cap_are_left_and_named(settings):
    layer = fp8_experts()
    if not all(hasattr(layer, name) for name in settings):
        pytest.skip("this version of transformers has no such setting")
    assert is_routed(lt_tuner.accelerate(layer))
    vars(layer).update(settings)
    with pytest.warns(LtTunerWarning, match="capped"):
        assert not is_routed(lt_tuner.accelerate(layer))


@torch.no_grad()
def test_routed_fp8_experts_are_compiled_whole(compiled):
    layer = lt_tuner.accelerate(fp8_experts())
    inputs = torch.randn(3, 64).bfloat16(), torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)
    assert torch.equal(compiled(layer)(*inputs), layer(*inputs))
    assert problems_run(dispatcher, "experts") == 2


def test_a_cap_that_is_set_after_accelerate_is_applied(monkeypatch):
    layer = lt_tuner.accelerate(fp8_experts())
    monkeypatch.setattr(type(layer), "linear", lambda self, x, weight, *_, **__: x @ weight.to(x.dtype).T)
    inputs = torch.randn(3, 64).bfloat16(), torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)
    uncapped, layer.limit = layer(*inputs), 1.0
    assert layer(*inputs).norm() < uncapped.norm() / 10
    assert torch.equal(layer(*inputs), lt_tuner.restore(layer)(*inputs))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda self, result: result * 1.01, "scaled"),
        (lambda self, result: result.clamp(max=6e4), "capped"),
        (lambda self, result: result + self.shift, "also have 'shift'"),
    ],
)
def test_experts_whose_own_forward_computes_more_are_left_and_named(change, cause):
    model = tiny_mixture("mixtral", experts_implementation="eager")
    layer = model.model.layers[0].mlp.experts
    stock = type(layer)

    @use_experts_implementation
    class Changed(stock):
        def forward(self, *arguments):
            return change(self, unwrap(stock.forward)(self, *arguments))

    layer.__class__ = Changed
    if "shift" in cause:
        layer.register_buffer("shift", torch.zeros(()))
    for call in (lt_tuner.accelerate, partial(lt_tuner.quantize, format="fp8")):
        with pytest.warns(LtTunerWarning, match=rf"0\.mlp\.experts', since [^;]*{cause}"):
            call(model)
        assert (type(layer), is_routed(layer)) == (Changed, False)


@quietly
@pytest.mark.parametrize("rows", [1, 40])
@torch.no_grad()
def test_the_backend_rounds_no_activation_of_a_model_that_keeps_16_bits(compiled, rows):
    model = lt_tuner.quantize(tiny_mixture("mixtral"), "fp8", quantize_x=False)
    ids = torch.arange(rows)[None]
    assert_logits_near(compiled(model)(ids).logits, model(ids).logits)
    assert problems_run(dispatcher, "fp8_linear") == 0 < problems_run(dispatcher, "w8a16_linear")
