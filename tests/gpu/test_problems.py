"""Every kind of problem is tuned, and then replayed through cuBLASLt and through torch."""

import pytest
import torch
import torch.nn.functional as F

import lt_tuner
from lt_tuner.adapters import pytorch
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems.problem import bias_dtype
from tests.gpu.pinning import GPU, needs_hopper, pin
from tests.helpers import exact_linear, integers, offset, problem
from tests.scaled import scaled_case

E4M3 = torch.float8_e4m3fn


@pytest.fixture
def missed_then_hit(tune, dispatcher, shared_cache):
    """Calls a function before its problem is tuned, and again on a cuBLASLt plan."""

    def run(tuned, call):
        missed = call()
        assert dispatcher.stats(reset=True)["problems"] == {tuned.key: 1}
        record = tune(tuned)
        assert record.torch.verdict != "wrong", record.torch.detail
        assert record.effort.tried > sum(record.effort.rejected.values())
        pin(shared_cache, record, config=record.config if record.solver == "cublaslt" else None)
        hits = [call() for _ in range(3)]  # the third takes the hot path
        assert dispatcher.stats(reset=True)["hits"] == 3
        assert all(hit.is_contiguous() for hit in hits)
        return missed, *hits

    return run


def check(results, exact, tuned):
    exact = {None: exact, "relu": exact.relu(), "gelu_tanh": F.gelu(exact, approximate="tanh")}[
        tuned.activation
    ]
    tolerance = 0.01 if tuned.activation == "gelu_tanh" else 0
    for result in results:
        torch.testing.assert_close(
            result, exact.to(TORCH_DTYPES[tuned.out_dtype]), rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *(("40x72x136", {"layout": layout}) for layout in ("nn", "nt", "tn", "tt")),
        *(("40x72x136", {"dtype": dtype}) for dtype in ("bf16", "fp32", "tf32", "int8")),
        ("4x72x136", {"dtype": "int8"}),
        ("33x51x77", {"layout": "nt"}),
        ("1x1x1", {}),
        ("64x1x512", {"dtype": "bf16"}),
        ("40x72x136", {"dtype": "bf16", "out_dtype": "fp32"}),
        ("40x72x136", {"batch": 5}),
        ("40x72x136", {"batch": 3, "layout": "tt", "out_dtype": "fp32"}),
    ],
    ids=str,
)
def test_matmul(missed_then_hit, dispatcher, shape, options):
    tuned = problem(shape, **options)
    specs = map(OPERATIONS["matmul"].operand_specs(tuned).get, "ab")
    a, b = (spec.conform(integers(*spec.shape, dtype=spec.dtype, device=GPU)).squeeze(0) for spec in specs)
    out_dtype = TORCH_DTYPES[tuned.out_dtype] if "out_dtype" in options else None
    with pytorch.tf32(tuned.dtype == "tf32"):
        results = missed_then_hit(tuned, lambda: dispatcher.matmul(a, b, out_dtype=out_dtype))
    check(results, a.double() @ b.double(), tuned)


@pytest.mark.parametrize(
    "options",
    [
        *({"epilogue": name} for name in ("bias", "relu", "gelu_tanh", "bias_relu", "bias_gelu_tanh")),
        {"epilogue": "bias_gelu_tanh", "dtype": "bf16"},
        {"epilogue": "bias_gelu_tanh", "dtype": "fp32"},
        {"epilogue": "bias", "out_dtype": "fp32"},
        {"epilogue": "bias_relu", "batch": 3},
    ],
    ids=str,
)
def test_linear(missed_then_hit, dispatcher, options):
    tuned = problem("24x80x144", layout="nt", **options)
    dtype, out_dtype = TORCH_DTYPES[tuned.dtype], TORCH_DTYPES[tuned.out_dtype]
    x, weight = (integers(tuned.batch, rows, 144, dtype=dtype, device=GPU).squeeze(0) for rows in (24, 80))
    bias = integers(80, dtype=dtype, device=GPU) if tuned.has_bias else None
    keywords = {"activation": tuned.activation, "out_dtype": out_dtype if "out_dtype" in options else None}
    results = missed_then_hit(tuned, lambda: dispatcher.linear(x, weight, bias, **keywords))
    check(results, exact_linear(x, weight, bias, torch.float64), tuned)


