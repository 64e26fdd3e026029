"""Logs, traces, TunableOp's files and our own JSON."""

import gzip
import json
import os
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lt_tuner import InputError, LtTunerWarning
from lt_tuner.ops.matmul.call import describe_linear, describe_matmul
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.workload_entry import WorkloadEntry, made_invariant
from lt_tuner.workloads import files, findings
from lt_tuner.workloads.files import read_file
from tests.helpers import ROOT, problem, python

DATA = ROOT / "tests/data"
LOG = (DATA / "gpt2.cublaslt.log").read_text()
UNTUNED = (DATA / "gpt2.tunableop_untuned0.csv").read_text()
TRACE = gzip.decompress((DATA / "gpt2.trace.json.gz").read_bytes()).decode()
SAMPLES = {"log": LOG, "untuned": UNTUNED, "trace": TRACE}
GPT2_LAYERS = ["2304x768", "768x768", "3072x768", "768x3072"]
GPT2 = [
    key
    for m in (37, 1)
    for key in (*(f"matmul {m}x{nk} bf16 nn bias" for nk in GPT2_LAYERS), f"matmul {m}x50257x768 bf16 nt")
]
SAVED_AS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
}


@pytest.fixture
def read(tmp_path):
    warnings.simplefilter("error", LtTunerWarning)

    def entries(content, **options):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_file(path, ProblemOptions(**options))

    return entries


def keys(demands):
    return [each.problem.key for each in demands]


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_three_records_of_one_run_agree(read, kind, form):
    found = read(SAVED_AS[form](SAMPLES[kind]))
    assert keys(found) == GPT2
    assert [each.count for each in found] == ([1] * 10 if kind == "untuned" else [2, 2, 2, 2, 1] * 2)


@pytest.mark.parametrize("kind", SAMPLES)
def test_options_do_not_override_a_record(read, kind):
    options = {"op": "cumsum", "dtype": "fp8", "layout": "tt", "batch": 3, "fast_accum": True, "dim": 0}
    assert keys(read(SAMPLES[kind], **options, epilogue="relu", out_dtype="fp32", scale_mode="row")) == GPT2


@pytest.mark.filterwarnings("ignore::lt_tuner.LtTunerWarning")
@pytest.mark.parametrize("kind", [*SAMPLES, "json"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1), st.integers(0, 40), st.text('[]{}",_= \n\0-9x', max_size=3))
def test_damage_gives_problems_or_an_input_error(tmp_path, kind, where, lost, stray):
    text = SAMPLES.get(kind) or json.dumps([WorkloadEntry(problem("2x3x4")).as_json()])
    at = int(where * len(text))
    (path := tmp_path / "input").write_text(text[:at] + stray + text[at + lost :])
    try:
        outcome = read_file(path, ProblemOptions())
    except InputError as error:
        outcome = str(path) in str(error)
    assert outcome


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_pipe(kind):
    source, sink = os.pipe()

    def write():
        with open(sink, "wb") as stream:
            stream.write(gzip.compress(SAMPLES[kind].encode()))

    threading.Thread(target=write).start()
    assert keys(read_file(Path(f"/dev/fd/{source}"), ProblemOptions())) == GPT2
    os.close(source)


def test_reading_imports_no_torch():
    code = (
        "import sys, pathlib; from lt_tuner.workloads import files; "
        "[files.read_file(pathlib.Path(name), files.ProblemOptions()) for name in sys.argv[1:]]; "
        "print('torch' in sys.modules)"
    )
    assert python("-c", code, *DATA.glob("gpt2.*")).stdout == "False\n"


def test_limits(read, monkeypatch):
    monkeypatch.setattr(findings, "MAX_PROBLEMS", 9)
    with pytest.raises(InputError, match="limit of 9 different problems"):
        read(LOG)
    monkeypatch.setattr(files, "MAX_PREAMBLE_BYTES", 2**25)
    with pytest.raises(InputError, match="no log, trace or TunableOp row"):
        read_file(Path("/dev/zero"), ProblemOptions())


