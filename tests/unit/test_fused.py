"""The fused products on CPU tensors, their problems, their test data, and what they would launch."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lt_tuner
from lt_tuner import InputError, dispatcher
from lt_tuner.adapters.pytorch import tf32
from lt_tuner.errors import MissError, UnsupportedError
from lt_tuner.ops import OPERATIONS
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.fusion import fusion_of
from lt_tuner.problems.rules import over_range
from lt_tuner.store import cache_file
from lt_tuner.workloads import Workload
from tests.fused_data import FORMATS, FUSIONS, MIXTURES, fused_case
from tests.helpers import offset, padded, problem
from tests.kernel_cases import AMPERE, FUSED, HOPPER, MANY_ROWS, WIDE_CASES
from tests.unit.records import H200, record
from tests.unit.test_kernel_configs import guessed_kernel, sizes

PROBLEMS = [each for problems in FUSED.values() for each in problems] + list(MANY_ROWS)


def read(path):
    return {each.problem: each.count for each in Workload(files=[path]).entries(ProblemOptions())}


@pytest.fixture
def recorded(tmp_path):
    def run(case):
        with lt_tuner.record(tmp_path / "shapes.json"):
            results = case.run()
        case.check(results)
        return read(tmp_path / "shapes.json")

    return run


@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_right_and_is_one_problem(recorded, kind, fusion):
    (tuned,) = recorded(case := fused_case(kind, fusion, rows=(2, 3), biased=[0]))
    found = fusion_of(tuned)
    assert (tuned.m, found.widths, found.glu) == (6, tuple(map(len, case.values)), case.gate)
    assert (found.norm, found.residual) == ("norm" in fusion, "residual" in fusion)
    assert all(each.is_contiguous() for each in case.run())


@pytest.mark.parametrize(("kinds", "fusion"), MIXTURES, ids=str)
def test_siblings_of_several_formats_are_one_problem(recorded, kinds, fusion):
    (tuned,) = recorded(fused_case(kinds, fusion, biased=[1]))
    assert (tuned.op, len(set(fusion_of(tuned).modes))) == ("fused_mixed_linear", len(set(kinds)))


@pytest.mark.parametrize(
    ("op", "fusion", "message"),
    [
        ("fused_q4k_linear", "8+8 q4k+q6k", "fused by fused_mixed_linear"),
        ("fused_mixed_linear", "8+8", "each weight's scale mode"),
        ("fused_mixed_linear", "8+8 q4k+q5k+q6k", "each weight's scale mode"),
        ("fused_mixed_linear", "8+8 q4k+nvfp4", "nvfp4 shares no launch"),
        ("fused_mixed_linear", "8+8 q5_0+q2k", "multiple of 256"),
    ],
)
def test_a_wrong_list_of_formats_is_named(op, fusion, message):
    with pytest.raises(InputError, match=message):
        problem("1x16x256" if "q2k" not in fusion else "1x16x288", op=op, fusion=fusion)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_16_bit_weights_are_one_problem_for_up_to_32_rows(recorded, fusion):
    (tuned,) = recorded(fused_case("dense", fusion, rows=(32,)))
    assert (tuned.m, fusion_of(tuned).norm) == (32, "norm" in fusion)


@pytest.mark.parametrize(("kind", "m"), [("q4k", 17), ("int4", 600), ("row", 384)])
def test_quantised_weights_are_one_problem_for_many_rows(recorded, kind, m):
    (tuned,) = recorded(fused_case(kind, "norm 64 32", rows=(m,), biased=[0]))
    assert (tuned.m, tuned.fusion) == (m, "norm 64+32")


def test_other_cards_than_hopper_leave_many_rows_unfused(recorded, monkeypatch):
    monkeypatch.setattr("lt_tuner.ops.fused.call._has_wgmma", lambda device: False)
    assert [each.op for each in recorded(fused_case("q4k", "norm 64 32", rows=(17,)))] == ["q4k_linear"] * 2
    with pytest.raises(UnsupportedError, match=r"on this card .* up to 16 rows"):
        guessed_kernel("four_bit", fused("17x64x256", "norm", op="fused_q4k_linear"), AMPERE)


@pytest.mark.parametrize(
    ("kinds", "fusion", "settings"),
    [
        ("dense", "norm 64", {"rows": (33,)}),
        ("dense", "64 36", {"rows": (33,)}),
        ("dense", "64 32", {"rows": (17,), "biased": [0]}),
        ("row", "norm 64 32", {"rows": (385,)}),
        ("dense", "norm 60 32", {}),
        ("dense", "norm silu 64 64 residual", {"dtype": torch.float32}),
        (["q4k", "dense", "row"], "norm 64 32 16", {}),
        (["tensor", "128x128"], "silu 264 264", {}),
        ("plain", "norm 64 32", {"k": 48}),
    ],
    ids=str,
)
def test_what_is_not_one_launch_is_its_ordinary_products(recorded, kinds, fusion, settings):
    counts = recorded(case := fused_case(kinds, fusion, **settings))
    assert sum(counts.values()) == len(case.weights)
    assert not any(each.fusion for each in counts)


@pytest.mark.parametrize(
    ("fusion", "fused_part"),
    [
        ("64 32 32", "64+32+32"),
        ("norm 64 32", "64+32"),
        ("norm silu 64 64 residual", "64+64"),
        ("norm 72 residual", "residual"),
    ],
)
def test_above_32_rows_siblings_or_a_residual_are_one_problem(
    solvers, cpu_dispatcher, tmp_path, fusion, fused_part
):
    fused_case("dense", fusion, rows=(5, 7), biased=range(3)).check()
    cpu_dispatcher.write_misses(tmp_path / "misses.json")
    assert [(each.m, each.fusion) for each in read(tmp_path / "misses.json") if each.fusion] == [
        (35, fused_part)
    ]


@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_vector_and_no_rows(fusion, rows):
    fused_case("dense", fusion, rows).check()


@pytest.mark.parametrize("view", [offset, padded])
def test_each_tensor_may_be_a_view(view):
    case = fused_case("dense", "norm silu 72 72 residual", biased=[0, 1])
    norm, residual = case.extras["norm"], case.extras["residual"]
    extras = {"norm": norm._replace(weight=view(norm.weight)), "residual": view(residual)}
    replace(case, x=view(case.x), weights=list(map(view, case.weights)), extras=extras).check()


def test_out_may_be_the_residual():
    case = fused_case("dense", "norm 72 residual")
    stream = case.extras["residual"].clone()
    assert case.run(residual=stream, out=stream)[0] is stream
    case.check([stream])


def test_several_results_go_to_their_own_outs():
    case = fused_case("row", "norm 64 32")
    outs = [torch.empty(3, n, dtype=torch.bfloat16) for n in (64, 32)]
    assert all(result is out for result, out in zip(case.run(out=outs), outs, strict=True))
    case.check(outs)


def test_a_norm_of_the_largest_fp16_does_not_overflow():
    case = fused_case("dense", "norm 72", dtype=torch.float16)
    replace(case, x=case.x.sign() * 65504).check()


def test_autocast_has_no_effect():
    case = fused_case("dense", "norm silu 72 72", dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        results = case.run()
    case.check(results)


@pytest.mark.parametrize("fusion", ["norm 64 32", "norm gelu 40 40 residual"])
def test_gradients_are_those_of_the_formula(fusion):
    case = fused_case("dense", fusion, dtype=torch.float32, biased=[1])
    leaves = [each.requires_grad_() for each in (case.x, case.biases[1], case.extras["norm"].weight)]
    found, expected = (
        torch.autograd.grad(sum(each.square().sum() for each in results), leaves)
        for results in (case.run(), case.expected())
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_untuned_more_rows_replay_the_ordinary_products_plans(solvers, tune, cpu_dispatcher):
    solvers(("right", 50))
    tune(problem("40x64x512", layout="nt", dtype="bf16"))
    fused_case("dense", "norm silu 64 64", rows=(40,)).check()
    assert (cpu_dispatcher.stats()["hits"], cpu_dispatcher.stats()["misses"]) == (2, 1)
    cpu_dispatcher.configure(strict=True)
    with pytest.raises(MissError, match="3x128x512"):
        fused_case("dense", "norm silu 64 64").run()


def test_a_record_that_promises_bits_runs_in_place_of_the_fusion(solvers, tune, cpu_dispatcher):
    solvers(("as_torch", 50), torch="as_torch")
    tune(problem("3x64x512", layout="nt", dtype="bf16"), match_torch=True)
    fused_case("dense", "norm silu 64 64").check()
    assert (cpu_dispatcher.stats()["hits"], cpu_dispatcher.stats()["misses"]) == (2, 0)


X, WEIGHT = torch.ones(2, 32).half(), torch.ones(8, 32).half()
NORM = dispatcher.RMSNorm(X[0])


def fused(shape, fusion, **options):
    return problem(shape, **{"op": "fused_linear", "fusion": fusion, **options})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dispatcher.fused_linear(None, WEIGHT), "x must be a tensor"),
        (lambda: dispatcher.fused_linear(X, "w"), "must be a tensor, not str"),
        (lambda: dispatcher.fused_linear(X, WEIGHT.T), r"weight must be torch.float16 \(N, 32\)"),
        (lambda: dispatcher.fused_linear(X, WEIGHT.bfloat16()), "not torch.bfloat16"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, X[0]), r"bias must be torch.float16 \(8,\)"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, norm=X[0]), "must be a dispatcher.RMSNorm"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, norm=NORM._replace(weight=X)), r"norm.weight .* \(32,\)"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, norm=NORM._replace(eps=-1)), "eps not negative"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, norm=NORM._replace(eps=None)), "finite numbers"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, residual=X), r"residual must be torch.float16 \(2, 8\)"),
        (lambda: dispatcher.fused_linear(X, WEIGHT, residual=1.0), "residual must be a tensor"),
        (lambda: dispatcher.fused_linear(X, WEIGHT.to("meta")), "cpu and meta"),
        (lambda: dispatcher.gated_linear(X, WEIGHT, WEIGHT[:4]), "as many rows, not 8 and 4"),
        (lambda: dispatcher.gated_linear(X, WEIGHT, WEIGHT, activation="relu"), "'gelu_tanh', not 'relu'"),
        (lambda: dispatcher.gated_linear(X, WEIGHT, WEIGHT, activation=None), "activation must be one of"),
        (lambda: dispatcher.multi_linear(X, WEIGHT), "a list or a tuple of weights"),
        (lambda: dispatcher.multi_linear(X, []), "from 1 to 4 weights, not 0"),
        (lambda: dispatcher.multi_linear(X, [WEIGHT] * 5), "from 1 to 4 weights, not 5"),
        (lambda: dispatcher.multi_linear(X, [WEIGHT] * 2, [None]), "biases must be a list or a tuple of 2"),
        (lambda: fused("1x64x64", None), "needs a fusion"),
        (lambda: fused("1x64x64", "layernorm"), "layernorm"),
        (lambda: fused("1x64x64", "32+16"), r"rows of all its weights, 32\+16"),
        (lambda: fused("1x63x64", "silu"), "rows of all its weights"),
        (lambda: fused("1x64x64", "silu gelu"), "one activation or one list of widths"),
        (lambda: fused("1x64x64", "60+4"), "multiple of 8"),
        (lambda: fused("1x64x64", "32+32 residual"), "a single result"),
        (lambda: fused("33x64x64", "norm"), "up to 32 rows"),
        (lambda: fused("385x64x256", "32+32", op="fused_fp8_linear"), "up to 384 rows"),
        (lambda: fused("33x64x60", "32+32"), "K and every width must be multiples of 8"),
        (lambda: fused("1x64x64", "norm", dtype="fp32"), "fp32 is fused only above 16 rows"),
        (lambda: fused("40x64x64", "48+16", dtype="fp32"), "siblings of one width"),
        (lambda: fused("40x64x64", "residual", out_dtype="fp32"), "one of fp16, bf16 and fp32"),
        (lambda: fused("1x64x64", "norm", layout="nn"), "layout nt"),
        (lambda: fused("1x64x48", "norm", op="fused_nvfp4_linear"), "multiple of 64"),
        (lambda: problem("1x64x64", fusion="norm"), "matmul takes no fusion"),
        (lambda: over_range(fused("8x64x64", "norm"), 1, batch_invariant=True), "its ordinary products"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("spelled", ["norm,64+32+32", "64 + 32 + 32, RMSNorm", "norm 2^6+32+32"])
def test_a_fusion_has_one_key_however_it_is_spelled(spelled):
    assert fused("1x128x64", spelled).fusion == "norm 64+32+32"


def test_the_problems_come_back_from_an_export(command, cache, tmp_path):
    cache_file.save(cache, H200, *map(record, PROBLEMS))
    command("export", "--cache", cache, "-o", tmp_path / "all.csv")
    assert set(read(tmp_path / "all.csv")) == set(PROBLEMS)


def filled(tuned, gate):
    """Its operands, and the reference's result."""
    operation = OPERATIONS[tuned.op]
    operands, expected = operation.zeros(tuned, "cpu"), operation.output_spec(tuned).zeros("cpu")
    gate.fill(operands, torch.Generator().manual_seed(0))
    operation.reference(tuned, operands, expected)
    return operands, expected


