"""What holds for every kind of shape file, and the readers of logs, TunableOp's files and JSON."""

import gzip
import json
import os
import threading
import time
import tracemalloc
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lt_tuner import InputError, LtTunerWarning
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.workload_entry import WorkloadEntry, made_invariant
from lt_tuner.workloads import files, findings
from lt_tuner.workloads.files import read_file
from tests.helpers import problem, python
from tests.unit.shape_files import DATA, GPT2, LOG, SAMPLES, UNTUNED, keys, read_fixture  # noqa: F401

SAVED_AS = {
    "plain": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
}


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
