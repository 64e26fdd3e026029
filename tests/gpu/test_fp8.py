"""The FP8 products through the dispatcher, and their hazards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lt_tuner import LtTunerWarning
from lt_tuner.cuda.device import card
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems.rules import over_range
from lt_tuner.solvers.cublaslt.product import WORKSPACE_LIMIT
from tests.fp8_data import E4M3, MODES, dequantised, linear_case, quantised
from tests.gpu.pinning import GPU, configs, needs_hopper, pin
from tests.gpu.test_kernels import as_ampere, rejections  # noqa: F401 (a fixture)
from tests.helpers import exact_linear, integers, offset, padded, problem
from tests.kernel_cases import FP8_OPERANDS
from tests.scaled import scaled_case

# So no test here computes in float64 unless it says so.
pytestmark = pytest.mark.filterwarnings("error::lt_tuner.LtTunerWarning")

CUBLASLT = OPERATIONS["scaled_matmul"].solvers["cublaslt"]
EVERY_MODE = pytest.mark.parametrize("mode", MODES)
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
# The skinny kernel, cuBLASLt, and the tiled kernel.
PATHS = pytest.mark.parametrize(("m", "quantize_x"), [(4, True), (70, True), (70, False)])
NARROW_SCALES = [torch.bfloat16, torch.float16, torch.float8_e8m0fnu]


def never_reached_torch(dispatcher):
    stats = dispatcher.stats()
    return stats["defaults"] == stats["misses"] and stats["defaults"] + stats["hits"] > 0


@needs_hopper
@pytest.mark.parametrize("tuned", FP8_OPERANDS, ids=str)
def test_cublaslt_passes_every_gate_on_operands_that_we_write(tuned):
    assert rejections("cublaslt", tuned, [next(configs(tuned))]) == []


@needs_hopper
@pytest.mark.parametrize("mode", [*MODES, "1x128"])
@pytest.mark.parametrize(
    ("shape", "epilogue", "tile"),
    [
        ("36x1000x8208", "bias", "16x64"),
        ("100x2104x656", None, "32x64"),
        ("132x2104x1040", "bias_relu", "64x64"),
        ("188x4104x400", None, "128x64"),
    ],
)
def test_cublaslts_untuned_plan_fills_the_card_and_passes_every_gate(mode, shape, epilogue, tile):
    untuned = problem(shape, dtype="fp8", scale_mode=mode, epilogue=epilogue)
    config = CUBLASLT.default(untuned, GPU)
    assert rejections("cublaslt", untuned, [config]) == []
    if card(0).sm_count == 132 and not epilogue and mode != "1x128":  # which has fewer tiles
        assert f"tile {tile}" in CUBLASLT.build(untuned, config, GPU).summary


@EVERY_MODE
@pytest.mark.parametrize(("n", "k"), [(576, 640), (131, 1040)])
def test_any_m_is_exact_untuned(dispatcher, mode, n, k):
    for m in (1, 2, 3, 7, 16, 31, 33, 64, 65, 66, 67, 301):
        case = linear_case(m, n, k, mode, GPU, has_bias=m % 2 == 1)
        for _ in range(3):  # the third takes the fast path
            result = dispatcher.fp8_linear(*case.tensors)
            assert torch.equal(result, case.expected), m
            assert result.is_contiguous()
    assert never_reached_torch(dispatcher)


@pytest.mark.parametrize("mode", [*MODES, "1x128"])
def test_scaled_matmul_takes_any_m_untuned(dispatcher, mode):
    for m in (1, 2, 3, 7, 33, 64, 67):
        case = scaled_case(m, 576, 640, mode, GPU)
        assert torch.equal(dispatcher.scaled_matmul(*case.tensors), case.exact.bfloat16()), m
    assert never_reached_torch(dispatcher)


@pytest.mark.parametrize("m", [1, 7, 66])
def test_1001_blocks_along_k(dispatcher, m):
    linear, scaled = (make(m, 576, 128_128, "128x128", GPU) for make in (linear_case, scaled_case))
    assert torch.equal(dispatcher.fp8_linear(*linear.tensors), linear.expected)
    assert torch.equal(dispatcher.scaled_matmul(*scaled.tensors), scaled.exact.bfloat16())
    assert never_reached_torch(dispatcher)


@PATHS
@EVERY_MODE
def test_scales_may_be_narrow_or_strided(dispatcher, m, quantize_x, mode):
    (x, weight, scale), expected = linear_case(m, 576, 896, mode, GPU)
    strided = torch.stack([scale, scale + 1], -1)[..., 0]
    for each in (*map(scale.to, NARROW_SCALES), strided, scale.t().contiguous().t()):
        assert torch.equal(dispatcher.fp8_linear(x, weight, each, quantize_x=quantize_x), expected)
    assert never_reached_torch(dispatcher)


@pytest.mark.parametrize(("m", "n"), [(3, 576), (67, 576), (68, 576), (67, 131)])
@pytest.mark.parametrize("mode", [*MODES, "1x128"])
def test_scaled_matmul_reads_scales_as_they_are(dispatcher, m, n, mode):
    (a, b, scale_a, scale_b), exact = scaled_case(m, n, 896, mode, GPU)
    others = [(scale_a.to(dtype), scale_b.to(dtype)) for dtype in NARROW_SCALES]
    for scales in (*others, (scale_a.contiguous(), scale_b.contiguous())):
        assert torch.equal(dispatcher.scaled_matmul(a, b, *scales), exact.bfloat16())
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        dispatcher.scaled_matmul(a, b, *scales)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before <= 2, "output and workspace"
    assert never_reached_torch(dispatcher)


@pytest.mark.parametrize("m", [3, 67])
def test_one_scale_goes_with_row_scales(dispatcher, m):
    a, b, scale_a, scale_b = scaled_case(m, 272, 512, "row", GPU).tensors
    one = torch.tensor(0.5, device=GPU)
    for left, right in ((one, scale_b), (scale_a, one)):
        expected = (a.double() * left) @ (b.double() * right)
        assert torch.equal(dispatcher.scaled_matmul(a, b, left, right), expected.bfloat16())
    assert never_reached_torch(dispatcher)


@pytest.mark.parametrize("m", [3, 67])
def test_what_cublaslt_refuses_still_needs_no_float64(dispatcher, m):
    e5m2 = scaled_case(m, 64, 256, "row", GPU, (torch.float8_e5m2,) * 2)
    assert torch.equal(dispatcher.scaled_matmul(*e5m2.tensors), e5m2.exact.bfloat16())
    (a, b, *scales), exact = scaled_case(m, 131, 200, "128x128", GPU)
    assert torch.equal(dispatcher.scaled_matmul(a, b.contiguous(), *scales), exact.bfloat16())
    bias, out = torch.rand(131, device=GPU), torch.empty(m, 131, dtype=torch.bfloat16, device=GPU)
    dispatcher.scaled_matmul(a, b, *scales, bias=bias, activation="relu", out=out)
    assert torch.equal(out, (exact.float() + bias).relu().bfloat16())
    assert never_reached_torch(dispatcher)


def test_float64_comes_with_a_warning(dispatcher):
    a, b, scale_a, scale_b = scaled_case(4, 32, 64, "row", GPU).tensors
    with pytest.warns(LtTunerWarning, match="float64"):
        dispatcher.scaled_matmul(a, b, scale_a.requires_grad_(), scale_b).sum().backward()
    assert scale_a.grad is not None


@PATHS
@EVERY_MODE
@HALVES
def test_zeros_an_outlier_and_nan_stay_in_their_rows(dispatcher, m, quantize_x, mode, dtype):
    (x, weight, scale), _ = linear_case(m, 576, 640, mode, GPU, dtype)
    x[0], x[1, 300], x[2] = 0, 1e4, torch.nan
    expected = exact_linear(x, dequantised(weight, scale))
    result = dispatcher.fp8_linear(x, weight, scale, quantize_x=quantize_x)
    assert not result[0].any()
    assert (result[1].double() - expected[1]).norm() < 0.01 * expected[1].double().norm()
    assert result[2].isnan().all()
    assert torch.equal(result[3:], expected[3:])


def check_every_byte(dispatcher, m, dtype):
    codes = ((torch.arange(256, device=GPU)[:, None] + 3 * torch.arange(128, device=GPU)) % 256).byte()
    finite = codes.masked_fill(codes % 128 == 127, 0).view(E4M3)
    one = torch.ones((), device=GPU)
    for x in torch.eye(128, dtype=dtype, device=GPU).split(m):
        assert torch.equal(dispatcher.fp8_linear(x, finite, one, quantize_x=False), exact_linear(x, finite))
    result = dispatcher.fp8_linear(x, codes.view(E4M3), one, quantize_x=False)
    assert torch.equal(result[0].isnan(), (codes % 128 == 127).any(1))


@HALVES
@pytest.mark.parametrize("m", [16, 64])
def test_every_byte_lands_in_its_place_and_nan_is_kept(dispatcher, m, dtype):
    check_every_byte(dispatcher, m, dtype)


@HALVES
@pytest.mark.usefixtures("as_ampere")
def test_older_cards_decode_every_byte(dispatcher, monkeypatch, dtype):
    monkeypatch.setattr("lt_tuner.kernels.skinny.schedule.has_clusters", lambda gpu: False)
    check_every_byte(dispatcher, 16, dtype)


@needs_hopper
@EVERY_MODE
@HALVES
def test_both_precisions_are_as_documented(dispatcher, mode, dtype):
    (_, _, scale), _ = linear_case(1, 576, 2048, mode, GPU)
    x, scale = torch.randn(100, 2048, device=GPU).to(dtype), scale * (torch.rand_like(scale) + 1) / 512
    weight = (100 * torch.randn(576, 2048, device=GPU)).clamp(-448, 448).to(E4M3)
    weights, rounding = dequantised(weight, scale), torch.finfo(dtype).eps / 2

    def error(result, factor):
        exact = factor.double() @ weights.T
        return (result - exact).norm() / exact.norm()

    assert error(dispatcher.fp8_linear(x, weight, scale, quantize_x=False), x) < rounding
    assert error(dispatcher.fp8_linear(x[:16], weight, scale), x[:16]) < rounding
    result = dispatcher.fp8_linear(x, weight, scale)
    assert error(result, quantised(x, 128 if mode == "128x128" else 2048)) < rounding + 2**-11
    assert 0.02 < error(result, x) < 0.03


@PATHS
def test_each_tensor_may_be_a_view_and_nothing_is_stored_outside_the_output(dispatcher, m, quantize_x):
    tensors, expected = linear_case(m, 264, 384, "128x128", GPU, has_bias=True)
    for view in (offset, padded):
        for at, tensor in enumerate(tensors):
            given = [*tensors[:at], view(tensor), *tensors[at + 1 :]]
            assert torch.equal(dispatcher.fp8_linear(*given, quantize_x=quantize_x), expected)
    memory = torch.full((m + 16, 264), 7, dtype=torch.bfloat16, device=GPU)
    dispatcher.fp8_linear(*tensors, quantize_x=quantize_x, out=memory[8:-8])
    assert torch.equal(memory[8:-8], expected)
    assert (torch.cat([memory[:8], memory[-8:]]) == 7).all()
    assert never_reached_torch(dispatcher)


@pytest.mark.parametrize("quantize_x", [True, False])
def test_scratch_memory_is_a_quantised_x_and_the_workspace(dispatcher, quantize_x):
    m, n, k = 4099, 256, 14336
    tensors, expected = linear_case(m, n, k, "128x128", GPU)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = dispatcher.fp8_linear(*tensors, quantize_x=quantize_x)
    assert torch.cuda.max_memory_allocated() - before < result.nbytes + m * k * 33 // 32 + WORKSPACE_LIMIT
    assert torch.equal(result, expected)
    del result
    assert torch.cuda.memory_allocated() == before


@PATHS
def test_each_product_waits_for_the_last(dispatcher, m, quantize_x):
    """Each copies its input one column along. Its weights are the output of another."""
    shift, one = torch.eye(1024, device=GPU).roll(1, 0).to(E4M3), torch.ones(8, 8, device=GPU)
    x = first = 7 * integers(m, 1024, dtype=torch.bfloat16, device=GPU, top=1)
    weight, scale = torch.empty_like(shift), torch.empty_like(one)
    dispatcher.fp8_linear(x, shift, one, quantize_x=quantize_x)
    torch.cuda._sleep(50_000_000)  # so that all are queued before any runs
    for turn in range(50):
        weight.copy_(shift), scale.fill_(2.0 if turn % 2 else 0.5)
        for _ in range(2):
            x = dispatcher.fp8_linear(x, weight, scale, quantize_x=quantize_x)
    assert torch.equal(x, first.roll(100, 1))


def test_first_calls_inside_graphs_and_threads_share_no_scratch(dispatcher):
    cases = [linear_case(m, 384, 1152, "128x128", GPU) for m in (5, 77, 77, 130)]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in cases], []
    for case, graph in zip(cases, graphs, strict=True):
        with torch.cuda.graph(graph):
            outs.append(dispatcher.fp8_linear(*case.tensors))
    torch.cuda.synchronize()

    def is_right(case, graph, out):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                graph.replay()
                result = dispatcher.fp8_linear(*case.tensors)
            return torch.equal(out, case.expected) and torch.equal(result, case.expected)

    with ThreadPoolExecutor(len(cases)) as pool:
        assert all(pool.map(is_right, cases, graphs, outs))


@needs_hopper
@pytest.mark.parametrize(
    ("op", "solver"), [("fp8_linear", "cublaslt"), ("fp8_linear", "fp8"), ("w8a16_linear", "fp8")]
)
def test_either_solvers_record_is_a_hit(tune, dispatcher, cache, op, solver):
    tuned = problem("22x528x640", op=op, dtype="bf16", scale_mode="128x128", epilogue="bias")
    pin(cache, record := tune(tuned), solver)
    assert (record.torch.verdict, record.gates[0]) == ("unavailable", "exact")
    tensors, expected = linear_case(22, 528, 640, "128x128", GPU, has_bias=True)
    assert torch.equal(dispatcher.fp8_linear(*tensors, quantize_x=op == "fp8_linear"), expected)
    assert dispatcher.stats()["hits"] == 1


@needs_hopper
@pytest.mark.parametrize("mode", ["128x128", "1x128"])
def test_a_range_of_m_with_block_scales(search, dispatcher, mode):
    outcome = search(problem("35-62x304x512", scale_mode=mode))
    assert outcome.status == "tuned", outcome.failure
    assert "torch" not in {record.solver for record in outcome.records}, "it takes only every fourth M"
    for m in range(35, 63):
        case = scaled_case(m, 304, 512, mode, GPU)
        assert torch.equal(dispatcher.scaled_matmul(*case.tensors), case.exact.bfloat16())
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (28, 0)


@needs_hopper
def test_a_batch_invariant_range_of_fp8_linear(search, dispatcher):
    tuned = problem("270x256x512", op="fp8_linear", dtype="bf16", scale_mode="128x128")
    outcome = search(over_range(tuned, 250, batch_invariant=True))
    assert outcome.status == "tuned", outcome.failure
    (_, weight, scale), _ = linear_case(1, 256, 512, "128x128", GPU)
    x = torch.randn(270, 512, device=GPU).bfloat16()
    whole = dispatcher.fp8_linear(x, weight, scale)
    for m in range(250, 270):
        rows = torch.randperm(270, device=GPU)[:m]
        assert torch.equal(dispatcher.fp8_linear(x[rows], weight, scale), whole[rows])
    assert dispatcher.stats()["misses"] == 0