def log_line(operation="transa=OP_T", types="16BF 16BF 16BF", a="ld=256", b="ld=256", compute="32F"):
    """M=16, N=128 and K=256."""
    first, second, out = (f"type=R_{name}" for name in types.split())
    out += " rows=128 cols=16 ld=128"
    b_sizes = "rows=16 cols=256" if "transb" in operation else "rows=256 cols=16"
    return (
        "[2026-01-01 00:00:00][cublasLt][7][Trace][cublasLtMatmul]"
        f" A=0X1 Adesc=[{first} rows=256 cols=128 {a}]"
        f" B=0X2 Bdesc=[{second} {b_sizes} {b}] C=0X3 Cdesc=[{out}] D=0X3 Ddesc=[{out}] computeDesc=["
        f"computeType=COMPUTE_{compute} scaleType=R_32F {operation}] algo=[algoId=6] beta=? stream=0X0\n"
    )


def fp8_line(operation, types="8F_E4M3 8F_E4M3 16BF"):
    return log_line(f"transa=OP_T {operation}", types)


def test_a_log_of_mixed_products():
    assert keys(read_file(DATA / "mixed.cublaslt.log", ProblemOptions())) == [
        "matmul 16x6144x4096 bf16 nt",
        "matmul 384x3072x768 fp16 nt bias",
        "matmul 128x256x64 bf16 nn batch=12",
        "matmul 200x100x300 fp32 nn",
        "scaled_matmul 32x2048x1024 fp8_e4m3 nt out=bf16 scale=tensor",
    ]


@pytest.mark.parametrize(
    ("line", "options"),
    [
        (log_line("transa=OP_T transb=OP_T", b="ld=16"), {"dtype": "bf16", "layout": "tt"}),
        (log_line(types="32F 32F 32F", compute="32F_FAST_TF32"), {"dtype": "tf32"}),
        (log_line(types="8I 8I 32I", compute="32I"), {"dtype": "int8"}),
        (log_line(types="16F 16F 32F"), {"dtype": "fp16", "out_dtype": "fp32"}),
        (log_line("transa=OP_T epilogue=EPILOGUE_GELU_BIAS"), {"dtype": "bf16", "epilogue": "bias_gelu"}),
        (log_line().upper(), {"dtype": "bf16"}),
        (fp8_line("fastAccumulationFlag=1"), {"dtype": "fp8", "fast_accum": True}),
        (fp8_line("", "8F_E4M3 8F_E5M2 16BF"), {"dtype": "e5m2"}),
        (fp8_line("aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F"), {"scale_mode": "row"}),
        (fp8_line("aScaleMode=BLK128x128_32F bScaleMode=VEC128_32F"), {"scale_mode": "128x128"}),
        (fp8_line("aScaleMode=VEC16_UE4M3 bScaleMode=VEC16_UE4M3", "4F_E2M1 4F_E2M1 16BF"), {"dtype": "fp4"}),
    ],
)
def test_kinds_of_logged_call(read, line, options):
    assert read(line) == [WorkloadEntry(problem("16x128x256", op="linear", **options))]


def test_a_batch_with_one_weight_folds_into_m(read):
    line = log_line(a="ld=256 batchCount=3", b="ld=256 batchCount=3 stridedBatchOffset=4096")
    assert keys(read(line)) == ["matmul 48x128x256 bf16 nt"]


@pytest.mark.parametrize("padding", [{"a": "ld=264"}, {"b": "ld=512"}], ids=str)
def test_aligned_rows_with_gaps_are_the_dense_problem(read, padding):
    assert keys(read(log_line(**padding))) == ["matmul 16x128x256 bf16 nt"]


def test_a_log_of_row_major_matrices(read):
    line = LOG.splitlines()[0].replace(" ld=2304]", " ld=37 order=ORDER_ROW]")
    line = line.replace("cols=768 ld=37", "cols=768 ld=768").replace("epilogue=EPILOGUE_BIAS", "")
    assert keys(read(line)) == ["matmul 2304x37x768 bf16 nt"]


