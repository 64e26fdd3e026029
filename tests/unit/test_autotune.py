"""`lt_tuner.autotune`, the joining of misses into ranges, and `nn.Linear` under `route_torch`, on a CPU."""

import copy
import pickle
import random
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.overrides import TorchFunctionMode

import lt_tuner
from lt_tuner import dispatcher
from lt_tuner.dispatcher import routes
from lt_tuner.integrations.torch import route_torch
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.programs.attach import attach
from lt_tuner.programs.collector import Collector
from lt_tuner.programs.misses import in_ranges
from lt_tuner.store import cache_file
from lt_tuner.tuning.agenda import agenda
from lt_tuner.workloads import Workload
from tests.helpers import integers, problem
from tests.unit import cpu_solvers

STOCK_FORWARD = nn.Linear.forward


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch, solvers, no_worker, cpu_dispatcher, tmp_path):
    monkeypatch.setattr(route_torch, "BACKEND", "CPU")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    solvers(("right", 50))
    with torch.no_grad():
        yield
    for switch in list(route_torch._switches):
        switch.undo()
    assert nn.Linear.forward is STOCK_FORWARD


def mlp():
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16, bias=False)).half()
    for each in model.parameters():
        each.copy_(integers(*each.shape, top=1))
    return model


def counts(call):
    dispatcher.stats(reset=True)
    call()
    return dispatcher.stats()["hits"], dispatcher.stats()["misses"]


def saved(caught):
    (file,) = re.findall(r"--from (\S+)", " ".join(str(each.message) for each in caught))
    return {each.problem.shape: each.count for each in Workload(files=[file]).entries(ProblemOptions())}


@pytest.mark.parametrize("prepare", [lambda model: model, lt_tuner.accelerate])
def test_the_next_call_hits(prepare):
    model, x, b = prepare(mlp()), integers(2, 4, 64, top=1), integers(16, 8)
    expected = model(x) @ b
    dispatcher.linear(x, integers(40, 64))  # before the block
    with lt_tuner.autotune(quiet=True) as switch:
        assert counts(lambda: model(x) @ b) == (0, 3)
        dispatcher.stats(reset=True)
    for _ in range(3):
        assert counts(lambda: torch.testing.assert_close(model(x) @ b, expected, rtol=0, atol=0)) == (3, 0)
    assert counts(lambda: dispatcher.linear(x, integers(40, 64))) == (0, 1)
    switch.undo()
    assert counts(lambda: x @ b.new_ones(64, 8)) == (0, 0)


def test_the_backends_fused_products_are_tuned():
    layer, x = nn.Linear(64, 64).half(), integers(4, 64)
    compiled = torch.compile(lambda x: x + layer(x), backend="lt_tuner")
    with lt_tuner.autotune(quiet=True):
        compiled(x)
        assert "fused_linear 4x64x64 fp16 nt bias residual" in dispatcher.stats()["problems"]
    assert counts(lambda: compiled(x))[1] == 0


def test_a_budget_goes_to_the_costliest_and_the_rest_is_saved(monkeypatch):
    now, real = [0.0], cpu_solvers.CpuDevice.reclaim
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: now[0])})
    for module in ("agenda", "session"):
        monkeypatch.setattr(f"lt_tuner.tuning.{module}.time", clock)
    monkeypatch.setattr(cpu_solvers.CpuDevice, "reclaim", lambda self: now.__setitem__(0, 1e3) or real(self))
    x, rare, often = integers(8, 64), integers(64, 16), integers(64, 24)
    with pytest.warns(lt_tuner.LtTunerWarning) as caught, lt_tuner.autotune(budget=60, quiet=True):
        _ = x @ rare, x @ often, x @ often
    assert (counts(lambda: x @ often), counts(lambda: x @ rare)) == ((1, 0), (0, 1))
    assert saved(caught) == {"8x24x64": 2, "8x16x64": 1}


def test_too_little_memory_is_said_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(cpu_solvers.CpuDevice, "reclaim", lambda self: 1000)
    with pytest.warns(lt_tuner.LtTunerWarning) as caught, lt_tuner.autotune(quiet=True):
        mlp()(integers(8, 64))
    assert "GiB are free" in str(caught[0].message)
    assert saved(caught) == {"8x32x64": 1, "8x16x32": 1}