@pytest.mark.parametrize("tuned", PROBLEMS, ids=str)
def test_the_public_call_is_the_searched_problem_and_agrees_with_the_reference(tuned):
    operation = OPERATIONS[tuned.op]
    gates = operation.gates(tuned)
    assert gates[0].exact
    for gate in (gates[0], gates[-1]):
        operands, expected = filled(tuned, gate)
        function, options, tensors = operation.example(tuned, operands)
        with tf32(tuned.dtype == "tf32"):
            call = function.describe(tensors, *options)
        assert (call.problem, call.ready) == (tuned, True)
        assert len(expected.unique()) > 10
        # Apart, each product is rounded before the gate or the residual.
        error = (call.through_torch(*tensors).view_as(expected).double() - expected).norm()
        assert error <= 2 * torch.finfo(expected.dtype).eps * expected.double().norm()


@pytest.mark.parametrize("wrong", ["b0", "b1", "bias0", "bias1", "norm", "residual"])
def test_the_exact_gate_depends_on_the_end_of_every_operand(wrong):
    tuned = fused("16x128x1024", "norm silu residual", epilogue="bias")
    operation = OPERATIONS[tuned.op]
    operands, right = filled(tuned, operation.gates(tuned)[0])
    operands[wrong][(-1,) * operands[wrong].dim()] += operands[wrong].abs().max()
    operation.reference(tuned, operands, other := torch.empty_like(right))
    assert not torch.equal(right, other)