def test_what_a_log_skips_is_counted_in_one_warning(read):
    bad = [
        "INFO [engine.py:1] starting\n" * 3,
        "[2026-01-01 00:00:00][cublasLt][7][Api][cublasLtMatmul] A=0X1 Adesc=0X2\n",
        log_line(types="64F 64F 64F") * 2,
        log_line(b="ld=260"),
        log_line("transa=OP_T epilogue=EPILOGUE_DGELU"),
        log_line()[:100],
    ]
    with pytest.warns(LtTunerWarning) as caught:
        assert keys(read("".join(bad) + LOG + log_line()[:-60])) == GPT2
    (message,) = (str(each.message) for each in caught)
    for part in ("4 lines of other output", "2 calls that cannot be tuned (type r_64f)", "padded", "DGELU"):
        assert part in message
    assert "2 lines cut short" in message


@pytest.mark.parametrize("noise", [b"\0" * 2**20, b"\xff" * 2**20, b"50%\r" * 2**18], ids=["nul", "ff", "cr"])
def test_a_log_after_a_very_long_line(read, noise):
    warnings.simplefilter("ignore", LtTunerWarning)
    assert sum(each.count for each in read(noise + LOG.encode())) == 18


def test_a_log_after_more_output_than_a_table_may_hold(read):
    with pytest.warns(LtTunerWarning, match="skipped 20,000 lines of other output$"):
        assert keys(read(('{"level": "' + "x" * 1000 + '"}\n') * 20_000 + LOG)) == GPT2


def test_a_truncated_gzip_gives_what_it_holds(read):
    with pytest.warns(LtTunerWarning, match="gzip stream is cut short"):
        assert keys(read(gzip.compress((LOG * 20).encode())[:-100])) == GPT2


def test_a_log_is_read_in_constant_memory(tmp_path):
    (path := tmp_path / "log").write_text(LOG * 2000)
    tracemalloc.start()
    found = read_file(path, ProblemOptions())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(each.count for each in found) == 18 * 2000
    assert peak < path.stat().st_size / 5


SCALED_ROW = "ScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,tn_64_16_32_ld_32_32_64_rw_1_bias_Half"


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ("GemmTunableOp_float_NT,nt_64_16_32", "matmul 16x64x32 fp32 tn"),
        ("GemmTunableOp_tf32_NT,nt_64_1_32_ld_64_1_64_new_7", "matmul 1x64x32 tf32 nn"),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_8_4_2_B_5_ld_2_2_8", "matmul 4x8x2 fp16 nt batch=5"),
        (SCALED_ROW, "scaled_matmul 16x64x32 fp8_e5m2 nt b=fp8_e4m3 out=fp16 scale=row bias"),
    ],
)
def test_kinds_of_tunableop_row(read, row, key):
    assert keys(read(row)) == [key]


@pytest.mark.parametrize(
    "resave",
    [
        str,
        str.upper,
        lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
        lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"') + '"',
    ],
)
def test_tunableop_results_give_times(read, resave):
    results = (
        "Validator,PT_VERSION,2.11.0,\n"
        "GemmTunableOp_Half_NN,nn_8_4_2_ld_8_2_8,Gemm_Cublaslt_id_66_tile_15,0.0125\n"
        "GemmTunableOp_Half_NN,nn_8_5_2_ld_8_2_8,Default,5e-03\n"
    )
    assert [each.gpu_us for each in read(resave(results))] == [12.5, 5]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("GemmTunableOp_double_NN,nn_8_4_2_ld_8_2_8", "type double"),
        ("GemmTunableOp_c10::complex<float>_NN,nn_8_4_2_ld_8_2_8", "type c10::complex"),
        ("GemmTunableOp_Half_NN,nn_8_4_2_ld_8_6_8", "padded"),
        ("GemmTunableOp_Half_NN,nn_8_4_25", "1 row cut short"),
        ("GemmTunableOp_Half_NN,nn_8_4_256_ld_8", "1 row cut short"),
        (SCALED_ROW[:-2], "1 row cut short"),
        ("Our shapes", "1 line of other output"),
    ],
)
def test_what_tunableop_skips_is_said(read, row, message):
    with pytest.warns(LtTunerWarning, match=message):
        assert keys(read(UNTUNED + row)) == GPT2


def profiled(tmp_path, run, record_shapes=True):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=record_shapes) as profile:
            run()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    return (tmp_path / "trace.json").read_text()