def test_a_view_that_no_plan_could_read_is_not_tuned(cache):
    with lt_tuner.autotune():
        torch.bmm(integers(4, 1, 64), integers(64, 16).expand(4, 64, 16))
    assert (dispatcher.stats()["reasons"], cache.exists()) == ({"no record": 1}, False)


def test_a_run_counts_an_untuned_kernel_of_ours_as_a_miss(solvers, monkeypatch):
    monkeypatch.setattr(cpu_solvers.CpuSolver, "default", lambda *_: {"does": "right", "us": 50})
    with Collector(lambda problem: None) as collector:
        attach(collector.address, True, pytest.fail)
        mlp()(integers(8, 64))
        torch.bmm(integers(4, 1, 64), integers(64, 16).expand(4, 64, 16))
        totals = collector.totals()
    assert totals.reasons == {"no record": 2, "strided view": 1}
    assert (totals.hits, totals.defaults, len(totals.untuned)) == (0, 2, 2)


def test_an_error_in_the_block_tunes_nothing_and_bad_arguments_come_first(cache):
    with pytest.raises(ZeroDivisionError), lt_tuner.autotune():
        mlp()(integers(8, 64)).numel() // 0
    assert (cache.exists(), nn.Linear.forward) == (False, STOCK_FORWARD)
    with pytest.raises(lt_tuner.InputError, match="positive number"), lt_tuner.autotune(budget=0):
        pytest.fail("the block ran")
    with pytest.warns(lt_tuner.LtTunerWarning, match="no product ran"), lt_tuner.autotune():
        pass


def joined(rows, **options):
    entries = (WorkloadEntry(problem((m, 4096, 4096), **options), count) for m, count in rows.items())
    return {each.problem.shape.partition("x")[0]: each.count for each in in_ranges(entries)}


def test_many_close_values_of_m_become_ranges():
    assert joined(dict.fromkeys([1, 8, 32], 1)) == {"1": 1, "8": 1, "32": 1}
    prompts = dict.fromkeys([*range(20, 300, 10), 2000, 2010, 9000, 20_000, 20_001], 1)
    expected = {"1": 5000, "9-384": 28, "2000-2010": 2, "9000": 1, "20000": 1, "20001": 1}
    assert joined({1: 5000, **prompts}) == expected
    assert len(joined(prompts, batch=2)) == len(prompts)


@pytest.mark.parametrize(
    ("record", "capturing", "runs_ours"),
    [
        (None, False, True),
        (None, True, False),
        ({"host_us": 200}, False, True),
        ({"host_us": 200}, True, False),
        ({"host_us": 20}, False, False),
        ({"host_us": 200, "match_torch": True}, False, False),
    ],
    ids=str,
)
def test_a_routed_call_that_waits_for_the_host_takes_a_quicker_launch(
    solvers, tune, cache, monkeypatch, record, capturing, runs_ours
):
    launches, layer, x = [], mlp()[0], integers(8, 64)
    solvers(("right", 150))
    if record:
        tuned = tune(problem("8x32x64", layout="nt", epilogue="bias"), match_torch="match_torch" in record)
        cache_file.save(cache, cpu_solvers.TARGET, tuned.model_copy(update={"host_us": record["host_us"]}))
    monkeypatch.setitem(
        cpu_solvers.BEHAVIOURS, "quick", lambda *given: launches.append(cpu_solvers.right(*given))
    )
    monkeypatch.setattr(cpu_solvers.CpuSolver, "eager_default", lambda *_: {"does": "quick", "us": 100})
    monkeypatch.setattr(routes, "is_capturing", lambda: capturing)
    expected = layer(x)
    with lt_tuner.route_torch():
        for _ in range(3):
            assert torch.equal(layer(x), expected)
        assert torch.equal(F.linear(x, layer.weight, layer.bias), expected)
    assert (len(launches), dispatcher.stats()["hits"]) == (4 * runs_ours, 4 * bool(record))
    dispatcher.linear(x, layer.weight, layer.bias)  # whose bits stay the same in a graph and out of one
    assert len(launches) == 4 * runs_ours


