"""fp32 products on tensor cores are as right as SGEMM's, and reach unchanged programs."""

import pytest
import torch
import torch.nn.functional as F

import lt_tuner
from lt_tuner.adapters.pytorch import tf32
from lt_tuner.cuda.device import card
from lt_tuner.dispatcher import routes
from lt_tuner.kernels.planes import launch as planes
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.matmul import precision
from tests.gpu.pinning import GPU, needs_hopper
from tests.gpu.test_kernels import rejections
from tests.helpers import problem
from tests.kernel_cases import PLANES, some_configs

pytestmark = needs_hopper
M, N, K = 1500, 1100, 1030
SOLVER = OPERATIONS["matmul"].solvers["planes"]
LARGEST = torch.finfo().max


def normal(*shape):
    return torch.randn(shape, device=GPU)


def spread(*shape, powers=12):
    return normal(*shape) * 10 ** (powers * (2 * torch.rand(shape, device=GPU) - 1))


def ours(dispatcher, a, b, **options):
    result = dispatcher.matmul(a, b, **options)
    assert dispatcher.stats(reset=True)["defaults"] == 1
    return result


@pytest.mark.parametrize("tuned", PLANES, ids=str)
def test_configs_pass_every_gate_and_so_does_sgemm(tuned):
    assert rejections("planes", tuned, some_configs("planes", tuned, card(0), 3)) == []
    assert rejections("torch", tuned, [{}]) == []


@pytest.mark.parametrize("swapped", [0, 1])
@pytest.mark.parametrize(
    ("dtype", "layout", "batch"), [("fp32", "nt", 1), ("fp32", "tn", 1), ("fp16x3", "nn", 5)]
)
def test_a_large_product_goes_in_pieces_of_bounded_scratch(monkeypatch, swapped, dtype, layout, batch):
    monkeypatch.setattr(planes, "WORKSPACE_LIMIT", 2**19)
    tuned = problem("700x900x264", dtype=dtype, layout=layout, batch=batch, epilogue="bias")
    config = {"kernel": planes.FILE, "planes": 2 if dtype == "fp16x3" else 3, "swapped": swapped, "width": 64}
    assert SOLVER.build(tuned, config, GPU).workspace_bytes <= 2**19
    assert rejections("planes", tuned, [config]) == []


@pytest.mark.parametrize(("fusion", "swapped"), [("304+304+304", 0), ("residual", 0), ("residual", 1)])
def test_a_fused_product_goes_in_pieces_too(monkeypatch, fusion, swapped):
    monkeypatch.setattr(planes, "WORKSPACE_LIMIT", 2**19)
    tuned = problem("700x912x264", op="fused_linear", dtype="fp32", fusion=fusion, epilogue="bias")
    config = {"kernel": planes.FILE, "planes": 3, "swapped": swapped, "width": 64}
    assert SOLVER.build(tuned, config, GPU).workspace_bytes <= 2**19
    assert rejections("planes", tuned, [config]) == []


def test_a_narrow_product_under_fp16x3_takes_three_planes(dispatcher):
    x, weight = normal(96, 4096), normal(8192, 4096)
    assert torch.equal(ours(dispatcher, x, weight.T, precision="fp16x3"), ours(dispatcher, x, weight.T))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: (normal(M, K), normal(K, N)),
        lambda: (torch.rand(M, 32768, device=GPU), torch.rand(32768, N, device=GPU)),
        lambda: (spread(M, K), spread(K, N)),
        lambda: (normal(M, K) * 1e-41, normal(K, N) * 1e20),
        lambda: (normal(M, K) * 1e36, normal(K, N) * 1e-36),
        lambda: (normal(M, K) * 1e17, normal(K, N) * 1e17),
        lambda: (normal(M, K).relu() * 1e-38, normal(K, N)),
    ],
    ids=["normal", "positive", "spread", "subnormal", "large operand", "large result", "zeros"],
)
def test_no_element_is_further_off_than_sgemms_worst(dispatcher, draw):
    a, b = draw()
    exact, size = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    own, sgemm = (((each - exact).abs() / size).max() for each in (ours(dispatcher, a, b), a @ b))
    assert own <= min(1.5 * sgemm, a.shape[1] * 2.0**-24)


