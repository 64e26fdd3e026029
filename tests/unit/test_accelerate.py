"""accelerate, route_torch, record and write_misses, on a CPU."""

import copy
import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import linear as imported_earlier
from torch.nn.utils import parametrizations, parametrize

import lt_tuner
from lt_tuner import dispatcher
from lt_tuner.dispatcher.core import Dispatcher
from lt_tuner.integrations.torch import route_torch
from lt_tuner.problems import ProblemOptions
from lt_tuner.workloads import Workload
from tests.compile_cases import CASES, FP8, arguments
from tests.helpers import exact_linear, integers, problem, use_dispatcher
from tests.models import TINY, tiny_model

FAMILIES = pytest.mark.parametrize("family", TINY)
IDS = torch.arange(5)[None]


def read(path):
    return {each.problem.key: each.count for each in Workload(files=[path]).entries(ProblemOptions())}


def calls():
    stats = dispatcher.stats(reset=True)
    return stats["hits"] + stats["misses"]


@FAMILIES
def test_a_model_keeps_its_parameters_names_and_words(cpu_dispatcher, family):
    model = tiny_model(family)
    parameters, text = model.state_dict(keep_vars=True), repr(model)
    words = model.generate(IDS, max_new_tokens=4, do_sample=False)
    assert lt_tuner.accelerate(lt_tuner.accelerate(model)) is model
    assert {name: id(each) for name, each in model.state_dict(keep_vars=True).items()} == {
        name: id(each) for name, each in parameters.items()
    }
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert repr(model) == text
    assert torch.equal(model.generate(IDS, max_new_tokens=4, do_sample=False), words)
    assert calls() == 4 * TINY[family].layers
    assert lt_tuner.restore(model) is model
    model(IDS)
    assert calls() == 0


@FAMILIES
def test_training_gets_the_stock_gradients(cpu_dispatcher, family):
    stock = tiny_model(family)
    routed = lt_tuner.accelerate(copy.deepcopy(stock))
    for model in (stock, routed):
        model(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(routed.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@FAMILIES
def test_a_model_that_was_tuned_by_its_config_only_hits(solvers, tune, cpu_dispatcher, tmp_path, family):
    solvers(("right", 50))
    model = tiny_model(family)
    model.save_pretrained(tmp_path)
    for demand in Workload(model=tmp_path, tokens="5").entries(ProblemOptions()):
        tune(demand.problem)
    with torch.inference_mode():
        expected = model(IDS).logits
        torch.testing.assert_close(lt_tuner.accelerate(model)(IDS).logits, expected)
        whole = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(whole(IDS, use_cache=False).logits, expected)
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (2 * TINY[family].layers, 0)


def test_copies_pickles_hooks_and_tracing(cpu_dispatcher):
    model, x, seen = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4), []
    lt_tuner.accelerate(model)
    torch.save(model, saved := io.BytesIO())
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert torch.equal(other(x), model(x))
        other[0].weight.data.zero_()
        assert not torch.equal(other(x), model(x))
        assert calls() == 4
        assert type(lt_tuner.restore(other)[0]) is nn.Linear
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    assert model[0](input=x) is seen[0]
    assert torch.equal(torch.fx.symbolic_trace(model)(x), seen[0])


def test_a_layer_that_has_run_often_still_notices_every_change(solvers, tune, cpu_dispatcher, tmp_path):
    solvers(("right", 50))
    layer, x = lt_tuner.accelerate(nn.Linear(64, 16).half().requires_grad_(False)), integers(8, 64)
    layer.weight.copy_(integers(16, 64)), layer.bias.copy_(integers(16))

    def hits(layer, x):
        dispatcher.stats(reset=True)
        for _ in range(5):
            assert torch.equal(layer(x), exact_linear(x, layer.weight, layer.bias))
        assert dispatcher.stats()["hits"] + dispatcher.stats()["misses"] == 5
        return dispatcher.stats()["hits"]

    assert hits(layer, x) == 0
    torch.save(layer, saved := io.BytesIO())
    others = copy.deepcopy(layer), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    tune(problem("8x16x64", layout="nt", epilogue="bias"))
    dispatcher.reload()
    assert [hits(each, x) for each in (layer, *others)] == [5, 5, 5]
    with lt_tuner.record(tmp_path / "shapes.json"):
        layer(x)
    assert read(tmp_path / "shapes.json") == {"matmul 8x16x64 fp16 nt bias": 1}
    assert (hits(layer, x[:7]), hits(layer, x)) == (0, 5)
    layer.bias = None
    assert (hits(layer, x), hits(others[0].float(), x.float())) == (0, 0)
    assert vars(lt_tuner.restore(layer)).keys() == vars(nn.Linear(1, 1)).keys()


def test_subclasses_and_parametrised_layers(cpu_dispatcher):
    class Named(nn.Linear):
        pass

    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Named(4, 4), Doubling(4, 4), parametrizations.weight_norm(nn.Linear(4, 4)))
    model.append(nn.LazyLinear(4))
    lt_tuner.accelerate(model)
    result = model(x := torch.randn(2, 4))
    assert calls() == 2
    parametrize.remove_parametrizations(lt_tuner.restore(model)[2], "weight")
    assert [type(each) for each in model] == [Named, Doubling, nn.Linear, nn.Linear]
    assert torch.equal(model(x), result)


