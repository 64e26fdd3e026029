"""What each real library holds once a problem is described to it, and what is refused before that."""

from functools import partial

import pytest
import torch

from lt_tuner import UnsupportedError
from lt_tuner.cuda.cublaslt_abi import Compute, DataType, Epilogue, ScaleMode, Transpose
from lt_tuner.cuda.cublaslt_abi import MatmulAttribute as Matmul
from lt_tuner.solvers.cublaslt.descriptors import Descriptors, Strides
from lt_tuner.solvers.cublaslt.support import check_supported
from tests.helpers import integers, problem
from tests.toolchain.read_back import COMPUTE_TYPE, SCALAR_32F, Layout, read_layout, read_operation

SHAPE = "16x32x128"
AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [(1, 3, 5, 7), (2, 3, 5, 7), (2, 1, 5, 7), (2, 3, 1, 7), (2, 3, 5, 1)]
)
def test_read_as_column_major_the_descriptors_give_the_product(library, layout, batch, m, n, k):
    def stored(rows, columns, letter):
        if letter == "n":
            return integers(batch, rows, columns, dtype=torch.int64, top=99)
        return integers(batch, columns, rows, dtype=torch.int64, top=99).mT

    def seen(tensor, address, transpose):
        sizes = (Layout.BATCH_COUNT, Layout.ROWS, Layout.COLS, Layout.LD, Layout.STRIDED_BATCH_OFFSET)
        count, rows, columns, ld, step = read_layout(library, address, *sizes)
        assert ld >= rows
        matrix = tensor.as_strided((count, rows, columns), (step, 1, ld))
        return matrix.mT if transpose == Transpose.T else matrix

    a, b = stored(m, k, layout[0]), stored(k, n, layout[1])
    described = Descriptors(library, problem((m, n, k), layout=layout, batch=batch))
    _, first, second, c, d = described.addresses
    transposes = [read_operation(described, each) for each in (Matmul.TRANSA, Matmul.TRANSB)]
    product = seen(b, first, transposes[0]) @ seen(a, second, transposes[1])
    for address in (c, d):
        assert torch.equal(product, seen((a @ b).contiguous(), address, Transpose.N))


def test_padded_rows_reach_the_leading_dimensions(library):
    described = Descriptors(library, problem(SHAPE, layout="nt"), Strides(a=136, b=256, out=32))
    assert [read_layout(library, each, Layout.LD)[0] for each in described.addresses[1:]] == [
        256,
        136,
        32,
        32,
    ]


@pytest.mark.parametrize(
    ("options", "compute", "types"),
    [
        ({"dtype": "fp16"}, "32F", "32F 16F 16F 16F"),
        ({"dtype": "bf16", "out_dtype": "fp32"}, "32F", "32F 16BF 16BF 32F"),
        ({"dtype": "fp32"}, "32F", "32F 32F 32F 32F"),
        ({"dtype": "tf32"}, "32F_FAST_TF32", "32F 32F 32F 32F"),
        ({"dtype": "int8"}, "32I", "32I 8I 8I 32I"),
        ({"dtype": "e5m2"}, "32F", "32F 8F_E4M3 8F_E5M2 16BF"),
        ({"dtype": "fp4", "out_dtype": "fp16"}, "32F", "32F 4F_E2M1 4F_E2M1 16F"),
    ],
    ids=str,
)
def test_types(library, options, compute, types):
    described = Descriptors(library, problem(SHAPE, **options))
    scale, first, second, out = (DataType[f"R_{name}"] for name in types.split())
    held = [read_layout(library, address, Layout.TYPE)[0] for address in described.addresses[1:]]
    assert held == [first, second, out, out]
    assert read_operation(described, COMPUTE_TYPE) == Compute[f"COMPUTE_{compute}"]
    assert described.types == (Compute[f"COMPUTE_{compute}"], scale, *held)


