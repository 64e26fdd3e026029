"""Calls that torch would serve, and so must we."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lt_tuner
from lt_tuner import dispatcher
from lt_tuner.errors import CudaError, UnsupportedError
from lt_tuner.integrations.torch import route_torch
from lt_tuner.ops.call import Miss
from lt_tuner.ops.product import activate
from tests.helpers import exact_linear, integers, python
from tests.unit import cpu_solvers
from tests.unit.test_accelerate import calls, read
from tests.unit.test_dispatcher import LINEAR, operands, outcome


@pytest.fixture
def tuned(solvers, tune, cpu_dispatcher):
    solvers(("right", 50))
    tune(LINEAR)
    return cpu_dispatcher


def test_a_launch_that_the_device_refuses_falls_back_with_one_warning(tuned, monkeypatch):
    def launch(*arguments):
        if refusing:
            raise CudaError("CUDA_ERROR_INVALID_CLUSTER_SIZE")
        cpu_solvers.right(*arguments)

    monkeypatch.setitem(cpu_solvers.BEHAVIOURS, "right", launch)
    tensors = operands()
    expected = exact_linear(*tensors)
    with pytest.warns(lt_tuner.LtTunerWarning, match="refuses.*INVALID_CLUSTER_SIZE") as caught:  # noqa: PT031
        for calls_before in (0, 3):
            tuned.reload()
            for refusing in [False] * calls_before + [True] * 3:  # noqa: B007
                assert torch.equal(tuned.linear(*tensors), expected)
            assert torch.equal(tuned.linear(*tensors, out=torch.empty_like(expected)), expected)
    assert (len(caught), outcome(tuned)) == (1, {"hit": 3, Miss.NOT_LAUNCHED: 8})


@pytest.mark.parametrize("failures", [1, 3])
@pytest.mark.parametrize("is_tuned", [True, False])
def test_a_plan_that_failed_to_load_is_tried_again(request, cpu_dispatcher, monkeypatch, failures, is_tuned):
    def build(*arguments, left=iter(range(failures)), real=cpu_solvers.CpuSolver.build):  # noqa: B008
        if next(left, None) is not None:
            raise CudaError("cuModuleLoadData: CUDA_ERROR_OUT_OF_MEMORY")
        return real(*arguments)

    if is_tuned:
        request.getfixturevalue("tuned")
    monkeypatch.setattr(cpu_solvers.CpuSolver, "default", lambda *_: {"does": "right", "us": 1})
    monkeypatch.setattr(cpu_solvers.CpuSolver, "build", build)
    tensors = operands()
    with pytest.warns(lt_tuner.LtTunerWarning, match="OUT_OF_MEMORY") as caught:
        results = [cpu_dispatcher.linear(*tensors) for _ in range(20)]
    assert all(torch.equal(each, exact_linear(*tensors)) for each in results)
    stats = cpu_dispatcher.stats()
    assert (len(caught), stats["hits" if is_tuned else "defaults"]) == (1, 21 - 2**failures)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("out_dtype", [torch.int16, torch.int32, torch.int64])
@given(
    seed=st.integers(0, 99),
    shapes=st.sampled_from([[(3, 259), (259, 2)], [(2, 1, 9), (9,)], [(5,), (3, 5, 2)]]),
)
def test_integer_products_are_exact(dtype, out_dtype, seed, shapes):
    limits, dice = torch.iinfo(dtype), torch.Generator().manual_seed(seed)
    a, b = (torch.randint(limits.min, limits.max, shape, generator=dice).to(dtype) for shape in shapes)
    assert torch.equal(dispatcher.matmul(a, b, out_dtype=out_dtype), (a.long() @ b.long()).to(out_dtype))


def test_integers_to_floats_round_once():
    a = torch.tensor([[2**24 + 1, -(2**24)]], dtype=torch.int32)
    assert dispatcher.matmul(a, torch.ones(2, 1, dtype=torch.int32), out_dtype=torch.float32).item() == 1


def test_a_tensor_for_dim_is_read_on_each_call():
    x, dim = torch.ones(2, 3), torch.tensor(0)
    for value in (0, 0, 0, 1):
        assert torch.equal(dispatcher.cumsum(x, dim.fill_(value)), x.cumsum(value))


def test_an_unknown_activation_is_not_taken_for_gelu():
    with pytest.raises(UnsupportedError, match="silu"):
        activate(torch.ones(1), "silu")


def test_a_parameter_subclass_with_no_behaviour_hits_and_one_with_some_keeps_it(tuned):
    class Loaded(nn.Parameter):
        pass

    class Doubling(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return 2 * result if func is F.linear else result

    x, weight, bias = operands()
    for kind, factor, counted in [(Loaded, 1, "hit"), (Doubling, 2, Miss.OBSERVED)]:
        for _ in range(3):
            assert torch.equal(
                tuned.linear(x, kind(weight, False), bias), factor * exact_linear(x, weight, bias)
            )
        assert outcome(tuned) == {counted: 3}
    torch.compile(tuned.linear, backend="eager", fullgraph=True)(x, Loaded(weight, False), bias)
    assert outcome(tuned) == {"hit": 1}


class Doubled(nn.Linear):
    @property
    def weight(self):
        if "weight" not in self._parameters:
            raise AttributeError("weight")
        return 2 * self._parameters["weight"]


class Shifted(nn.Linear):
    def __getattr__(self, name):
        value = super().__getattr__(name)
        return value + 1 if name == "bias" else value


@pytest.mark.parametrize("kind", [Doubled, Shifted])
def test_a_layer_whose_class_computes_its_weight_or_bias(cpu_dispatcher, kind):
    layer, x = kind(4, 3), torch.randn(2, 4)
    for parameter in layer.parameters():  # nn.Linear initialised the computed tensor, and left this one empty
        nn.init.normal_(parameter)
    expected = layer(x)
    lt_tuner.accelerate(layer)
    assert all(torch.equal(layer(x), expected) for _ in range(3))
    assert calls() == 3


def test_fx_traces_a_lone_layer():
    layer, x = lt_tuner.accelerate(nn.Linear(4, 4)), torch.randn(2, 4)
    assert torch.equal(torch.fx.symbolic_trace(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torchao")
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_torchaos_weights(cpu_dispatcher, config):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(32, 16), nn.Linear(16, 16)), torch.randn(3, 32)
    settings = getattr(quantization, config)(set_inductor_config=False)  # which later tests would inherit
    quantization.quantize_(model, settings, lambda layer, name: name == "0")
    with torch.no_grad():
        expected = model(x)
        with pytest.warns(
            lt_tuner.LtTunerWarning, match="1 of Sequential's 2 .* '0', since its weight's class"
        ):
            lt_tuner.accelerate(model)
        assert all(torch.equal(model(x), expected) for _ in range(3))
        torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)
        assert torch.equal(cpu_dispatcher.linear(x, model[0].weight), F.linear(x, model[0].weight))


@pytest.mark.parametrize("hooked_first", [True, False])
def test_layers_with_device_map_hooks(cpu_dispatcher, hooked_first):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4)
    expected = model(x)
    steps = [partial(hooks.add_hook_to_module, model[0], hooks.AlignDevicesHook("cpu", offload=True))]
    steps.insert(hooked_first, partial(lt_tuner.accelerate, model))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in steps:
            step()
    for each in (model, model, copy.deepcopy(model)):
        assert torch.equal(each(x), expected)
    assert calls() == 3
    assert torch.equal(lt_tuner.restore(model)(x), expected)
    assert calls() == 0


def test_a_layer_that_keeps_its_own_forward_is_pickled():
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    layer.forward = layer.forward  # as removing a hook leaves it
    assert torch.equal(pickle.loads(pickle.dumps(lt_tuner.accelerate(layer)))(x), layer(x))


def test_transformers_tensor_parallelism():
    script = """
