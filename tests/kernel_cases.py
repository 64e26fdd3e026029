"""Small problems that between them reach every branch of every kernel, and a few configs for each."""

import random
from functools import partial
from itertools import cycle, islice

from lt_tuner.cuda.device import Card
from lt_tuner.formats.table import FORMATS, format_of
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.problem import round_up
from lt_tuner.solvers.kernel import combinations
from tests.helpers import problem

HOPPER = Card("Hopper", (9, 0), 132, 50 * 2**20, 227 * 2**10)
AMPERE = Card("Ampere", (8, 0), 108, 40 * 2**20, 163 * 2**10)
BLACKWELL = Card("Blackwell", (10, 0), 148, 126 * 2**20, 227 * 2**10)


def scan(shape, dtype, out_dtype=None):
    return problem(shape, op="cumsum", dim=1, dtype=dtype, out_dtype=out_dtype)


def experts(shape, count, top_k, **options):
    return problem(shape, **{"op": "experts", **options}, experts=count, top_k=top_k)


def grouped(shape, groups, **options):
    return problem(shape, op="grouped_matmul", experts=groups, **options)


def attention(shape, batch, fusion, dtype="bf16"):
    return problem(shape, op="decode_attention", batch=batch, fusion=fusion, dtype=dtype)


GEMV = [
    problem("1x1000x4104", layout="nt", dtype="bf16"),
    problem("2x77x1001", layout="nt", epilogue="bias_relu"),
    problem("13x130x2052", layout="nt", out_dtype="fp32", epilogue="bias"),
    problem("16x70x100000", layout="nt", dtype="bf16", epilogue="bias_gelu_tanh"),
    problem("5x200x1030", batch=3),
    problem("9x131x777", dtype="bf16", epilogue="gelu_tanh"),
    problem("3x50x2050", layout="nt", dtype="fp32", batch=2, epilogue="bias_gelu_tanh"),
    problem("16x36x1024", layout="nt", dtype="tf32"),
    problem("7x101x1500", dtype="fp32", epilogue="bias"),
    problem("1x1x1"),
    problem("4x136x1032", layout="nt", dtype="bf16", epilogue="bias_gelu_erf"),
]
NVFP4 = [
    problem("1000x4096", op="nvfp4_gemv", batch=2),
    problem("131x2064", op="nvfp4_gemv", batch=3),
    problem("300x8224", op="nvfp4_gemv", batch=2, scale_layout="tiled"),
    problem("133x1024", op="nvfp4_gemv", scale_layout="tiled"),
    problem("5x1040", op="nvfp4_gemv", scale_layout="tiled"),
]
FOUR_BIT = [
    problem("4x1000x1536", op="q4k_linear", epilogue="bias"),
    problem("13x131x2304", op="q4k_linear", dtype="bf16"),
    problem("3x70x4352", op="q4k_linear", dtype="fp32", epilogue="bias"),
    problem("300x1000x768", op="q4k_linear", dtype="bf16", epilogue="bias"),
    problem("2300x67x256", op="q4k_linear"),
    problem("29x2051x4096", op="q4k_linear", epilogue="bias"),
    problem("1x131x4352", op="q6k_linear", dtype="bf16", epilogue="bias"),
    problem("1x300x8256", op="nvfp4_linear", dtype="bf16", scale_layout="tiled", epilogue="bias"),
    problem("19x77x1088", op="nvfp4_linear", batch=3),
    problem("7x130x8208", op="nvfp4_linear", scale_layout="tiled"),
    problem("90x258x1040", op="nvfp4_linear", dtype="bf16", epilogue="bias"),
    problem("131x200x2080", op="nvfp4_matmul", batch=2, scale_layout="tiled"),
    problem("1x1x16", op="nvfp4_matmul"),
    problem("256x384x1024", op="nvfp4_dual_gemm", scale_layout="tiled"),
    problem("37x101x2064", op="nvfp4_dual_gemm", batch=3),
]
FP8 = [
    problem("1x576x2176", op="fp8_linear", dtype="bf16", scale_mode="128x128"),
    problem("7x131x4112", op="fp8_linear", scale_mode="row", epilogue="bias"),
    problem("29x1000x1040", op="w8a16_linear", dtype="bf16", epilogue="bias"),
    problem("150x300x1001", op="w8a16_linear", dtype="bf16", scale_mode="128x128", epilogue="bias"),
    problem("300x131x772", op="w8a16_linear", scale_mode="row"),
    problem("3x260x2320", scale_mode="128x128", epilogue="bias_gelu_tanh"),
    problem("18x72x1040", dtype="fp8_e5m2", scale_mode="1x128", out_dtype="fp32", epilogue="bias"),
    problem("70x131x650", dtype_b="fp8_e5m2", scale_mode="1x128", out_dtype="fp16", epilogue="relu"),
    problem("2x50x1040", dtype="fp8", batch=3),
    problem("45x77x1000", scale_mode="row"),
]
# For cuBLASLt, after a launch that writes its operands.
FP8_OPERANDS = [
    problem("67x576x656", op="fp8_linear", dtype="bf16", scale_mode="128x128", epilogue="bias"),
    problem("64x256x17024", op="fp8_linear", scale_mode="128x128"),
    problem("33x264x16400", op="fp8_linear", dtype="bf16", scale_mode="row"),
    problem("41x72x80", op="fp8_linear", epilogue="bias"),
    problem("1x272x640", scale_mode="128x128"),
    problem("130x272x400", scale_mode="1x128", out_dtype="fp32"),
]
FUSED = {
    "gemv": [
        problem("1x837x4104", op="fused_linear", dtype="bf16", fusion="norm 576+136+125", epilogue="bias"),
        problem("2x154x1001", op="fused_linear", fusion="norm gelu residual", epilogue="bias"),
        problem("13x260x2056", op="fused_linear", dtype="bf16", fusion="norm silu"),
        problem("7x67x8200", op="fused_linear", fusion="residual"),
        problem("16x80x520", op="fused_linear", fusion="8+40+24+8"),
        problem("5x131x4104", op="fused_linear", fusion="norm 64+67", epilogue="bias"),
        problem("32x200x2056", op="fused_linear", dtype="bf16", fusion="norm 136+64", epilogue="bias"),
        problem("19x154x1001", op="fused_linear", fusion="norm silu residual"),
        problem("3x131x1032", op="fused_linear", dtype="bf16", fusion="norm 64+67 addend"),
    ],
    "queued": [
        problem("32x200x2056", op="fused_linear", dtype="bf16", fusion="norm 136+64", epilogue="bias"),
        problem("19x154x1000", op="fused_linear", fusion="norm addend silu residual"),
        problem("7x67x8200", op="fused_linear", dtype="bf16", fusion="residual"),
    ],
    "decoding": [
        problem("3x406x1056", op="fused_int4_linear", scale_mode="g64_desc_act", fusion="norm addend silu"),
        problem("9x203x2080", op="fused_int4_linear", dtype="bf16", scale_mode="q4_0", fusion="residual"),
    ],
    "mixed": [
        problem("5x301x1280", op="fused_mixed_linear", dtype="bf16", fusion="norm 136+72+93 q4k+q4k+q6k"),
        problem(
            "1x266x1056", op="fused_mixed_linear", fusion="norm g128_desc_act+q8_0 gelu", epilogue="bias"
        ),
        problem("16x200x768", op="fused_mixed_linear", fusion="48+40+72+40 iq4_xs+q5k+q2k+g32 addend"),
    ],
    "fp8": [
        problem("3x840x1040", op="fused_fp8_linear", scale_mode="128x128", fusion="norm 576+136+128"),
        problem("1x266x2064", op="fused_fp8_linear", dtype="bf16", scale_mode="row", fusion="norm silu"),
        problem("7x131x1040", op="fused_fp8_linear", dtype="bf16", scale_mode="128x128", fusion="residual"),
        problem(
            "9x262x4112",
            op="fused_fp8_linear",
            dtype="bf16",
            scale_mode="row",
            fusion="gelu_tanh residual",
            epilogue="bias",
        ),
    ],
    "four_bit": [
        problem("1x400x2304", op="fused_q4k_linear", dtype="bf16", fusion="norm silu", epilogue="bias"),
        problem("6x203x1280", op="fused_q4k_linear", fusion="136+67"),
        problem("13x131x4352", op="fused_q6k_linear", dtype="bf16", fusion="residual"),
        problem(
            "16x301x1088",
            op="fused_nvfp4_linear",
            scale_layout="tiled",
            fusion="norm 160+141",
            epilogue="bias",
        ),
        problem("4x140x4160", op="fused_nvfp4_linear", dtype="bf16", fusion="norm gelu residual"),
    ],
}