def test_a_trace_gives_the_keys_that_the_dispatcher_looks_up(read, tmp_path):
    new = torch.ones
    products = [
        (new(5, 8), new(8, 3)),
        (new(8, 6).T, new(3, 8).T),
        (new(8, 1).T, new(8, 3)),
        (new(7, 8), new(8, 1)),
        (new(2, 5, 8), new(8, 3)),
        (new(2, 3, 4, 8), new(2, 3, 9, 8).mT),
    ]
    linear = (new(2, 6, 8), new(4, 8), new(4))
    trace = profiled(tmp_path, lambda: ([a @ b for a, b in products], torch.nn.functional.linear(*linear)))
    calls = [*(describe_matmul(pair, None) for pair in products), describe_linear(linear, None, None)]
    assert read(trace) == [WorkloadEntry(call.problem) for call in calls]


def test_kinds_of_traced_call(read, tmp_path):
    a, b, bias, one = torch.ones(32, 64), torch.ones(48, 64).T, torch.ones(48), torch.ones(())

    def run():
        torch._addmm_activation(bias, a, b, use_gelu=True)
        torch.addmm(bias, a, b, beta=0)
        torch.addmm(torch.ones(32, 48), a, b)
        torch._int_mm(a.char(), b.char())
        x, y = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        torch._scaled_mm(x, y, one, one, bias.half(), out_dtype=torch.half, use_fast_accum=True)
        with torch.autocast("cpu"):
            torch.mm(a, b)

    assert [(each.problem.key, each.count) for each in read(profiled(tmp_path, run))] == [
        ("matmul 32x48x64 fp32 nt bias_gelu_tanh", 1),
        ("matmul 32x48x64 fp32 nt", 2),
        ("matmul 32x48x64 int8 nt out=int32", 1),
        ("scaled_matmul 32x48x64 fp8_e4m3 nt out=fp16 scale=tensor fast_accum bias", 1),
        ("matmul 32x48x64 bf16 nt", 1),
    ]


def event(name, types, sizes, strides=None, values=None):
    recorded = {"Input type": types, "Input Dims": sizes, "Input Strides": strides, "Concrete Inputs": values}
    arguments = {"External id": 1, **{key: value for key, value in recorded.items() if value}}
    return {"ph": "X", "cat": "cpu_op", "name": f"aten::{name}", "ts": 0, "dur": 1, "args": arguments}


@pytest.mark.parametrize(
    ("operand", "scale", "scales", "expected"),
    [
        ("Float8_e4m3fn", "float", [[16, 1], [1, 256]], (512, "row")),
        ("Float8_e4m3fn", "float", [[16, 4], [4, 256]], (512, "1x128")),
        ("Float8_e4m3fn", "float", [[16, 4], [4, 2]], (512, "128x128")),
        ("Float8_e4m3fn", "c10::Float8_e8m0fnu", [[2048], [4096]], (512, "mxfp8")),
        ("Float4_e2m1fn_x2", "c10::Float8_e4m3fn", [[8192], [16384]], (1024, "nvfp4")),
    ],
)
def test_a_traced_scale_mode_comes_from_the_scales(read, operand, scale, scales, expected):
    types = [f"c10::{operand}"] * 2 + [scale] * 2 + ["", "", "Scalar", "Scalar"]
    sizes = [[16, 512], [512, 256], *scales, [], [], [], []]
    (found,) = read([event("_scaled_mm", types, sizes, [[512, 1], [1, 512]], [""] * 6 + ["15", "False"])])
    assert (found.problem.k, found.problem.scale_mode) == expected


def test_traced_overloads_that_only_a_gpu_runs(read):
    sizes, strides = [[16, 512], [512, 256]], [[512, 1], [1, 512]]
    widening = event("mm", ["c10::Half"] * 2 + ["Scalar"], [*sizes, []], strides, ["", "", "6"])
    values = ["", "", "", "[4]", "[]", "", "[5]", "[]", "", "15", "[]", "False"]
    scaled = event("_scaled_mm_v2", ["c10::Float8_e4m3fn"] * 2, sizes, strides, values)
    assert keys(read([widening, scaled])) == [
        "matmul 16x256x512 fp16 nt out=fp32",
        "scaled_matmul 16x256x512 fp8_e4m3 nt out=bf16 scale=128x128",
    ]


