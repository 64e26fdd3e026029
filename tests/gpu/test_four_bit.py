"""The 4-bit products through the dispatcher, and their hazards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lt_tuner import Q4KWeight, Q6KWeight, nvfp4
from lt_tuner.cuda.device import card
from lt_tuner.formats.table import format_of
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.quantized.cublaslt import plan_with_alpha
from lt_tuner.solvers.cublaslt.product import Product
from lt_tuner.solvers.cublaslt.space import AlgorithmSpace
from tests.four_bit_data import LINEARS, OPS, batch_last, case_of, nvfp4_matrix, q4k_blocks, q6k_blocks
from tests.gpu.pinning import GPU, needs_hopper, pin
from tests.helpers import exact_linear, integers, offset, padded, problem
from tests.kernel_cases import FOUR_BIT
from tests.nvfp4_data import decode

# One for each kernel.
TOKENS = pytest.mark.parametrize("m", [4, 40])
HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def ran_our_kernel(dispatcher):
    stats = dispatcher.stats()
    return stats["defaults"] == stats["misses"] and stats["defaults"] + stats["hits"] > 0


@pytest.mark.parametrize("tuned", FOUR_BIT, ids=str)
def test_untuned_calls_are_exact(dispatcher, tuned):
    case = case_of(tuned, GPU)
    for _ in range(3):  # the third takes the shortcut
        assert torch.equal(case.run(dispatcher), case.expected)
    assert ran_our_kernel(dispatcher)


@pytest.mark.parametrize("op", LINEARS)
@pytest.mark.parametrize("shape", [(777, 4096), (14000, 512), (40, 16384)], ids=str)
def test_every_small_count_of_tokens_is_exact(dispatcher, op, shape):
    for m in range(1, 35, 3):
        case = case_of(problem((m, *shape), op=op), GPU)
        assert torch.equal(case.run(dispatcher), case.expected)


@pytest.mark.parametrize("op", OPS)
@TOKENS
def test_nothing_is_stored_outside_the_output(dispatcher, op, m):
    case = case_of(problem((m, 1000, 256), op=op), GPU)
    memory = torch.full((m + 128, 1000), 7, dtype=torch.float16, device=GPU)
    case.run(dispatcher, out=memory[64 : 64 + m])
    assert torch.equal(memory[64 : 64 + m], case.expected)
    assert (memory[:64] == 7).all()
    assert (memory[64 + m :] == 7).all()


@HALVES
@pytest.mark.parametrize("m", [16, 64])
def test_every_byte_with_every_scale_lands_in_its_place(dispatcher, dtype, m):
    index = torch.arange(256 * 32, device=GPU)[:, None]
    codes = ((index % 32 * 8 + torch.arange(32, device=GPU)) % 256).byte()
    scales = ((index // 32 + torch.arange(4, device=GPU)) % 256).byte()
    for x in torch.eye(64, dtype=dtype, device=GPU).split(m):
        expected = (x.double() @ decode(codes, scales).T).to(dtype)
        torch.testing.assert_close(
            dispatcher.nvfp4_linear(x, codes, scales), expected, rtol=0, atol=0, equal_nan=True
        )


@HALVES
@TOKENS
@pytest.mark.parametrize(("scale", "size", "alpha"), [(2**-9, 2**-10, 2**12), (448, 2**12, 2**-20)])
def test_extreme_scales_neither_underflow_nor_overflow_before_alpha(dispatcher, dtype, m, scale, size, alpha):
    codes, _ = nvfp4_matrix(50, 512, device=GPU)
    scales = torch.full((50, 32), scale, device=GPU).to(torch.float8_e4m3fn)
    x = integers(m, 512, dtype=dtype, device=GPU) * size
    expected = exact_linear(x, decode(codes, scales) * alpha)
    assert torch.equal(dispatcher.nvfp4_linear(x, codes, scales, alpha=alpha), expected)
    squares = exact_linear(decode(codes, scales), decode(codes, scales) * (alpha / 16), dtype=torch.float16)
    assert torch.equal(dispatcher.nvfp4_matmul(codes, codes, scales, scales, alpha=alpha / 16), squares)


@TOKENS
@pytest.mark.parametrize("k", [80, 192])
def test_the_padding_of_scale_tiles_may_hold_anything(dispatcher, m, k):
    case = case_of(problem((m, 70, k), op="nvfp4_linear", scale_layout="tiled"), GPU)
    scales = case.arguments[2].view(torch.uint8)
    scales[scales == 0] = 0xFF
    assert torch.equal(case.run(dispatcher), case.expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@TOKENS
@pytest.mark.parametrize("d", [3.1e-7, 1.234e-3])
def test_q4k_with_real_scales_even_subnormal_ones(dispatcher, dtype, m, d):
    blocks, weights = q4k_blocks(96, 1024, d, 7.7 * d)
    x = torch.randn(m, 1024, device=GPU).to(dtype)
    expected = x.double() @ weights.to(GPU).T
    result = dispatcher.q4k_linear(x, Q4KWeight.from_blocks(blocks).to(GPU))
    assert (result - expected).norm() < (2**-8 if dtype == torch.bfloat16 else 2**-10.5) * expected.norm()


@HALVES
@TOKENS
@pytest.mark.parametrize("d", [1.5e-5, 1.234e-3])
def test_q6k_with_real_scales_even_subnormal_ones(dispatcher, dtype, m, d):
    blocks, weights = q6k_blocks(96, 1024, d)
    x = torch.randn(m, 1024, device=GPU).to(dtype)
    expected = x.double() @ weights.to(GPU).T
    result = dispatcher.q6k_linear(x, Q6KWeight.from_blocks(blocks.to(GPU)))
    assert (result - expected).norm() < (2**-8 if dtype == torch.bfloat16 else 2**-11) * expected.norm()


def test_fp32_tokens_keep_their_range_and_do_not_disturb_each_other(dispatcher):
    case = case_of(problem("7x40x512", op="q4k_linear", dtype="fp32"), GPU)
    sizes = torch.tensor([2.0**100, 2.0**17, 1, 2.0**-100, 0, torch.nan, 2.0**-120], device=GPU)[:, None]
    result = case.run(dispatcher, [case.arguments[0] * sizes, case.arguments[1]])
    torch.testing.assert_close(result, case.expected * sizes, rtol=0, atol=0, equal_nan=True)


def test_the_quantiser_runs_on_the_gpu():
    weights = torch.randn(256, 1024, device=GPU)
    assert (Q4KWeight.quantize(weights).dequantize() - weights).norm() < 0.08 * weights.norm()


def test_the_dual_product_meets_gpu_modes_tolerance_on_its_tensors_with_no_copy(dispatcher):
    values = [torch.randn(2, rows, 1024, device=GPU) / 4 for rows in (128, 256, 256)]
    matrices = [nvfp4.quantize(each, alpha=1)[:2] for each in values]
    given = [batch_last(*each) for each in matrices]
    views = [
        *(codes.permute(2, 0, 1) for codes, _ in given),
        *(scales.permute(5, 2, 4, 0, 1, 3) for _, scales in given),
    ]
    a, b1, b2 = (decode(*each) for each in matrices)
    expected = torch.nn.functional.silu(a @ b1.mT) * (a @ b2.mT)
    result = dispatcher.nvfp4_dual_gemm(*views, scale_layout="tiled")
    torch.testing.assert_close(result.double(), expected, rtol=1e-3, atol=1e-3)
    assert ran_our_kernel(dispatcher)


@pytest.mark.parametrize("op", OPS[-3:])
@TOKENS
def test_any_alphas_may_be_on_the_device(dispatcher, op, m):
    case = case_of(problem((m, 24, 64), op=op, epilogue="bias" if op == "nvfp4_linear" else None), GPU)
    alphas = {
        name: torch.tensor(value, device=GPU) for name, value in case.keywords.items() if "alpha" in name
    }
    for some in (alphas, *({name: alpha.double()} for name, alpha in alphas.items())):
        assert torch.equal(case.run(dispatcher, **some), case.expected)


@pytest.mark.parametrize("op", OPS)
@TOKENS
@pytest.mark.parametrize("view", [offset, padded])
def test_each_tensor_may_be_a_view(dispatcher, op, m, view):
    batch, epilogue = 2 if "nvfp4" in op else 1, "bias" if op.endswith("linear") else None
    case = case_of(problem((m, 24, 256), op=op, batch=batch, epilogue=epilogue), GPU)
    for at, tensor in enumerate(case.arguments):
        if isinstance(tensor, torch.Tensor):
            arguments = [*case.arguments[:at], view(tensor), *case.arguments[at + 1 :]]
            assert torch.equal(case.run(dispatcher, arguments), case.expected)
    assert torch.equal(case.run(dispatcher, out=view(torch.empty_like(case.expected))), case.expected)
    assert ran_our_kernel(dispatcher)


@pytest.mark.parametrize("op", OPS[-3:])
@TOKENS
def test_batches_may_be_skipped_or_shared(dispatcher, op, m):
    case = case_of(problem((m, 24, 128), op=op, batch=5), GPU)
    assert torch.equal(case.run(dispatcher, [each[::2] for each in case.arguments]), case.expected[::2])
    shared = [each[3].expand_as(each) for each in case.arguments]
    assert torch.equal(case.run(dispatcher, shared), case.expected[3].expand_as(case.expected))


@pytest.mark.parametrize(
    "tuned",
    [
        problem("1x3x64", op="nvfp4_linear", batch=70_000),
        problem("2x3x16", op="nvfp4_matmul", batch=70_000),
        problem("3x9x100032", op="nvfp4_linear"),
        problem("33x9x100096", op="q4k_linear"),
    ],
    ids=str,
)
def test_many_batches_and_a_long_k(dispatcher, tuned):
    case = case_of(tuned, GPU)
    assert torch.equal(case.run(dispatcher), case.expected)
    assert ran_our_kernel(dispatcher)


@pytest.mark.parametrize("op", OPS)
def test_nothing_outlives_a_call(dispatcher, op):
    case = case_of(problem("64x512x4096", op=op), GPU)
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        case.run(dispatcher)
    assert torch.cuda.memory_allocated() == before


@TOKENS
def test_each_product_waits_for_the_last(dispatcher, m):
    """Each copies its input one column along, through a permutation."""
    codes, scales, _ = nvfp4.quantize(torch.eye(2048, device=GPU).roll(1, 0) * 6, alpha=1)
    x = first = integers(m, 2048, device=GPU, top=100)
    torch.cuda._sleep(50_000_000)  # so that all are queued before any runs
    for _ in range(100):
        x = dispatcher.nvfp4_linear(x, codes, scales, alpha=1 / 6)
    assert torch.equal(x, first.roll(100, 1))


def test_threads_and_graphs_share_no_split_sums(dispatcher):
    cases = [case_of(problem("40x128x8192", op="nvfp4_dual_gemm"), GPU) for _ in range(4)]
    graphs, outs = [torch.cuda.CUDAGraph() for _ in cases], []
    for case, graph in zip(cases, graphs, strict=True):
        with torch.cuda.graph(graph):
            outs.append(case.run(dispatcher))
    torch.cuda.synchronize()

    def is_right(case, graph, out):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                graph.replay()
                result = case.run(dispatcher)
            return torch.equal(out, case.expected) and torch.equal(result, case.expected)

    with ThreadPoolExecutor(len(cases)) as pool:
        assert all(pool.map(is_right, cases, graphs, outs))


def test_gradients_do_not_vanish(dispatcher):
    blocks, weights = q4k_blocks(8, 256)
    x = torch.ones(1, 256, device=GPU, requires_grad=True)
    dispatcher.q4k_linear(x, Q4KWeight.from_blocks(blocks.to(GPU))).sum().backward()
    assert torch.equal(x.grad[0].double().cpu(), weights.sum(0))


@pytest.mark.parametrize("op", OPS)
def test_a_search_makes_the_next_call_a_hit(tune, dispatcher, op):
    tuned = problem("16x520x512", op=op)
    record, case = tune(tuned), case_of(tuned, GPU)
    assert (record.solver, record.torch.verdict, record.gates[0]) == (
        format_of(tuned).solver,
        "unavailable",
        "exact",
    )
    assert torch.equal(case.run(dispatcher), case.expected)
    assert dispatcher.stats()["hits"] == 1


@needs_hopper
@pytest.mark.parametrize("alpha", [0.25, None])
def test_cublaslt_takes_an_alpha_from_the_host_or_the_device(alpha):
    """The launch that its NVFP4 product uses, on the nearest product that Hopper has."""
    tuned = problem("64x128x256", dtype="fp8", out_dtype="fp16")
    config = AlgorithmSpace(Product(tuned, GPU, device_scalars=True)).first_picks()[0]
    plan = plan_with_alpha(tuned, config, GPU, alpha)
    a, b = (integers(rows, 256, dtype=torch.float8_e4m3fn, device=GPU) for rows in (64, 128))
    scalars = [torch.tensor(value, device=GPU) for value in (1.0, 1.0, 0.25)[: 2 if alpha else 3]]
    out = torch.full((64, 128), torch.nan, dtype=torch.float16, device=GPU)
    workspace = torch.full((plan.workspace_bytes + 1,), 0xFF, dtype=torch.uint8, device=GPU)
    operands = dict(zip(("a", "b", "scale_a", "scale_b", "alpha_b"), (a, b, *scalars), strict=False))
    plan.run(out, operands, workspace.data_ptr())
    assert torch.equal(out, exact_linear(a, b, dtype=torch.float16) * 0.25)


def test_cublaslts_nvfp4_product_competes_where_the_card_has_one(tune, dispatcher, cache):
    tuned = problem("256x256x512", op="nvfp4_matmul", batch=2, scale_layout="tiled")
    record, case = tune(tuned), case_of(tuned, GPU)
    assert set(record.effort.solvers) == set(OPERATIONS[tuned.op].solvers)
    if card(0).capability < (10, 0):
        assert "compute capability 10.0" in record.heuristic.detail
        return
    pin(cache, record)
    for alpha in (0.25, torch.tensor(0.25, device=GPU)):
        assert torch.equal(case.run(dispatcher, alpha=alpha), case.expected)