@pytest.mark.parametrize(
    ("name", "epilogue"),
    [
        ("none", Epilogue.DEFAULT),
        ("bias", Epilogue.BIAS),
        ("relu", Epilogue.RELU),
        ("gelu_tanh", Epilogue.GELU),
        ("bias_relu", Epilogue.RELU_BIAS),
        ("bias_gelu_tanh", Epilogue.GELU_BIAS),
    ],
)
def test_epilogues(library, name, epilogue):
    described = Descriptors(library, problem(SHAPE, epilogue=name))
    assert read_operation(described, Matmul.EPILOGUE) == epilogue
    assert described.pointers == [Matmul.BIAS_POINTER] * ("bias" in name)
    # The heuristic must assume a bias that is 16-byte aligned and no more.
    assert read_operation(described, Matmul.BIAS_POINTER) % 32 == (16 if "bias" in name else 0)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "bias"),
    [("fp16", "fp16", "16F"), ("bf16", "fp32", "32F"), ("fp8", "fp16", "16F"), ("fp8", "fp32", "16BF")],
)
def test_bias_types(library, dtype, out_dtype, bias):
    described = Descriptors(library, problem(SHAPE, dtype=dtype, out_dtype=out_dtype, epilogue="bias"))
    assert read_operation(described, Matmul.BIAS_DATA_TYPE) == DataType[f"R_{bias}"]


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize(
    ("mode", "of_a", "of_b"),
    [
        ("tensor", SCALAR_32F, SCALAR_32F),
        ("row", ScaleMode.OUTER_VEC_32F, ScaleMode.OUTER_VEC_32F),
        ("1x128", ScaleMode.VEC128_32F, ScaleMode.VEC128_32F),
        ("128x128", ScaleMode.VEC128_32F, ScaleMode.BLK128x128_32F),
        ("mxfp8", ScaleMode.VEC32_UE8M0, ScaleMode.VEC32_UE8M0),
        ("nvfp4", ScaleMode.VEC16_UE4M3, ScaleMode.VEC16_UE4M3),
    ],
)
def test_scales_swap_with_their_operands(library, mode, of_a, of_b, fast_accum):
    described = Descriptors(library, problem(SHAPE, scale_mode=mode, fast_accum=fast_accum, epilogue="bias"))
    get = partial(read_operation, described)
    assert (get(Matmul.B_SCALE_MODE), get(Matmul.A_SCALE_MODE)) == (of_a, of_b)
    assert get(Matmul.FAST_ACCUM) == fast_accum
    assert described.pointers == [Matmul.B_SCALE_POINTER, Matmul.A_SCALE_POINTER, Matmul.BIAS_POINTER]
    assert all(map(get, described.pointers))


@pytest.mark.parametrize(
    ("mode", "cards", "first"),
    [
        ("tensor", [ADA, HOPPER, BLACKWELL], 120000),
        ("row", [HOPPER], 120900),
        ("1x128", [HOPPER], 120900),
        ("128x128", [HOPPER], 120900),
        ("mxfp8", [BLACKWELL], 120800),
        ("nvfp4", [BLACKWELL], 120800),
    ],
)
def test_scale_modes_are_gated_on_the_card_and_the_version(mode, cards, first):
    scaled = problem(SHAPE, scale_mode=mode)
    for card in (AMPERE, ADA, HOPPER, BLACKWELL):
        if card in cards:
            check_supported(scaled, card, first)
            version, message = first - 1, f"{mode} needs cuBLASLt 12.{first // 100 % 100}.0; this is"
        else:
            version, message = 130100, f"{mode} needs compute capability .* has {card[0]}.{card[1]}"
        with pytest.raises(UnsupportedError, match=message):
            check_supported(scaled, card, version)


@pytest.mark.parametrize(
    ("refused", "allowed", "message"),
    [
        (problem(SHAPE, dtype="fp8", layout="nn"), problem(SHAPE, dtype="fp8"), "layout nt"),
        (problem("16x32x24", dtype="fp8"), problem("16x32x24"), "multiple of 16"),
        (problem("6x32x128", scale_mode="1x128"), problem("6x32x128", scale_mode="row"), "multiples of 4"),
        (problem((2, 2, 2**30)), problem((2, 2, 2**30 - 1)), "2 GiB"),
        (problem((2**30, 2, 2), layout="tn"), problem((2**30, 2, 2)), "2 GiB"),
        (problem((2, 2**29, 2), out_dtype="fp32"), problem((2, 2**29, 2)), "2 GiB"),
    ],
    ids=str,
)
def test_shapes_that_the_manual_rules_out_are_refused_by_name(refused, allowed, message):
    check_supported(allowed, HOPPER, 130100)
    with pytest.raises(UnsupportedError, match=message):
        check_supported(refused, HOPPER, 130100)