def test_an_engines_warm_up_builds_no_kernel_that_only_launches_sooner(solvers, monkeypatch):
    asked, layer, x = [], mlp()[0], integers(8, 64)
    solvers(("right", 150))
    monkeypatch.setattr(cpu_solvers.CpuSolver, "eager_default", lambda _, each, __: asked.append(each.m))
    with lt_tuner.route_torch():
        layer(x[:4])
        monkeypatch.setattr(dispatcher.core.DISPATCHER, "warms_up", True)
        layer(x)
    assert set(asked) == {4}


def test_sizes_that_were_all_seen_get_no_wider_range():
    assert joined(dict.fromkeys(range(10, 41), 1)) == {"10-40": 31}


@pytest.mark.parametrize(
    "tokens",
    [
        lambda dice: dice.randint(1, 32) * dice.randint(8, 512),
        lambda dice: 32 * dice.randint(20, 256),
        lambda dice: 2 ** dice.randrange(6) * min(512, 2 + int(dice.lognormvariate(4, 0.8))),
    ],
    ids=["any batch", "one batch", "short texts"],
)
def test_an_embedders_next_requests_are_covered_by_fewer_searches_than_it_had_sizes(tokens):
    dice = random.Random(0)
    seen = Counter(tokens(dice) for _ in range(60))
    searches = agenda(in_ranges(WorkloadEntry(problem((m, 768, 768)), count) for m, count in seen.items()))
    covered = {m for each in searches for m in each.rows}
    assert sum(tokens(dice) in covered for _ in range(1000)) >= 950
    assert len(searches) < len(seen) / 2


@given(st.dictionaries(st.integers(1, 20_000) | st.integers(1, 300), st.integers(1, 1000), min_size=1))
def test_joining_keeps_every_m_and_every_call(rows):
    entries = in_ranges(WorkloadEntry(problem((m, 64, 64)), count) for m, count in rows.items())
    assert all(any(m in each.problem.rows for each in entries) for m in rows)
    assert sum(each.count for each in entries) == sum(rows.values())


@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 64), (1, 1, 64), (64,), (0, 64)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_layers_miss_is_counted_once_and_has_torchs_bits(shape, mode):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 16, bias=False)), torch.randn(shape)
    with mode():
        expected = model(x)
        with lt_tuner.route_torch():
            for _ in range(4):
                dispatcher.stats(reset=True)
                result = model(x)
                assert dispatcher.stats()["misses"] == 2 or not x.numel()
                assert torch.equal(result, expected)
                assert (result.stride(), result.requires_grad) == (expected.stride(), expected.requires_grad)


def test_a_fast_path_from_before_the_switch_is_not_routed_twice():
    model, x = lt_tuner.accelerate(mlp()), integers(8, 64)
    for _ in range(3):
        model(x)
    with lt_tuner.route_torch():
        assert [counts(lambda: model(x)) for _ in range(3)] == [(0, 2)] * 3


def test_a_layer_on_its_fast_path_still_heeds_all_that_stock_does(monkeypatch):
    layer, x = nn.Linear(64, 32), torch.randn(5, 64)

    class Doubles(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args) * 2 if func is F.linear else func(*args, **kwargs or {})

    def results(layer):
        found = [layer(x) for _ in range(3)]
        with torch.enable_grad():
            found += torch.autograd.grad(layer(x).sum(), layer.weight)
        with torch.autocast("cpu", torch.bfloat16):
            found.append(layer(x))
        with Doubles():
            found.append(layer(x))
        with monkeypatch.context() as patch:
            patch.setattr(F, "linear", lambda *_: x)
            found.append(layer(x))
        copies = torch.jit.script(layer), torch.fx.symbolic_trace(layer), pickle.loads(pickle.dumps(layer))
        found += [each(x) for each in (*copies, torch.compile(layer, backend="eager", fullgraph=True))]
        found.append(torch.vmap(layer)(x))
        layer.weight.data = layer.weight.data * 2
        found.append(layer(x))
        layer.bias = None
        return [*found, layer(x), layer(x.T.contiguous().T)]

    expected = results(copy.deepcopy(layer))
    with lt_tuner.route_torch():
        torch.testing.assert_close(results(layer), expected, rtol=0, atol=0)
