"""Traces from torch's profiler."""

import json
import warnings

import pytest
import torch

from lt_tuner import InputError, LtTunerWarning
from lt_tuner.ops.matmul.call import describe_linear, describe_matmul
from lt_tuner.problems.workload_entry import WorkloadEntry
from tests.helpers import problem
from tests.unit.shape_files import DATA, GPT2, TRACE, keys, read_fixture  # noqa: F401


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