import torch, lt_tuner
from torch import distributed, nn
from transformers.distributed.tensor_parallel import ColwiseParallel, RowwiseParallel
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
mesh = distributed.init_device_mesh("cpu", (1,))
model, x = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)), torch.randn(2, 8)
expected = model(x)
for layer, style in zip(model, (ColwiseParallel(), RowwiseParallel())):
    for name in ("weight", "bias"):
        style.shard_param(layer, name, mesh)
    style.install_forward(layer, mesh)
lt_tuner.accelerate(model)
with torch.no_grad():
    torch.testing.assert_close(model(x), expected)
print(lt_tuner.dispatcher.stats()["problems"])
torch.testing.assert_close(model(x), expected)
torch.testing.assert_close(lt_tuner.restore(model)(x), expected)
"""
    done = python("-c", script, GLOO_SOCKET_IFNAME="lo")
    assert (done.returncode, "LtTunerWarning" in done.stderr) == (0, False), done.stderr
    assert "{'matmul 2x16x8 fp32 nt bias': 1, 'matmul 2x8x16 fp32 nt': 1}" in done.stdout


def test_what_is_left_alone_is_named_with_its_cause():
    class Adapted(nn.Linear):
        def forward(self, x):
            return x

    model = nn.Sequential(nn.Linear(4, 4), Adapted(4, 4), Adapted(4, 4), nn.LazyLinear(4), nn.Linear(4, 4))
    model.append(nn.MultiheadAttention(4, 1))[4].forward = torch.relu
    with pytest.warns(lt_tuner.LtTunerWarning) as caught:
        lt_tuner.accelerate(model)
    assert [str(each.message) for each in caught] == [
        "1 of Sequential's 6 linear layers are routed. Left alone: "
        "'1' and 1 like it, since Adapted has a forward of its own; "
        "'3', since it is lazy and has not run yet; "
        "'4', since something has replaced its forward; "
        "'5.out_proj', since its owner multiplies the weight itself; see lt_tuner.route_torch"
    ]


@pytest.mark.parametrize(
    ("recipes", "shapes", "mode"),
    [
        (("TensorWise",) * 2, [(), ()], "tensor"),
        (("RowWise",) * 2, [(1, 16), (256, 1)], "row"),
        (("BlockWise1x128",) * 2, [(3, 16), (3, 256)], "1x128"),
        (("BlockWise1x128", "BlockWise128x128"), [(3, 16), (2, 4)], "128x128"),
    ],
)
def test_record_sees_f_scaled_mm(tmp_path, recipes, shapes, mode):
    a, b = (integers(rows, 384, dtype=torch.float8_e4m3fn) for rows in (16, 256))
    (recipe_a, recipe_b), (scale_a, scale_b) = (
        map(partial(getattr, F.ScalingType), recipes),
        map(torch.ones, shapes),
    )
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own kernel for a CPU has few of these modes
        library.impl("_scaled_mm_v2", lambda *_: torch.empty(16, 256, dtype=torch.bfloat16), "CPU")
        with lt_tuner.record(tmp_path / "shapes.json"):
            F.scaled_mm(a, b.T, scale_a.t(), recipe_a, scale_b.t(), recipe_b)
    assert read(tmp_path / "shapes.json") == {
        f"scaled_matmul 16x256x384 fp8_e4m3 nt out=bf16 scale={mode}": 1
    }


def test_route_torch_on_a_torch_without_cuda_does_nothing(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(route_torch, "has_kernel", pytest.fail)
    with lt_tuner.route_torch():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).sum() == 8


def test_an_exported_model_loads_where_the_dispatcher_is_imported(tmp_path):
    model, x = lt_tuner.accelerate(nn.Sequential(nn.Linear(4, 3))), torch.ones(2, 4)
    for strict in (True, False):
        torch.export.save(torch.export.export(model, (x,), strict=strict), tmp_path / f"{strict}.pt2")
    script = """
import sys, torch, lt_tuner.dispatcher
assert "torch._dynamo" not in sys.modules
for path in sys.argv[1:]:
    print(torch.export.load(path).module()(torch.ones(2, 4)).tolist())
"""
    done = python("-c", script, *tmp_path.glob("*.pt2"))
    assert done.stdout.splitlines() == [str(model(x).tolist())] * 2, done.stderr
