"""Shapes and options as people write them, and the problems that they name."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lt_tuner import InputError
from lt_tuner.formats.spec import DTYPE_NAMES
from lt_tuner.problems import spelling
from lt_tuner.problems.limits import MAX_SIZE
from lt_tuner.problems.problem import BITS, EPILOGUES
from tests.helpers import problem

SIZES = st.integers(1, MAX_SIZE)


@pytest.mark.parametrize(
    "shape",
    [
        "16x4096x1024",
        "16X4096X1024",
        "16×4096×1024",
        "16 \u2715 4096 \u2a2f 1024",
        "16*4096*1024",
        "16,4096,1024",
        "16, 4096, 1024,",
        "16;4096;1024",
        " 16  4096 1024\n",
        "16\t4,096\t1,024",
        "16\xa04096\xa01024",
        "(16, 4096, 1024)",
        "[16, 4096, 1024]",
        "16 x 4,096 x 1,024",
        "16x4_096x1 024",
        "16.0x4096.00x1.024E+03",
        "2^4x2**12x2¹⁰",
        "\uff11\uff16\uff584096\uff581024",
        (16, 4096, 1024),
        torch.Size([16, 4096, 1024]),
        numpy.array([16, 4096, 1024]),
    ],
    ids=ascii,
)
def test_spellings_of_a_shape(shape):
    assert problem(shape).key == "matmul 16x4096x1024 fp16 nn"


@given(st.tuples(SIZES, SIZES, SIZES), st.sampled_from(["x", "X", "×", " x ", ",", ", ", " ", "\t", ";"]))
def test_any_sizes_survive_any_separator(sizes, separator):
    found = problem(separator.join(map(str, sizes)))
    assert (found.m, found.n, found.k) == sizes


@given(st.text("0123456789xX×,;. ^*e+-²()", max_size=24) | st.text(max_size=12))
def test_any_text_gives_positive_sizes_or_an_input_error(text):
    try:
        sizes = spelling.parse_shape(text)
    except InputError:
        with pytest.raises(InputError, match="write MxNxK"):
            problem(text)
    else:
        assert min(sizes) >= 1


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ("", "positive whole number"),
        ("4x4", "has 2 sizes"),
        ("2x4x4x4", "has 4 sizes"),
        ("4xx4", "positive whole number"),
        ("0x4x4", "not '0'"),
        ("-4x4x4", "not '-4'"),
        ("4.5x4x4", "not '4.5'"),
        ("4kx4x4", "not '4k'"),
        ("10²x4x4", "positive whole number"),
        ("4.096x4x4", "ambiguous"),
        ("1,024,512", "thousands separator"),
        ("1.15E+04x4x4", "may have been rounded"),
        ("1.2345e2x4x4", "positive whole number"),
        ("9" * 5000 + "x4x4", "positive whole number"),
        (f"4x{MAX_SIZE + 1}x4", "at most 2,147,483,647"),
        ((4.0, 4, 4), "whole numbers"),
        ((True, 4, 4), "not 'True'"),
        ({8, 4, 2}, "whole numbers"),
        (b"444", "whole numbers"),
        (4, "needs three"),
        (4.0, "whole numbers"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_shape_is_refused_briefly_with_its_cause(shape, message):
    with pytest.raises(InputError, match=message) as caught:
        problem(shape)
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize(
    ("name", "spellings"),
    {
        "fp16": "FP16 float16 half f16 torch.half",
        "bf16": "BF16 bfloat16",
        "fp32": "float32 float f32 single",
        "tf32": "TF32 TensorFloat-32",
        "fp8_e4m3": "fp8 e4m3 FP8-E4M3 float8_e4m3fn",
        "fp8_e5m2": "e5m2 float8_e5m2",
        "fp4_e2m1": "fp4 NVFP4 e2m1",
        "int8": "INT8 i8 s8",
    }.items(),
)
def test_spellings_of_a_dtype(name, spellings):
    assert {problem("16x16x16", dtype=each).dtype for each in [name, *spellings.split()]} == {name}


def test_every_torch_dtype_is_read_as_itself_or_refused():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - {torch.uint8}:
        if dtype in DTYPE_NAMES:
            assert spelling.parse_dtype(dtype) == DTYPE_NAMES[dtype]
        else:
            with pytest.raises(InputError, match="unknown dtype"):
                spelling.parse_dtype(dtype)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"op": "GEMM", "layout": "TN"}, "matmul fp16 tn"),
        ({"op": "linear"}, "matmul fp16 nt"),
        ({"op": "linear", "layout": "nn"}, "matmul fp16 nn"),
        ({"op": "bmm", "batch": "1,024"}, "matmul fp16 nn batch=1024"),
        ({"dtype": "tf32"}, "matmul tf32 nn"),
        ({"dtype": "int8"}, "matmul int8 nt out=int32"),
        ({"out_dtype": torch.float32}, "matmul fp16 nn out=fp32"),
        ({"epilogue": "ReLU+Bias"}, "matmul fp16 nn bias_relu"),
        ({"epilogue": "gelu"}, "matmul fp16 nn gelu_tanh"),
        ({"epilogue": "none", "scale_mode": "none", "fast_accum": "no", "batch": 1}, "matmul fp16 nn"),
        ({"dtype": "fp8"}, "scaled_matmul fp8_e4m3 nt out=bf16 scale=tensor"),
        ({"dtype": "e5m2"}, "scaled_matmul fp8_e5m2 nt b=fp8_e4m3 out=bf16 scale=tensor"),
        ({"op": "_scaled_mm", "fast_accum": 1}, "scaled_matmul fp8_e4m3 nt out=bf16 scale=tensor fast_accum"),
        ({"scale_mode": "per-row"}, "scaled_matmul fp8_e4m3 nt out=bf16 scale=row"),
        ({"scale_mode": "1×128"}, "scaled_matmul fp8_e4m3 nt out=bf16 scale=1x128"),
        ({"scale_mode": "NVFP4"}, "scaled_matmul fp4_e2m1 nt out=bf16 scale=nvfp4"),
    ],
    ids=str,
)
def test_options_and_their_defaults(options, key):
    assert problem("32x32x32", **options).key.replace(" 32x32x32", "") == key


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": "conv"}, "unknown operation 'conv': choose from matmul"),
        ({"dtype": "fp64"}, "unknown dtype 'fp64': choose from fp16"),
        ({"layout": "row"}, "unknown layout"),
        ({"epilogue": "silu"}, "unknown epilogue"),
        ({"epilogue": "relu+gelu"}, "unknown epilogue"),
        ({"scale_mode": "block"}, "unknown scale mode"),
        ({"dtype": "fp8", "fast_accum": "maybe"}, "unknown fast_accum value"),
        ({"batch": 0}, "batch must be a positive whole number"),
        ({"batch": MAX_SIZE + 1}, "at most"),
        ({"dtype": "int32"}, "cannot take int32"),
        ({"dtype": "fp16", "dtype_b": "bf16"}, "only FP8 operands may differ"),
        ({"dtype": "fp16", "out_dtype": "bf16"}, "give fp16 or fp32, not bf16"),
        ({"dtype": "bf16", "scale_mode": "row"}, "belong to FP8"),
        ({"fast_accum": True}, "belong to FP8"),
        ({"dtype": "int8", "epilogue": "bias"}, "no epilogue for int8"),
        ({"dtype": "e5m2", "dtype_b": "e5m2"}, "no e5m2 x e5m2"),
        ({"dtype": "fp8", "scale_mode": "nvfp4"}, "takes fp4_e2m1"),
        ({"scale_mode": "row", "batch": 2}, "per-tensor scales"),
        ({"op": "scaled_matmul", "scale_mode": "g128"}, "takes the scale modes"),
        ({"dtype": "fp4", "layout": "nn"}, "needs layout nt"),
    ],
    ids=str,
)
def test_bad_options_are_refused_with_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        problem("32x32x32", **options)


def test_the_largest_sizes_are_accepted():
    found = problem((MAX_SIZE,) * 3, batch=MAX_SIZE)
    assert {found.m, found.n, found.k, found.batch} == {2**31 - 1}


@pytest.mark.parametrize(
    ("shape", "layouts"),
    [("2x2x2", "nn nt tn tt"), ("1x2x2", "nn nt nn nt"), ("2x1x2", "nt nt tt tt"), ("2x2x1", "nn nn nn nn")],
)
def test_layouts_that_are_the_same_memory_share_a_name(shape, layouts):
    assert [problem(shape, layout=layout).layout for layout in ("nn", "nt", "tn", "tt")] == layouts.split()


def test_every_name_in_a_key_is_read_as_itself():
    assert list(map(spelling.parse_dtype, BITS)) == list(BITS)
    assert list(map(spelling.parse_epilogue, EPILOGUES)) == list(EPILOGUES)
