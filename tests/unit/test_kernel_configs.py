"""What the kernel solvers offer and accept, for cards that need not be here."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lt_tuner.errors import CacheError, UnsupportedError
from lt_tuner.kernels.arguments import Arguments
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems.fusion import TOKEN_MULTIPLE
from lt_tuner.problems.problem import round_up
from lt_tuner.solvers.base import Bindings
from tests.helpers import problem
from tests.kernel_cases import AMPERE, BLACKWELL, HOPPER, scan

CARDS = st.sampled_from([AMPERE, HOPPER])
GEMV = OPERATIONS["matmul"].solvers["gemv"]


def sizes(most_bits):
    return st.integers(0, most_bits).flatmap(lambda bits: st.integers(2**bits // 2 + 1, 2**bits))


def guessed_kernel(name, tuned, card):
    solver = OPERATIONS[tuned.op].solvers[name]
    return solver.kernel(tuned, card, solver.checked(tuned, card, solver.guess(tuned, card)))


@given(st.integers(1, 128), sizes(15), sizes(13))
def test_tiles_that_split_k_all_run_at_once(m, eights_of_n, eights_of_k):
    kernel = guessed_kernel("split_k", problem((m, 8 * eights_of_n, 8 * eights_of_k), layout="nt"), HOPPER)
    assert kernel.blocks <= kernel.cluster * HOPPER.clusters_at_once(kernel.cluster)


@given(sizes(14), sizes(9), sizes(7), CARDS)
def test_rows_that_share_a_plan_have_the_same_default(m, tiles, groups, card):
    tuned = problem((32 + m, 64 * tiles, 128 * groups), op="int4_linear")
    solver = OPERATIONS[tuned.op].solvers["decoding"]
    assert solver.guess(tuned, card) == solver.guess(tuned.at(round_up(tuned.m, TOKEN_MULTIPLE)), card)


def test_a_plan_for_one_row_leaves_block_scales_to_the_plans_for_many():
    tuned = problem((1, 576, 1024), op="w8a16_linear", scale_mode="128x128")
    kernels = [guessed_kernel("fp8", tuned.at(m), card) for m in (1, 100) for card in (AMPERE, HOPPER)]
    assert [dict(each.variant.defines)["BLOCKWISE"] for each in kernels] == [0, 0, 1, 1]


@settings(max_examples=500)
@given(
    sizes(4),
    sizes(18),
    sizes(18),
    sizes(9),
    st.sampled_from(["bf16", "fp32"]),
    st.sampled_from(["nn", "nt"]),
    CARDS,
)
def test_every_gemv_has_a_default_that_its_solver_accepts(m, n, k, batch, dtype, layout, card):
    kernel = guessed_kernel("gemv", problem((m, n, k), batch=batch, dtype=dtype, layout=layout), card)
    assert kernel.blocks % kernel.cluster == 0
    assert kernel.cluster == 1 or card is HOPPER


@settings(max_examples=300)
@given(sizes(18), sizes(14), sizes(9), st.sampled_from(["plain", "tiled"]), CARDS)
def test_every_nvfp4_gemv_has_one(m, sixteens, batch, layout, card):
    tuned = problem((m, 16 * sixteens), op="nvfp4_gemv", batch=batch, scale_layout=layout)
    kernel = guessed_kernel("nvfp4_gemv", tuned, card)
    rows, blocks = dict(kernel.variant.defines)["BLOCK_ROWS"], kernel.blocks // batch // kernel.cluster

    def first_row(block):
        four = block * rows // 4
        return four // 32 * 128 + four % 32 if layout == "tiled" else block * rows

    assert first_row(blocks - 1) < m <= first_row(blocks)


@settings(max_examples=1000)
@given(
    st.just(1) | sizes(10),
    sizes(18),
    st.just(1) | sizes(8),
    st.sampled_from(["fp16", "fp32", "int32", "int64"]),
    st.booleans(),
)
def test_every_scan_has_one_within_the_limit_on_scratch_memory(outer, length, inner, dtype, widens):
    out_dtype = {"fp16": "fp32", "int32": "int64"}.get(dtype, dtype) if widens else dtype
    assert guessed_kernel("scan", scan((outer, length, inner), dtype, out_dtype), HOPPER).blocks > 0


@pytest.mark.parametrize(
    "change",
    [
        {"warps": "4"},
        {"warps": "4\n#define X"},
        {"warps": 4.0},
        {"warps": True},
        {"warps": 17},
        {"warps": [4]},
        {"kernel": "../clear"},
        {"more": 1},
    ],
    ids=str,
)
def test_nothing_outside_the_lists_reaches_the_compiler(change):
    tuned = problem("1x4096x4096", layout="nt")
    with pytest.raises(CacheError, match="no such config"):
        GEMV.checked(tuned, HOPPER, {**GEMV.guess(tuned, HOPPER), **change})


@pytest.mark.parametrize(
    "tuned",
    [
        problem("17x64x64"),
        problem("4x64x64", layout="tn"),
        problem("4x64x64", dtype="int8"),
        problem("1x1x2000000000"),
    ],
    ids=str,
)
def test_what_gemv_does_not_take_is_refused_with_a_reason(tuned):
    with pytest.raises(UnsupportedError, match="gemv"):
        GEMV.choices(tuned, HOPPER)


@pytest.mark.parametrize(
    ("strides", "access"),
    [
        (None, 16),
        ((4096, 32, 512, 4), 16),
        ((4104, 32, 512, 4), 8),
        ((4096, 33, 512, 4), 1),
        ((4096, 0, 513, 0), 8),
    ],
)
def test_batch_strides_decide_how_wide_the_nvfp4_loads_are(strides, access):
    tuned, solver = (
        problem("128x64", op="nvfp4_gemv", batch=2),
        OPERATIONS["nvfp4_gemv"].solvers["nvfp4_gemv"],
    )
    kernel = solver.kernel(
        tuned,
        HOPPER,
        solver.guess(tuned, HOPPER),
        Bindings({"alpha": 2.0}, dict(zip(("a", "b", "scale_a", "scale_b"), strides or (), strict=False))),
    )
    assert dict(kernel.variant.defines)["ACCESS"] == access
    names = "alpha", "m", "stride_a", "stride_x", "stride_scale_a", "stride_scale_x"
    assert [kernel.constants[name] for name in names] == [2.0, 128, *(strides or (4096, 32, 512, 4))]


@pytest.mark.parametrize(
    ("shape", "ours"),
    [("64x64x64", []), ("4x64x64", ["gemv"]), ("64x63x64", ["rewrite"]), ("4x64x63", ["gemv", "rewrite"])],
)
def test_a_record_depends_only_on_the_solvers_that_take_its_problem(shape, ours):
    assert list(OPERATIONS["matmul"].solvers_for(problem(shape))) == ["torch", "cublaslt", *ours]


FOUR_BIT = OPERATIONS["q4k_linear"].solvers["four_bit"]


@settings(max_examples=300)
@given(
    st.sampled_from(["q4k_linear", "q6k_linear", "nvfp4_linear", "nvfp4_matmul", "nvfp4_dual_gemm"]),
    sizes(4) | sizes(16),
    sizes(18),
    sizes(12),
    st.sampled_from([AMPERE, HOPPER, BLACKWELL]),
)
def test_every_four_bit_product_has_a_default_that_its_solver_accepts(op, m, n, units, card):
    kernel = guessed_kernel(
        "four_bit", problem((m, n, units * (256 if op.startswith("q") else 16)), op=op), card
    )
    assert kernel.blocks % kernel.cluster == 0
    assert kernel.shared_bytes <= (99 if card is AMPERE else 227) * 2**10


@pytest.mark.parametrize(
    ("numbers", "on_device", "alphas"),
    [
        ({}, ["ALPHA_B", "ALPHA_B2"], [1, 1]),
        ({"alpha_b": 2.0}, ["ALPHA_B2"], [2, 1]),
        ({"alpha_b2": 0.0}, ["ALPHA_B"], [1, 0]),
        ({"alpha_b": 2.0, "alpha_b2": 0.0}, [], [2, 0]),
    ],
)
def test_an_alpha_that_is_a_number_has_no_address(numbers, on_device, alphas):
    tuned = problem("8x8x16", op="nvfp4_dual_gemm")
    arguments = Arguments(tuned, Bindings(numbers))
    fields = {name: name.upper() for name in OPERATIONS[tuned.op].operand_specs(tuned)}
    assert arguments.fields(fields) == ["A", "B", "B2", "SCALE_A", "SCALE_B", "SCALE_B2", *on_device]
    assert arguments.alphas == alphas


def test_too_long_a_k_is_refused_by_the_four_bit_kernels():
    with pytest.raises(UnsupportedError, match="K up to"):
        FOUR_BIT.choices(problem((1, 1, 2**30 + 256), op="q4k_linear"), HOPPER)