def test_tf32_shows_in_a_kernels_name_or_is_an_option(read):
    call = event("mm", ["float"] * 2, [[2, 4], [4, 3]], [[4, 1], [3, 1]])
    kernel = {
        "ph": "X",
        "cat": "kernel",
        "name": "sm90_xmma_gemm_f32f32_tf32f32",
        "dur": 2,
        "args": call["args"],
    }
    assert read([kernel, call]) == [WorkloadEntry(problem("2x3x4", dtype="tf32"), 1, 2)]
    assert keys(read([call], dtype="tf32")) == ["matmul 2x3x4 tf32 nn"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cutlass_75_tensorop_s1688gemm_f16_256x128_32x2_tn_align1", "fp32"),
        ("cutlass_75_tensorop_f16_s1688gemm_f16_64x64_tn_align1", "fp32"),
        ("cutlass_80_tensorop_s1688gemm_128x64_16x6_nn_align4", "tf32"),
    ],
)
def test_only_a_tf32_kernel_makes_a_trace_tf32(read, name, dtype):
    call = event("mm", ["float"] * 2, [[2, 4], [4, 3]], [[4, 1], [3, 1]])
    kernel = {"ph": "X", "cat": "kernel", "name": name, "dur": 2, "args": call["args"]}
    assert keys(read([kernel, call])) == [f"matmul 2x3x4 {dtype} nn"]


def test_a_trace_says_how_much_ran_inside_cuda_graphs(read):
    trace = json.loads((DATA / "graph-replay.trace.json").read_text())
    with pytest.warns(LtTunerWarning, match="900 of 910 µs ran inside CUDA graphs"):
        assert keys(read(trace)) == ["matmul 8x512x64 bf16 nt"]
    with pytest.raises(InputError, match=r"holds no shapes.*900 of 900 µs ran inside CUDA graphs"):
        read(trace["traceEvents"][:4])


def test_rows_that_lie_apart_in_a_trace(read):
    call = event("mm", ["c10::BFloat16"] * 2, [[24, 96], [96, 64]], [[128, 1], [1, 96]])
    assert keys(read([call])) == ["matmul 24x64x96 bf16 nt"]


@pytest.mark.parametrize(
    "row",
    [
        {"m": 8, "n": 4096, "k": 4096, "precision": "bf16", "batch_size": 4, "calls": 9},
        {"Shape": "1-8x64x32", "bias": True, "gpu_us": 1.5},
        {"m": 8, "first_m": 2, "n": 64, "k": 32, "Operation": "linear"},
        {"op": "cumsum", "m": 1024, "n": 8, "k": 1, "dim": 0, "dtype": "fp32"},
    ],
)
def test_json_and_tables_take_the_same_columns_and_name_the_others(read, row):
    row, found = {**row, "transb": True, "name": "q"}, []
    for content in ([row], f"{','.join(row)}\n{','.join(map(str, row.values()))}"):
        with pytest.warns(LtTunerWarning, match="ignoring 'transb', 'name'$"):
            found.append(read(content))
    assert found[0] == found[1]
    assert keys(found[0])[0] in (
        "matmul 8x4096x4096 bf16 nn batch=4",
        "matmul 1-8x64x32 fp16 nn bias",
        "matmul 2-8x64x32 fp16 nt",
        "cumsum 1x1024x8 fp32",
    )