def test_a_range_checks_each_m_against_the_first_rows_of_every_result():
    tuned = fused("7x56x256", "norm 24+8+24")
    operation = OPERATIONS[tuned.op]
    operands, whole = filled(tuned, operation.gates(tuned)[-1])
    fewer = operation.output_spec(tuned.at(3)).zeros("cpu")
    operation.reference(tuned.at(3), {**operands, "a": operands["a"][:, :3]}, fewer)
    assert torch.equal(operation.first_rows(tuned, whole, 3), fewer)


@settings(max_examples=300)
@given(
    sizes(4),
    st.lists(sizes(14).map(lambda eights: 8 * eights), min_size=1, max_size=4),
    sizes(8).map(lambda blocks: 256 * blocks),
    st.sampled_from(
        [(name, each) for name, problems in FUSED.items() for each in problems if name != "mixed"]
    ),
    st.sampled_from(["norm", "norm silu", "gelu residual"]),
    st.sampled_from([AMPERE, HOPPER]),
)
def test_every_fused_product_has_a_default_that_its_solver_accepts(m, widths, k, example, words, card):
    (name, like), siblings = example, words == "norm"
    fusion = f"norm {'+'.join(map(str, widths))}" if siblings else words
    options = {key: getattr(like, key) for key in ("op", "dtype", "epilogue")}
    tuned = fused((m, sum(widths) if siblings else 2 * widths[0], k), fusion, **options)
    kernel = guessed_kernel(name, tuned, card)
    assert kernel.blocks % kernel.cluster == 0
    assert kernel.cluster == 1 or card is HOPPER


@settings(max_examples=200)
@given(sizes(13), sizes(8).map(lambda blocks: 256 * blocks), st.sampled_from(WIDE_CASES), st.integers(4, 132))
def test_many_rows_have_a_default_on_any_share_of_a_hopper(m, k, example, sm_count):
    name, like = example
    tuned = replace(like, m=min(m, 384) if name == "fp8" else m, k=k)
    kernel = guessed_kernel(name, tuned, replace(HOPPER, sm_count=sm_count))
    assert kernel.blocks % kernel.cluster == 0


@settings(max_examples=500)
@given(
    sizes(5),
    sizes(17),
    sizes(16),
    st.sampled_from(["norm", "residual", "silu", "norm gelu"]),
    st.sampled_from([AMPERE, HOPPER]),
)
def test_16_bit_weights_have_a_default_at_any_size(m, half_n, k, fusion, card):
    kernel = guessed_kernel("gemv", fused((m, 2 * half_n, k + 1), fusion), card)
    assert kernel.cluster == 1 or card is HOPPER