def run_scaled(missed_then_hit, dispatcher, shape, options):
    tuned = problem(shape, op="scaled_matmul", **options)
    dtypes = TORCH_DTYPES[tuned.dtype], TORCH_DTYPES[tuned.dtype_b]
    case = scaled_case(tuned.m, tuned.n, tuned.k, tuned.scale_mode, GPU, dtypes)
    bias = integers(tuned.n, dtype=TORCH_DTYPES[bias_dtype(tuned)], device=GPU) if tuned.has_bias else None
    exact = case.exact if bias is None else case.exact + bias

    def call(tensors=case.tensors):
        keywords = {"out_dtype": TORCH_DTYPES[tuned.out_dtype], "activation": tuned.activation}
        return dispatcher.scaled_matmul(*tensors, bias=bias, fast_accum=tuned.fast_accum, **keywords)

    a, b, scale_a, scale_b = case.tensors
    awkward = [
        (offset(a), offset(b), scale_a, scale_b),
        (a, b, offset(scale_a), offset(scale_b)),
        (a, b, scale_a.contiguous(), scale_b.contiguous()),
    ]
    check([*map(call, awkward), call((a, b.contiguous(), scale_a, scale_b))], exact, tuned)
    dispatcher.stats(reset=True)
    check([*missed_then_hit(tuned, call), *map(call, awkward)], exact, tuned)
    assert dispatcher.stats()["misses"] == 0


@needs_hopper
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        *(("36x272x512", {"scale_mode": mode}) for mode in ("tensor", "row", "1x128", "128x128")),
        *(("36x272x512", {"scale_mode": mode, "epilogue": "bias"}) for mode in ("tensor", "row")),
        ("36x272x640", {"scale_mode": "128x128"}),
        ("36x272x400", {"scale_mode": "1x128", "out_dtype": "fp32"}),
        ("36x272x512", {"dtype": "fp8_e5m2", "out_dtype": "fp16"}),
        ("36x272x512", {"dtype_b": "fp8_e5m2"}),
        ("36x272x512", {"out_dtype": "fp32", "epilogue": "bias"}),
        ("36x272x512", {"epilogue": "bias_gelu_tanh"}),
        ("1x272x512", {"scale_mode": "row"}),
        ("36x272x8192", {"fast_accum": True}),
        ("36x272x8192", {"fast_accum": True, "scale_mode": "row"}),
    ],
    ids=str,
)
def test_scaled_matmul(missed_then_hit, dispatcher, shape, options):
    run_scaled(missed_then_hit, dispatcher, shape, options)


@needs_hopper
def test_a_batch_of_scaled_products(missed_then_hit, dispatcher):
    tuned = problem("32x48x64", dtype="fp8", batch=3)
    a, b = integers(3, 32, 64, dtype=E4M3, device=GPU), integers(3, 48, 64, dtype=E4M3, device=GPU).mT
    scale_a, scale_b = torch.tensor(0.5, device=GPU), torch.tensor(4.0, device=GPU)
    results = missed_then_hit(tuned, lambda: dispatcher.scaled_matmul(a, b, scale_a, scale_b))
    check(results, 2 * a.double() @ b.double(), tuned)


@pytest.mark.parametrize("mode", ["mxfp8", "nvfp4"])
def test_block_scaled_formats_on_blackwell(missed_then_hit, dispatcher, mode):
    if torch.cuda.get_device_capability() < (10, 0):
        with pytest.raises(lt_tuner.UnsupportedError, match=r"needs compute capability 10\.0"):
            dispatcher.scaled_matmul(*scaled_case(128, 256, 512, mode, GPU).tensors)
        pytest.skip("refused as it should be; running it needs a Blackwell card")
    run_scaled(missed_then_hit, dispatcher, "128x256x512", {"scale_mode": mode})
