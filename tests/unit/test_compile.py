"""The dispatcher under torch.compile. tests/gpu runs the same calls through Inductor and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from lt_tuner import dispatcher
from tests.compile_cases import CASES, arguments
from tests.helpers import exact_linear, integers, problem


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def make_graph(function, given):
    graphs = []
    torch.compile(function, backend=lambda module, _: graphs.append(module.graph) or module, dynamic=False)(
        *given
    )
    return graphs[0]


@pytest.mark.parametrize("name", CASES)
def test_each_function_compiles_once_for_every_m(name):
    function, counter = CASES[name].call, CompileCounterWithBackend("aot_eager")
    whole = compiled(function, counter)
    counts = set()
    for m in (3, 7, 19):
        given = arguments(name, m, "cpu")
        torch.testing.assert_close(whole(*given), function(*given), rtol=0, atol=0)
        counts.add(counter.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize(
    "name", ["matmul", "linear", "cumsum", "q4k_linear", "nvfp4_linear", "fp8_linear", "gated_linear"]
)
def test_gradients_are_those_of_an_eager_call(name):
    function, given = CASES[name].call, arguments(name, 5, "cpu")
    leaves = [each.requires_grad_() for each in given if getattr(each, "dtype", None) == torch.float16]
    expected, found = (
        torch.autograd.grad(each(*given).float().sum(), leaves) for each in (function, compiled(function))
    )
    assert all(each.any() for each in expected)
    torch.testing.assert_close(found, expected)


def test_one_graph_finds_each_ms_own_plan_even_where_torch_is_wrong(solvers, tune, cpu_dispatcher):
    solvers(("right", 50), torch="drops_end_of_k")
    tune(problem("8x16x64", layout="nt"))
    whole, weight = compiled(lambda x, w: dispatcher.linear(x, w) * 2), integers(16, 64).requires_grad_()
    for x in (integers(8, 64), integers(9, 64), integers(8, 64)):
        assert torch.equal(whole(x, weight), exact_linear(x, weight) * 2)
    assert (dispatcher.stats()["hits"], dispatcher.stats()["reasons"]) == (2, {"no record": 1})


def test_out_and_autocast():
    x, weight = integers(4, 8, dtype=torch.float32), integers(6, 8, dtype=torch.float32)
    out = torch.empty(4, 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(dispatcher.linear)(x, weight).dtype == torch.bfloat16
        compiled(lambda x, w, out: dispatcher.linear(x, w, out=out))(x, weight, out)
    assert torch.equal(out, x @ weight.T)


def test_a_result_is_contiguous_as_the_compiler_was_told():
    a, b = integers(5, 4, dtype=torch.float32).requires_grad_(), integers(3, 4, 6, dtype=torch.float32)
    result = compiled(dispatcher.matmul)(a, b)
    assert result.is_contiguous()
    assert torch.equal(result, a @ b)


@pytest.mark.parametrize("name", CASES)
def test_each_operator_knows_its_result_on_a_gpu_without_one(name):
    given = arguments(name, 40, "cpu")
    graph = make_graph(CASES[name].call, given)
    expected = CASES[name].call(*given)
    with FakeTensorMode():
        (node,) = (each for each in graph.nodes if "lt_tuner" in str(each.target))

        def on_a_gpu(source):
            each = source.meta["example_value"]
            return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda")

        result = node.target(*torch.fx.map_arg(node.args, on_a_gpu))
    assert (result.shape, result.dtype, result.is_cuda) == (expected.shape, expected.dtype, True)
