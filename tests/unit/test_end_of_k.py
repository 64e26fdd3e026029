"""With an empty cache, over a torch whose 16-bit products on a CPU drop the end of K as cuBLASLt's do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import lt_tuner
from lt_tuner.cuda import faults
from lt_tuner.dispatcher import end_of_k
from lt_tuner.integrations.inductor.guard import guard_products
from lt_tuner.integrations.torch import route_torch
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.call import Miss
from lt_tuner.ops.geometry import geometry_of, has_far_rows
from lt_tuner.ops.verify import Verifier
from lt_tuner.solvers.base import Plan
from tests.end_of_k_cases import DOORS, with_gradients
from tests.helpers import exact_linear, integers, padded, problem
from tests.views import VIEWS

M, N, WRONG_K, RIGHT_K = 8, 24, 9 * 64 + 8, 10 * 64 + 8
REDUCTION = "allow_bf16_reduced_precision_reduction"


@pytest.fixture
def probes(monkeypatch, cpu_dispatcher):
    """Makes torch wrong at one K, and lists the probes."""

    def product(a, b):
        is_wrong = a.dtype == torch.bfloat16 and a.shape[-1] == WRONG_K
        k = -8 if is_wrong and getattr(torch.backends.cuda.matmul, REDUCTION) else None
        return (a[..., :k, None].double() * b[..., None, :k, :].double()).sum(-2)

    def addmm(bias, a, b, beta=1, alpha=1):
        return (beta * bias.double() + alpha * product(a, b)).to(a.dtype)

    kernels = {
        "mm": lambda a, b: product(a, b).to(a.dtype),
        "mm.out": lambda a, b, out: out.copy_(product(a, b)),
        "addmm": addmm,
        "addmm_": lambda bias, *others, **scalars: bias.copy_(addmm(bias, *others, **scalars)),
        "addmm.out": lambda *tensors, out, **scalars: out.copy_(addmm(*tensors, **scalars)),
        "baddbmm": addmm,
        "bmm": lambda a, b: product(a, b).to(a.dtype),
        "bmm.out": lambda a, b, out: out.copy_(product(a, b)),
    }
    made, finds_fault = [], end_of_k.Probe.finds_fault
    monkeypatch.setattr(
        end_of_k, "is_suspect", lambda problem, device: faults.may_drop_end_of_k(problem, 132)
    )
    monkeypatch.setattr(end_of_k, "is_exposed", lambda device: True)
    monkeypatch.setattr(end_of_k, "torch_has_the_fault", lambda: True)
    monkeypatch.setattr(end_of_k.Probe, "finds_fault", lambda *given: made.append(1) or finds_fault(*given))
    monkeypatch.setattr(route_torch, "BACKEND", "CPU")
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        yield made


pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


def operands(k=WRONG_K):
    return [integers(*shape, dtype=torch.bfloat16, top=1) for shape in [(M, k), (N, k), (N,)]]


def test_every_k_that_was_seen_to_fail_is_suspect_and_those_of_large_models_are_not():
    def suspect(shape):
        return faults.may_drop_end_of_k(problem(shape), 132)

    assert all(suspect((16, 256, k)) for k in (11528, 12104, 12680, 12808, 13448, 14088, 14792, 15368, 16136))
    assert all(map(suspect, ["128x128x13256", "64x512x8200", "8x1024x12296"]))
    assert not any(
        map(suspect, ["1x4096x4096", "1x4096x14336", "32x4096x11008", "100x768x3072", "4096x4096x11528"])
    )
    assert [faults.END_OF_K.applies(each, (9, 0)) for each in (120602, 130403, 130800)] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("view", VIEWS)
def test_views(probes, cpu_dispatcher, view):
    tensors = VIEWS[view](*operands())
    for _ in range(3):
        assert torch.equal(cpu_dispatcher.linear(*tensors), exact_linear(*tensors))


def test_functions_layers_gradients_autocast_and_compile(probes, cpu_dispatcher):
    x, weight, bias = operands()
    expected, layer = exact_linear(x, weight, bias), nn.Linear(WRONG_K, N)
    assert not torch.equal(F.linear(x, weight, bias), expected)
    layer.weight.data, layer.bias.data = weight.float(), bias.float()
    lt_tuner.accelerate(layer)
    for _ in range(3):
        assert torch.equal(cpu_dispatcher.matmul(x, weight.T), exact_linear(x, weight))
        assert torch.equal(cpu_dispatcher.linear(x, weight, bias, out=torch.empty_like(expected)), expected)
        assert torch.equal(layer(x.float()), exact_linear(x.float(), weight, bias))
        with torch.autocast("cpu", torch.bfloat16):
            result = layer(x.float())
        assert torch.equal(result, expected)
    result.sum().backward()
    assert torch.equal(layer.weight.grad[0], x.float().sum(0))
    assert torch.equal(torch.compile(cpu_dispatcher.linear, backend="eager")(x, weight, bias), expected)


def test_route_torch(probes, cpu_dispatcher):
    x, weight, bias = operands()
    product, expected = exact_linear(x, weight), exact_linear(x, weight, bias)
    with lt_tuner.route_torch():
        for _ in range(3):
            assert torch.equal(F.linear(x, weight.requires_grad_(), bias), expected)
            assert torch.equal(torch.mm(x, weight.detach().T, out=torch.empty_like(product)), product)
        cpu_dispatcher.configure(strict=True)  # which these are no concern of
        assert torch.equal(torch.addmm(bias, x, weight.T, beta=0, alpha=-1), -product)
        assert torch.equal(bias.repeat(M, 1).addmm_(x, weight.T), expected)
        assert torch.equal(torch.baddbmm(bias, x[None], weight.T[None])[0], expected)


@pytest.mark.parametrize("k", [WRONG_K, RIGHT_K])
def test_a_layer_under_route_torch(probes, cpu_dispatcher, k):
    x, weight, bias = operands(k)
    layer = torch.nn.Linear(k, N, dtype=torch.bfloat16).requires_grad_(False)
    layer.load_state_dict({"weight": weight, "bias": bias})
    with lt_tuner.route_torch():
        assert all(torch.equal(layer(x), exact_linear(x, weight, bias)) for _ in range(4))
    assert cpu_dispatcher.stats()["reasons"] == {Miss.FLOAT64 if k == WRONG_K else Miss.NO_RECORD: 4}


def test_one_probe_for_a_suspect_shape_and_torch_keeps_what_it_gets_right(probes, cpu_dispatcher):
    for k, count, reason in [
        (512, 0, Miss.NO_RECORD),
        (RIGHT_K, 1, Miss.NO_RECORD),
        (WRONG_K, 2, Miss.FLOAT64),
    ]:
        for _ in range(4):
            cpu_dispatcher.linear(*operands(k))
        assert (len(probes), cpu_dispatcher.stats(reset=True)["reasons"]) == (count, {reason: 4})


def test_a_change_of_torchs_settings_brings_a_new_probe(probes, cpu_dispatcher):
    tensors = operands()
    for allowed, reason in [(False, Miss.NO_RECORD), (True, Miss.FLOAT64)]:
        setattr(torch.backends.cuda.matmul, REDUCTION, allowed)
        for _ in range(3):
            assert torch.equal(cpu_dispatcher.linear(*tensors), exact_linear(*tensors))
        assert cpu_dispatcher.stats(reset=True)["reasons"] == {reason: 3}


def test_torch_is_not_trusted_until_a_probe_has_run(probes, cpu_dispatcher):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(end_of_k, "_ones", no_memory)
        cpu_dispatcher.linear(*operands(RIGHT_K))
    cpu_dispatcher.linear(*operands(RIGHT_K))
    assert cpu_dispatcher.stats()["reasons"] == {Miss.FLOAT64: 1, Miss.NO_RECORD: 1}


@pytest.mark.parametrize("door", DOORS)
def test_products_that_stay_with_inductor(probes, door):
    function, tensors = DOORS[door], operands()
    expected = function(*(each.double() for each in tensors)).bfloat16()
    assert not torch.equal(function(*tensors), expected)
    graph = make_fx(function, tracing_mode="symbolic" if "batch" in door else "fake")(*tensors)
    guard_products(graph.graph)
    graph.recompile()
    assert torch.equal(graph(*tensors), expected)


def test_products_that_cannot_meet_the_bug_stay_as_they_are(probes):
    graph = make_fx(DOORS["einsum"], tracing_mode="fake")(*operands(512)).graph
    before = [node.target for node in graph.nodes]
    guard_products(graph)
    assert [node.target for node in graph.nodes] == before


@pytest.mark.parametrize("shape", [(WRONG_K, N, 16), (M, WRONG_K, 16), (1, WRONG_K, 16), (M, N, WRONG_K)])
@pytest.mark.parametrize("way", ["eager", "compiled", "dynamic", "grouped"])
def test_gradients(probes, cpu_dispatcher, way, shape):
    def grouped(x, weight):
        return cpu_dispatcher.grouped_matmul(x, padded(weight).T[None], torch.tensor([len(x)]))

    torch.compiler.reset()
    function = {"eager": cpu_dispatcher.linear, "grouped": grouped}.get(way) or torch.compile(
        cpu_dispatcher.linear, backend="aot_eager", dynamic=way == "dynamic"
    )
    expected, theirs = (with_gradients(F.linear, shape, dtype) for dtype in (torch.float64, torch.bfloat16))
    assert not all(map(torch.equal, theirs, expected))
    for _ in range(3):
        assert all(map(torch.equal, with_gradients(function, shape), expected))


def test_a_shape_whose_gradients_are_wrong_keeps_torch_for_inference(probes, cpu_dispatcher):
    x, weight = integers(WRONG_K, 16, dtype=torch.bfloat16), integers(N, 16, dtype=torch.bfloat16)
    for wanted, reason in [(False, Miss.NO_RECORD), (True, Miss.FLOAT64), (False, Miss.NO_RECORD)]:
        with torch.set_grad_enabled(wanted):
            for _ in range(3):
                cpu_dispatcher.linear(x, weight.requires_grad_())
        assert cpu_dispatcher.stats(reset=True)["reasons"] == {reason: 3}


def test_the_fallback_of_experts(probes, cpu_dispatcher):
    x, weight, _ = operands()
    gate_up, down = (
        torch.cat([torch.zeros_like(weight), weight])[None],
        torch.eye(WRONG_K, N).bfloat16()[None],
    )
    x[:, 0], gate_up[0, :N, 0] = 1, 128  # SiLU leaves 128 as it is
    result = cpu_dispatcher.experts(
        x, padded(gate_up), down, torch.zeros(M, 1).long(), torch.ones(M, 1) / 128
    )
    assert torch.equal(result[:, :N], exact_linear(x, weight))


def test_route_torch_outlasts_a_change_of_torchs_python_kernels(probes, cpu_dispatcher, monkeypatch):
    """As `torch.backends.python_native` does, each of these calls the kernel that it found in its place."""

    def override():
        below, library = torch.library.get_kernel("aten::bmm", "CPU"), torch.library.Library("aten", "IMPL")
        library.impl("bmm", below.call_boxed, "CPU", with_keyset=True, allow_override=True)
        return library

    monkeypatch.setattr(route_torch, "python_native_operators", lambda: {"bmm"})
    (x, weight, _), library = operands(), override()
    with lt_tuner.route_torch():
        library._destroy()
        library = override()
        assert torch.equal(torch.bmm(x[None], weight.T[None])[0], exact_linear(x, weight))
        assert torch.bmm(x[None].to("meta"), weight.T[None].to("meta")).shape == (1, M, N)
    assert torch.equal(torch.bmm(x[None].float(), weight.T[None].float())[0], exact_linear(x.float(), weight))
    library._destroy()


def test_the_gates_see_the_last_term_of_a_very_long_k():
    tuned, operation = problem("1x1x400000", dtype="bf16"), OPERATIONS["matmul"]

    def without_the_last(out, operands, workspace):
        out.copy_(operands["a"][..., :-1].double() @ operands["b"][:, :-1].double())

    verifier = Verifier(tuned, operation, torch.device("cpu"))
    (gate,) = (each for each in verifier.gates if each.name == "end_of_k")
    assert verifier.check(Plan(without_the_last, "faulty"), gate)


def test_rows_2_gib_apart_reach_neither_a_plan_nor_torchs_product():
    hidden, weight = torch.empty(4, 2**17, 8192, dtype=torch.bfloat16, device="meta"), torch.empty(8, 8192)
    for view in (hidden[:, -1], hidden[:, -1:]):
        assert has_far_rows(view, weight.T)
        assert not geometry_of(view, weight, transposes=True).row_strides
    assert not any(has_far_rows(view, weight.T) for view in (hidden, hidden[:1, -1], hidden[0, ::2]))