def test_what_cannot_be_accelerated_is_said():
    with pytest.raises(lt_tuner.InputError, match="not str"):
        lt_tuner.accelerate("gpt2")
    with pytest.warns(lt_tuner.LtTunerWarning, match="no plain nn.Linear"):
        lt_tuner.accelerate(nn.ReLU())


@pytest.fixture
def on_cpu(monkeypatch, solvers, tune, cpu_dispatcher):
    """The switch, for the CPU's kernels, with a plan for 8x16x64 with and without a bias."""
    monkeypatch.setattr(route_torch, "BACKEND", "CPU")
    solvers(("right", 50), torch="drops_end_of_k")
    for epilogue in ("none", "bias"):
        tune(problem("8x16x64", layout="nt", epilogue=epilogue))


def test_the_switch_routes_every_spelling_on_every_thread_until_undone(on_cpu, capfd):
    x, weight, bias = integers(8, 64), integers(16, 64), integers(16)
    expected = exact_linear(x, weight)
    spellings = [
        lambda: imported_earlier(x, weight),
        lambda: F.linear(x.view(2, 4, 64), weight, bias).view(8, 16) - bias,
        lambda: x @ weight.T,
        lambda: torch.matmul(x, weight.T, out=torch.empty_like(expected)),
        lambda: torch.einsum("mk,nk->mn", x, weight),
    ]
    outer = lt_tuner.route_torch()
    with lt_tuner.route_torch(), ThreadPoolExecutor(1) as pool:
        outer.undo()
        for spelling in spellings * 3:
            assert torch.equal(pool.submit(spelling).result(), expected)
    assert (dispatcher.stats()["hits"], calls()) == (15, 15)
    assert torch.equal(spellings[0](), expected)
    assert calls() == 0
    assert capfd.readouterr().err == ""


def test_under_the_switch_torch_keeps_its_own_results_errors_and_gradients(on_cpu):
    x, weight, bias = (torch.randn(shape).half() for shape in [(8, 64), (16, 64), (16,)])
    a, b = integers(16, 32, dtype=FP8), integers(16, 32, dtype=FP8).T

    def results():
        leaf = integers(8, 64).fill_(1).requires_grad_()
        F.linear(leaf, weight.round()).sum().backward()
        with torch.autocast("cpu", torch.bfloat16):
            cast = F.linear(x[:3].float(), weight.float())
        return [
            *(leaf.grad, cast, F.linear(x[:5], weight, bias), x.double() @ weight.double().T),
            torch.addmm(bias, x, weight.T, beta=2),
            torch.mm(x[:5], weight.T, out=x.new_empty(0)),
            torch.mm(x[:5], weight.T, out=x.new_empty(5, 16)),
            torch._scaled_mm(a, b, torch.tensor(2.0), torch.tensor(0.5), out_dtype=torch.bfloat16),
        ]

    expected = results()
    with lt_tuner.route_torch():
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            x @ x
        with pytest.raises(RuntimeError, match="same dtype"):
            x @ weight.T.float()
    assert "scaled_matmul 16x16x32 fp8_e4m3 nt out=bf16 scale=tensor" in dispatcher.stats()["problems"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_record_notes_any_torch_code(tmp_path, mode):
    x, weight, bias = integers(2, 4, 64), integers(16, 64), integers(16)
    with mode(), lt_tuner.record(tmp_path / "shapes.json"):
        for _ in range(3):
            result = F.linear(x, weight, bias)
        x[0, :1] @ weight.T.contiguous()
        torch.einsum("bmk,bnk->bmn", x, x)
        x.double() @ weight.double().T
    assert torch.equal(result, exact_linear(x, weight, bias))
    assert read(tmp_path / "shapes.json") == {
        "matmul 8x16x64 fp16 nt bias": 3,
        "matmul 1x16x64 fp16 nn": 1,
        "matmul 4x4x64 fp16 nt batch=2": 1,
    }


def test_record_and_write_misses_name_each_dispatcher_call_as_itself(monkeypatch, tmp_path):
    given = {name: arguments(name, 5, "cpu") for name in CASES}
    use_dispatcher(monkeypatch, Dispatcher())
    for name, case in CASES.items():
        for _ in range(3):  # so that each has a shortcut
            case.call(*given[name])
    dispatcher.stats(reset=True)
    with lt_tuner.record(tmp_path / "recorded.json"):
        for name, case in CASES.items():
            case.call(*given[name])
    dispatcher.write_misses(tmp_path / "misses.json")
    recorded, missed = read(tmp_path / "recorded.json"), read(tmp_path / "misses.json")
    assert missed == dispatcher.stats()["problems"]
    # With no kernel to run, a fused call's ordinary products miss as well.
    assert list(recorded.values()) == [1] * len(CASES)
    parts = {
        "nvfp4_linear 5x48x256 fp16 nt b=fp4_e2m1 scale=nvfp4": 1,
        "matmul 5x48x256 fp16 nt": 3,
        "matmul 5x8x256 fp16 nt bias": 1,
    }
    assert Counter(missed) == Counter(recorded) + Counter(parts)


def test_record_refuses_a_bad_path_first_and_survives_an_error(tmp_path):
    with pytest.raises(lt_tuner.InputError, match="cannot write"), lt_tuner.record(tmp_path):
        pytest.fail("the block ran")
    with pytest.raises(ZeroDivisionError), lt_tuner.record(tmp_path / "cut.json"):
        (torch.ones(2, 3) @ torch.ones(3, 4)).numel() // 0
    assert [each["n"] for each in json.loads((tmp_path / "cut.json").read_text())] == [4]