def test_identity_returns_every_float_exactly(dispatcher):
    a = (
        torch.randint(0x7F800000, (M, K), dtype=torch.int32, device=GPU).view(torch.float32)
        * normal(M, K).sign()
    )
    a[:, 0], a[:, 1] = LARGEST, 2.0**-149
    identity = torch.eye(K, device=GPU)
    assert torch.equal(ours(dispatcher, a, identity), a)
    assert torch.equal(ours(dispatcher, identity, a.T), a.T)


@pytest.mark.parametrize("options", [{}, {"precision": "fp16x3"}], ids=str)
def test_inf_and_nan_fall_where_sgemm_puts_them(dispatcher, options):
    a, b = normal(M, K), normal(K, N)
    a[3, 5], a[200, 7], a[201, K - 1], a[900, :2] = torch.inf, -torch.inf, torch.nan, torch.inf
    b[5, 10], b[9, 300], b[K - 1, N - 1] = 0, torch.inf, torch.nan
    a[1000], b[:, 500] = a[1000].abs() * 1e37, b[:, 500].abs() * 1e3
    b[:, 501:] *= 1e-3
    b[:, :500] *= 1e-3
    result, expected = ours(dispatcher, a, b, **options), a @ b
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert kind(expected).any()
        assert torch.equal(kind(result), kind(expected))


def test_fp16x3_is_as_near_on_rows_of_any_size_and_is_only_by_choice(dispatcher, monkeypatch):
    a, b = normal(M, K) * spread(M, 1, powers=15), normal(K, N) * spread(1, N, powers=15)
    exact, size = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    chosen, usual = ours(dispatcher, a, b, precision="fp16x3"), ours(dispatcher, a, b)
    assert (((chosen - exact).abs() - 2.0**-149) / size).max() < 2.0**-22
    assert not torch.equal(chosen, usual)
    monkeypatch.setattr(precision, "_configured", None)
    dispatcher.configure(precision="fp16x3")
    with lt_tuner.route_torch():
        routed = a @ b
    dispatcher.configure(precision="fp32")
    assert torch.equal(routed, chosen)
    assert torch.equal(dispatcher.matmul(a, b), usual)


def test_tf32_and_match_torch_keep_torchs_bits(dispatcher, tune):
    x, weight = normal(1280, 1056), normal(1120, 1056)
    tune(problem("1280x1120x1056", dtype="fp32", layout="nt"), match_torch=True)
    assert torch.equal(dispatcher.linear(x, weight), F.linear(x, weight))
    with tf32(True):
        assert torch.equal(dispatcher.linear(x, weight, precision="fp16x3"), F.linear(x, weight))


def test_a_search_tries_it_and_takes_the_gates_for_fp32(tune):
    record = tune(problem("2048x1536x768", dtype="fp32", layout="nt", epilogue="bias"), budget_s=1.0)
    assert "planes" in record.effort.solvers
    assert record.torch.verdict == "right"
    assert {"one_hot_a", "one_hot_b", "positive"} <= set(record.gates)


def test_every_entry_reaches_it_and_sees_changed_weights(dispatcher, compiled):
    layer, x = torch.nn.Linear(1024, 1536, device=GPU), normal(4, 500, 1024)
    expected = lambda: dispatcher.linear(x, layer.weight, layer.bias)  # noqa: E731
    assert not torch.equal(expected(), layer(x))
    with lt_tuner.route_torch():
        assert torch.equal(layer(x), expected())
        assert torch.equal(F.linear(x, layer.weight, layer.bias), expected())
    assert torch.equal(compiled(layer)(x), expected())
    lt_tuner.accelerate(model := torch.nn.Sequential(layer))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    layer.weight.data.neg_()
    graph.replay()
    assert torch.equal(result, expected())


def test_gradients_under_route_torch_are_right(dispatcher):
    a, b, above = normal(M, K).requires_grad_(), normal(K, N).requires_grad_(), normal(M, N)
    with lt_tuner.route_torch():
        (a @ b).backward(above)
    assert dispatcher.stats()["defaults"] >= 2
    for found, exact in ((a.grad, above.double() @ b.double().T), (b.grad, a.double().T @ above.double())):
        assert (found - exact).norm() < 5e-7 * exact.norm()


def test_with_no_room_for_scratch_torch_runs(dispatcher, monkeypatch):
    a, b = normal(M, K), normal(K, N)
    allocate = routes.allocate
    monkeypatch.setattr(routes, "allocate", lambda _, stream: allocate(2**42, stream))
    for _ in range(3):
        assert torch.equal(dispatcher.matmul(a, b), a @ b)
    assert dispatcher.stats()["reasons"] == {"no memory for scratch": 3}