@pytest.mark.parametrize("filler", ["\t", " ", "1+", "1,", "tunableop_::::::::"])
@pytest.mark.parametrize(
    "frame",
    [
        "title@x\nm,n,k\n1,2,3",
        "1x2x3\n1@x",
        'm,n,k,op,fusion\n1,2,3,fused_linear,"1@2"',
        '[{"m": "1@x", "n": 1, "k": 1}]',
        f"{UNTUNED}@\n",
    ],
    ids=lambda frame: ascii(frame[:12]),
)
def test_a_long_line_takes_little_time_and_is_not_quoted_whole(read, frame, filler):
    warnings.simplefilter("ignore", LtTunerWarning)
    started = time.process_time()
    try:
        outcome = keys(read(frame.replace("@", filler * (100_000 // len(filler)))))[0]
    except InputError as error:
        outcome = str(error)
    assert len(outcome) < 600
    assert time.process_time() - started < 5


def test_an_old_trace_without_strides(read):
    trace = [event("mm", ["c10::Half"] * 2, [[2, 4], [4, 3]])]
    assert keys(read(trace, layout="nt")) == ["matmul 2x3x4 fp16 nt"]
    with pytest.warns(LtTunerWarning, match="no strides"):
        assert keys(read(trace)) == ["matmul 2x3x4 fp16 nn"]


def test_a_traces_times_are_those_of_all_kernels_of_all_calls(read):
    assert [each.gpu_us for each in read(TRACE)[3:5]] == [14.911, 130.111]


def test_a_trace_that_is_cut_short_or_damaged(read):
    with pytest.warns(LtTunerWarning, match="the trace is cut short"):
        assert keys(read(TRACE[: TRACE.index('"External id": 240')])) == GPT2[:5]
    with pytest.warns(LtTunerWarning, match="skipped 1 event cut short or damaged$"):
        assert keys(read(TRACE.replace("aten::randint", 'a "quoted" name', 1))) == GPT2


def test_a_trace_without_shapes(read, tmp_path):
    with pytest.raises(InputError, match=r"recorded without shapes.*record_shapes=True"):
        read(profiled(tmp_path, lambda: torch.eye(3) @ torch.eye(3), record_shapes=False))


def test_our_json_round_trips_whatever_the_options(read):
    problems = [
        problem("1-512x64x32", op="linear", epilogue="bias_relu"),
        problem("1-8x64x32").between(1, 1),
        problem("3x4x5", dtype="tf32", layout="tt", batch=7),
        problem("16x64x128", dtype="e5m2", scale_mode="row", fast_accum=True, out_dtype="fp32"),
        problem("16x64x128", dtype="fp4"),
        problem("3x5x7x2", op="cumsum", dim=1, dtype="int32"),
        problem("64x256", op="nvfp4_gemv", batch=2, scale_layout="tiled"),
        problem("4x64x256", op="q4k_linear", dtype="bf16", epilogue="bias"),
        *(problem("4x64x256", op=op) for op in ("nvfp4_linear", "nvfp4_matmul", "nvfp4_dual_gemm")),
    ]
    demands = [
        *(WorkloadEntry(each, 3, 1.5) for each in problems),
        made_invariant(WorkloadEntry(problem("9x8x8"))),
    ]
    written = [each.as_json() for each in demands]
    assert read(written) == read(written, op="cumsum", dim=0, layout="tn", scale_mode="mxfp8") == demands


def test_json_needs_only_sizes(read):
    found = read([{"M": 2, "N": "3", "K": 4.0}, {"m": 2, "n": 3, "k": 4, "count": 2}], dtype="bf16")
    assert found == [WorkloadEntry(problem("2x3x4", dtype="bf16"), 3)]


def test_a_cache_file_and_the_output_of_commands(read):
    text = (DATA / "format-1.json").read_text()
    records = json.loads(text)["records"]
    assert keys(read(text)) == list(records)
    output = json.dumps([{"record": each} for each in (*records.values(), None)], indent=2)
    with pytest.warns(LtTunerWarning, match="1 line of other output, 1 result with no record"):
        assert keys(read(f"warning: something\n{output}\n")) == list(records)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "holds no shapes"),
        ('[{"m": 2, "n": 2', "not valid JSON"),
        ('{"a":' * 10_000, "not valid JSON"),
        ('[{"m": 2, "n": 2}]', "entry 1: no value for K"),
        ('[{"m": 2, "n": 2, "k": 2}, 3]', "entry 2: it is not an object"),
        ('[{"m": 2, "n": [2], "k": 2}]', "N must be"),
        ('[{"m": 2, "n": 2, "k": 2, "gpu_us": Infinity}]', "gpu_us must be"),
        ('[{"m": 2, "n": 2, "k": 2, "first_m": 3}]', "must rise"),
        ('{"model_type": "gpt2"}', "pass it as --model"),
        ('{"traceEvents": []}', "the trace has no product"),
        ("Validator,PT_VERSION,2.11.0", "no TunableOp row"),
        (log_line(types="64F 64F 64F"), "no Trace line.*type r_64f"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