def cases_of(spec):
    """For any weight format: each kernel, each type of x, a K that ends inside a step, and each fusion."""
    k, dtypes = 1024 + max(spec.block, spec.skinny_k), spec.x_dtypes
    plain, fused = partial(problem, op=spec.ops[-1]), partial(problem, op=spec.fused_op)
    return [
        plain((3, 131, 3 * k), dtype=dtypes[0], epilogue="bias"),
        plain((21, 1003, k), dtype=dtypes[1]),
        plain((150, 203, 512 + spec.block), dtype=dtypes[-1], epilogue="bias"),
        plain((70, 136, k), dtype=dtypes[1]),
        fused((3, 406, k), dtype=dtypes[0], fusion="norm silu residual"),
        fused((13, 203, 3 * k), dtype=dtypes[1], fusion="norm 136+67"),
    ]


EVERY_FORMAT = [each for format in FORMATS.values() for each in cases_of(format.spec)]
EVERY_FORMAT += [
    problem("2x131x4160", op="int4_linear", dtype="bf16", scale_mode="g64", epilogue="bias"),
    problem("70x203x1120", op="int4_linear", scale_mode="g32"),
    problem("45x136x1056", op="int4_linear", dtype="bf16", scale_mode="q4_0"),
    problem("7x203x4128", op="int4_linear", dtype="bf16", scale_mode="g128_desc_act", epilogue="bias"),
    problem("150x131x2080", op="int4_linear", dtype="fp32", scale_mode="g32_desc_act"),
]
# What only Hopper fuses: several tiles of tokens, each kind of scale, and siblings with an x of their own.
WIDE = {
    "decoding": [
        problem("47x1000x1056", op="fused_int4_linear", dtype="bf16", fusion="residual", epilogue="bias"),
        problem("300x406x1056", op="fused_int4_linear", scale_mode="g64_desc_act", fusion="norm addend silu"),
        problem("130x301x288", op="fused_q8_0_linear", dtype="bf16", fusion="norm 136+72+93"),
        problem("21x262x4352", op="fused_q2k_linear", fusion="norm gelu residual", epilogue="bias"),
    ],
    "mixed": [
        problem("70x301x1280", op="fused_mixed_linear", dtype="bf16", fusion="norm 136+72+93 q4k+q4k+q6k"),
        problem("33x266x1056", op="fused_mixed_linear", fusion="norm q8_0+g128_desc_act gelu"),
        problem("64x262x768", op="fused_mixed_linear", dtype="bf16", fusion="q8_0+q2k silu residual"),
        problem("150x200x768", op="fused_mixed_linear", fusion="48+40+72+40 iq4_xs+q8_0+q2k+g32 addend"),
    ],
    "fp8": [
        problem("128x840x1040", op="fused_fp8_linear", scale_mode="128x128", fusion="norm 576+136+128"),
        problem("40x770x2064", op="fused_fp8_linear", dtype="bf16", scale_mode="128x128", fusion="silu"),
        problem("100x266x400", op="fused_fp8_linear", dtype="bf16", scale_mode="row", fusion="norm silu"),
        problem("29x131x1040", op="fused_fp8_linear", fusion="residual", epilogue="bias"),
    ],
    "four_bit": [
        problem("700x400x768", op="fused_q4k_linear", dtype="bf16", fusion="norm silu", epilogue="bias"),
        problem("90x301x1088", op="fused_nvfp4_linear", scale_layout="tiled", fusion="norm 160+141"),
    ],
}
WIDE_CASES = [(name, each) for name, problems in WIDE.items() for each in problems]
EXPERTS = [
    experts("1x1536x2056", 40, 8, dtype="bf16"),
    experts("5x154x1001", 7, 3, fusion="gelu"),
    experts("700x400x328", 70, 4, dtype="bf16", fusion="gelu_tanh"),
    experts("333x272x136", 3, 2),
    experts("40x150x72", 300, 18, dtype="bf16"),
    experts("2x512x1040", 9, 6, dtype="bf16", scale_mode="128x128"),
    experts("4x416x2064", 8, 2, scale_mode="row"),
    experts("1x96x80", 4, 1, dtype="bf16", scale_mode="tensor"),
    experts("300x768x400", 6, 2, scale_mode="128x128"),
    experts("260x160x272", 5, 3, dtype="bf16", scale_mode="row"),
    experts("3x74x131", 5, 2, dtype="bf16", scale_mode="row"),
    experts("2x208x328", 6, 3, dtype="bf16", fusion="swiglu_oai", epilogue="bias"),
    experts("9x224x272", 5, 2, scale_mode="row", fusion="swiglu_oai", epilogue="bias"),
    experts("330x768x400", 6, 2, op="fp8_experts", scale_mode="128x128"),
    experts("500x160x1040", 5, 3, op="fp8_experts", dtype="bf16", scale_mode="row"),
]
# Every format, then tiles of every width, and then stacks that cannot share a launch or an order of columns.
QUANTIZED_EXPERTS = [
    *(
        experts(
            (3, 2 * round_up(160, each.skinny_k), round_up(1056, each.skinny_k)),
            5,
            2,
            dtype=dtype,
            scale_mode=each.scale_modes[0],
        )
        for (name, each), dtype in zip(FORMAT_SPECS.items(), cycle(("bf16", "fp16")))
        if name != "fp8"
    ),
    experts("4x704x352", 9, 4, dtype="bf16", scale_mode="mxfp4_wide", fusion="swiglu_oai", epilogue="bias"),
    experts("600x576x352", 7, 3, scale_mode="mxfp4", fusion="swiglu_oai", epilogue="bias"),
    experts("450x1536x512", 40, 8, dtype="bf16", fusion="q4_k+q4_k+q6_k silu"),
    experts("5x512x768", 6, 3, fusion="q8_0+q5_k+nvfp4 gelu", epilogue="bias"),
    experts("7x448x416", 4, 2, dtype="bf16", scale_mode="g64_desc_act"),
    experts("70x320x288", 5, 2, fusion="g32_desc_act+g32_desc_act+g128_desc_act gelu_tanh", epilogue="bias"),
    experts("6x512x272", 3, 2, dtype="bf16", fusion="128x128+row silu"),
    experts("90x288x208", 4, 2, fusion="nvfp4+row+128x128 swiglu_oai"),
]
GROUPED = [
    grouped("1000x520x264", 5, dtype="bf16", layout="nt"),
    grouped("777x328x1001", 3, dtype="bf16"),
    grouped("900x200x136", 67),
    grouped("150x131x77", 4),
    grouped("300x1001x72", 2, layout="nt"),
    problem("130x20001x136", layout="nt", epilogue="bias_gelu_tanh"),
    problem("600x131x520", layout="nt", dtype="bf16"),
]
# Aligned, for Hopper's split-K.
FEW_ROWS = [
    problem("29x1000x2056", layout="nt", dtype="bf16"),
    problem("64x264x8200", layout="nt", epilogue="bias_gelu_erf"),
    problem("101x4104x520", layout="nt", dtype="bf16", epilogue="bias_relu"),
    problem("1x8x8", layout="nt"),
]
FUSED_PLANES = [
    problem("300x792x264", op="fused_linear", dtype="fp32", fusion="264+264+264", epilogue="bias"),
    problem("131x144x520", op="fused_linear", dtype="fp16x3", fusion="72+72"),
    problem("200x136x1032", op="fused_linear", dtype="fp32", fusion="residual", epilogue="bias"),
    problem("77x520x136", op="fused_linear", dtype="fp16x3", fusion="residual"),
]
PLANES = [
    problem("300x520x264", dtype="fp32", layout="nt", epilogue="bias"),
    problem("131x77x1001", dtype="fp32", layout="tn", epilogue="bias_relu"),
    problem("200x130x96", dtype="fp16x3", layout="nn", batch=3, epilogue="bias_gelu_tanh"),
    problem("70x333x520", dtype="fp32", layout="tt", batch=2),
    problem("2200x1301x70", dtype="fp16x3", layout="nt"),
    problem("260x200x136", dtype="fp32", layout="nt", epilogue="bias_gelu_erf"),
    problem("1x1x1", dtype="fp32"),
    *FUSED_PLANES,
]
SCAN = [
    scan("1x1023", "fp32"),
    scan("1x1500001", "fp32"),
    scan("37x40003", "bf16"),
    scan("100001x3", "fp16", "fp32"),
    scan("3x300001", "int32"),
    scan("2x100000", "int64"),
    scan("1x300001x3", "fp16"),
    scan("5x20001x8", "int32", "int32"),
    scan("3x9001x33", "int32"),
    scan("1x40000x20", "fp32"),
    scan("7x9001x11", "bf16"),
    scan("2x9001x19", "bf16"),
    scan("30001x9x6", "fp32"),
    scan("700x7x24", "bf16"),
    scan("2x300x1001", "int64"),
]
ATTENTION = [
    attention("1x1500x128", 3, "8/2 rope mask"),
    attention("1x4096x64", 1, "3/1 norm rope mask", "fp16"),
    attention("8x333x80", 2, "7/1 rope=32 interleaved"),
    attention("3x700x96", 2, "2/2 norm rope=48 paired fp32_tables bias sinks", "fp16"),
    attention("2x530x256", 2, "16/1 norm rope bias per_head soft_cap"),
    attention("5x1024x128", 2, "6/2 rope=64 interleaved paired mask per_head"),
    attention("1x257x40", 5, "16/1 sinks", "fp16"),
    attention("2x900x160", 2, "4/2 read_only mask"),
    attention("1x1x8", 1, "1/1 read_only"),
]
REWRITES = [
    problem("33x1001x64", layout="nt", epilogue="bias_relu"),
    problem("40x131x72", layout="nt", dtype="bf16", out_dtype="fp32", epilogue="bias"),
    problem("70x203x101", layout="nn", batch=3, epilogue="bias"),
    problem("71x200x130", layout="tt", dtype="bf16"),
    problem("65x67x69", layout="tn", dtype="tf32"),
    problem("48x131x250", dtype="int8"),
]
# Each with the ways that the many_rows solver has to launch it.
MANY_ROWS = {
    problem("33x848x520", op="fused_linear", dtype="bf16", fusion="576+136+136"): "in_turn concurrent batch",
    problem("17x216x4104", op="fused_linear", fusion="72+72+72"): "in_turn concurrent batch",
    problem("70x160x264", op="fused_linear", fusion="64+64+24+8", epilogue="bias"): "in_turn concurrent",
    problem("40x72x1032", op="fused_linear", dtype="bf16", fusion="residual"): "residual_as_c",
    problem("130x264x72", op="fused_linear", fusion="residual", epilogue="bias"): "residual_as_c",
    problem(
        "50x72x136", op="fused_linear", dtype="tf32", fusion="residual", epilogue="bias"
    ): "residual_as_c",
    problem(
        "50x144x136", op="fused_linear", dtype="fp32", fusion="72+72", epilogue="bias"
    ): "in_turn concurrent",
}
KERNEL_CASES = [
    *(("gemv", each) for each in GEMV),
    *(("nvfp4_gemv", each) for each in NVFP4),
    *(("scan", each) for each in SCAN),
    *(("four_bit", each) for each in FOUR_BIT),
    *(("fp8", each) for each in FP8),
    *((name, each) for name, problems in FUSED.items() for each in problems),
    *((format_of(each).solver, each) for each in EVERY_FORMAT),
    *(("experts", each) for each in EXPERTS + QUANTIZED_EXPERTS),
    *(("tiled", each) for each in GROUPED),
    *(("attention", each) for each in ATTENTION),
]


def some_configs(name, tuned, card, count):
    """The guess, and `count` others for each kernel."""
    solver = OPERATIONS[tuned.op].solvers[name]
    chosen = [solver.guess(tuned, card)]
    for choices in solver.choices(tuned, card):
        every = list(combinations(choices))
        random.Random(tuned.key).shuffle(every)
        chosen += islice(filter(partial(solver.fits, tuned, card), every), count)
    return chosen
