"""`experts` and `grouped_matmul` on a CPU: their formula, their arguments, their problems and their gates."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lt_tuner
from lt_tuner import InputError, dispatcher
from lt_tuner.dispatcher import QuantizedWeight
from lt_tuner.formats.table import FORMATS
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.experts.in_torch import layer
from lt_tuner.ops.verify import Verifier
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.experts import stacks_of
from lt_tuner.solvers.base import Plan
from lt_tuner.tuning.worker.buffers import copies_to_rotate
from lt_tuner.workloads import Workload
from tests.experts_data import (
    E4M3,
    ROUTINGS,
    expected_groups,
    expected_layer,
    in_fp8,
    layer_inputs,
    swiglu_oai,
)
from tests.format_data import decoded_by_owner
from tests.helpers import integers, problem
from tests.integer_data import random_layer
from tests.kernel_cases import AMPERE, EXPERTS, GROUPED, HOPPER, QUANTIZED_EXPERTS, experts, grouped

CPU = torch.device("cpu")


@pytest.mark.parametrize("routing", ROUTINGS)
def test_every_routing(routing):
    ROUTINGS[routing](*(given := layer_inputs(9, 37, 21, 5, 3)))
    assert torch.equal(dispatcher.experts(*given), expected_layer(*given))


@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", partial(F.gelu, approximate="tanh"))],
)
def test_each_activation_and_its_gradients(name, activation):
    shapes = (2, 3, 16), (4, 12, 16), (4, 16, 6), (2, 3, 2)
    x, gate_up, down, weights = given = [
        torch.randn(each, dtype=torch.float64).requires_grad_() for each in shapes
    ]
    ids = torch.randint(-1, 5, (2, 3, 2))
    result = dispatcher.experts(x, gate_up, down, ids, weights, activation=name)
    expected = expected_layer(x, gate_up, down, ids, weights, lambda gate, up: activation(gate) * up)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), given) for each in (result, expected))
    )


@pytest.mark.parametrize("mode", ["tensor", "row", "128x128"])
def test_fp8_weights_with_scales_in_each_of_their_shapes(mode):
    x, *stacks, ids, weights = layer_inputs(5, 200, 128, 3, 2)
    (gate_up, first), (down, second) = (in_fp8(each, mode) for each in stacks)
    expected = expected_layer(x, first, second, ids, weights)
    for change in (torch.clone, torch.squeeze, torch.Tensor.bfloat16):
        given = (dispatcher.FP8Weight(each.codes, change(each.scales)) for each in (gate_up, down))
        assert torch.equal(dispatcher.experts(x, *given, ids, weights), expected)


def test_biases_and_gpt_osss_clamp():
    x, gate_up, down, first, last = (
        torch.randn(each).double() for each in ((7, 16), (3, 12, 16), (3, 16, 6), (3, 12), (3, 16))
    )
    ids, weights = torch.randint(-1, 4, (7, 2)), torch.rand(7, 2).double()
    options = {"gate_up_bias": first, "down_bias": last, "swiglu_limit": 2.5, "swiglu_alpha": 1.3}
    torch.testing.assert_close(
        dispatcher.experts(x, gate_up, down, ids, weights, activation="swiglu_oai", **options),
        expected_layer(x, gate_up, down, ids, weights, partial(swiglu_oai, 2.5, 1.3), (first, last)),
    )


def test_int4_experts_that_differ_in_zeros_and_order_make_one_stack():
    schemes = {}, {"sym": False}, {"desc_act": True}
    stored, values = zip(
        *(random_layer("compressed-tensors", 16, 96, group_size=32, **each) for each in schemes), strict=True
    )
    names = FORMATS["int4"].stored + FORMATS["int4"].optional
    stack = QuantizedWeight.stack(
        QuantizedWeight.from_stored("int4", *map(each.get, names)) for each in stored
    )
    assert torch.equal(stack.dequantize(torch.float64), torch.stack(values))
    for matrices, message in [
        ([], "one or more"),
        ([stack], "one or more"),
        ([stack.unbind()[0], QuantizedWeight.quantize(values[0], "q8_0")], "must be alike"),
        (
            [QuantizedWeight.quantize(values[0].to(each), "int4") for each in (torch.half, torch.bfloat16)],
            "of one kind",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            QuantizedWeight.stack(matrices)


@pytest.mark.parametrize(
    ("low", "high", "mode"), [(0, 9, "mxfp4"), (150, 174, "mxfp4"), (90, 160, "mxfp4_wide")]
)
def test_mxfp4_keeps_scales_beyond_fp16s_range(low, high, mode):
    stored = torch.randint(256, (9, 48), dtype=torch.uint8), torch.linspace(low, high, 27).byte().view(9, 3)
    weight = QuantizedWeight.from_stored("mxfp4", *stored)
    assert weight.kind.check(weight.codes, weight.scales, "plain") == mode
    assert torch.equal(weight.dequantize(torch.float64), decoded_by_owner("mxfp4", stored))
    stack = QuantizedWeight.stack([QuantizedWeight.quantize(torch.ones(9, 96), "mxfp4"), weight])
    assert all(torch.equal(ours[1], given) for ours, given in zip(stack.stored(), stored, strict=True))
    for exponent, message in ((255, "NaN"), (254, r"at most 2\^100")):
        with pytest.raises(InputError, match=message):
            QuantizedWeight.from_stored(
                "mxfp4", stored[0], torch.tensor([exponent, 127, 127] * 9).byte().view(9, 3)
            )


def test_no_tokens_and_no_slots():
    x, gate_up, down, ids, weights = layer_inputs(3, 8, 4, 2, 2)
    assert dispatcher.experts(x[:0], gate_up, down, ids[:0], weights[:0]).shape == (0, 8)
    assert torch.equal(dispatcher.experts(x, gate_up, down, ids[:, :0], weights[:, :0]), torch.zeros_like(x))
    assert torch.equal(
        dispatcher.experts(x[0], gate_up, down, ids[0], weights[0]),
        expected_layer(x, gate_up, down, ids, weights)[0],
    )


def fp8(stack, *shape):
    return dispatcher.FP8Weight(stack.to(E4M3), torch.ones(shape))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"x": given["x"][:, 1:]}, r"x must be \(\.\.\., 8\)"),
        (lambda given: {"x": given["x"].float()}, "must have x's type"),
        (lambda given: {"gate_up": given["gate_up"].mT}, r"gate_up must be \(E, 2I, H\)"),
        (lambda given: {"ids": given["ids"][1:]}, "a row for each of x's"),
        (lambda given: {"ids": given["weights"], "weights": given["ids"]}, "ids must be int32 or int64"),
        (lambda given: {"ids": [[0, 1]]}, "ids must be a tensor"),
        (lambda given: {"activation": "relu"}, "activation must be one of"),
        (lambda given: {"down": given["down"].to("meta")}, "on one device"),
        (lambda given: {"down": fp8(given["down"], 2)}, "or both be quantised"),
        (lambda given: {name: given[name].to(E4M3) for name in ("gate_up", "down")}, "each be an FP8Weight"),
        (
            lambda given: {"gate_up": fp8(given["gate_up"], 2, 5), "down": fp8(given["down"], 2)},
            r"takes scales of \(E,\)",
        ),
        (lambda given: {"gate_up": given["gate_up"].chunk(2, 1)}, "as must a pair of gate and up"),
        (lambda given: {"down_bias": given["down"][..., 0]}, "both gate_up_bias and down_bias"),
        (
            lambda given: dict.fromkeys(("gate_up_bias", "down_bias"), given["down"][..., 0]),
            "the bias of gate_up",
        ),
        (lambda given: {"swiglu_limit": float("nan")}, "finite and positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = dict(zip(("x", "gate_up", "down", "ids", "weights"), layer_inputs(3, 8, 3, 2, 2), strict=True))
    with pytest.raises(InputError, match=message):
        dispatcher.experts(**given | change(given))


@pytest.mark.parametrize(
    ("offsets", "ends"), [([2, 2, 7], [2, 2, 7]), ([-1, 5, 3], [0, 5, 5]), ([8, 99, 99], [8, 9])]
)
def test_a_grouped_product_reads_any_offsets_as_the_kernel_does(offsets, ends):
    a, b = integers(9, 5), integers(3, 5, 7)
    a[ends[-1] :] = torch.nan
    assert torch.equal(dispatcher.grouped_matmul(a, b, torch.tensor(offsets)), expected_groups(a, b, ends))


def test_a_grouped_products_bad_arguments_are_named():
    a, b, offsets = integers(9, 5), integers(3, 5, 7), torch.tensor([1, 2, 9])
    for given, message in [
        ((a, b.mT, offsets), r"takes a \(M, K\), b \(E, K, N\)"),
        ((a, b, offsets[1:]), r"offsets \(E,\)"),
        ((a, b.float(), offsets), "must share"),
        ((a, b, offsets.float()), "int32 or int64"),
    ]:
        with pytest.raises(InputError, match=message):
            dispatcher.grouped_matmul(*given)


def test_a_traces_grouped_product_is_read(tmp_path):
    a, b = integers(5, 16, dtype=torch.bfloat16), integers(3, 16, 24, dtype=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as profile:
        F.grouped_mm(a, b, offs=torch.tensor([1, 2, 5], dtype=torch.int32))
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    entries = Workload(files=[tmp_path / "trace.json"]).entries(ProblemOptions())
    assert [each.problem for each in entries] == [grouped("5x24x16", 3, dtype="bf16")]


def test_calls_are_recorded_and_read_back(tmp_path):
    x, gate_up, down, ids, weights = layer_inputs(5, 16, 8, 3, 2, torch.bfloat16)
    offsets = torch.tensor([1, 2, 5], dtype=torch.int32)
    with lt_tuner.record(tmp_path / "shapes.json"):
        dispatcher.experts(x, fp8(gate_up, 3, 16), fp8(down, 3, 16), ids, weights, activation="gelu")
        F.grouped_mm(x, gate_up.mT, offs=offsets)
    entries = Workload(files=[tmp_path / "shapes.json"]).entries(ProblemOptions())
    assert {each.problem for each in entries} == {
        experts("5x16x16", 3, 2, op="fp8_experts", dtype="bf16", scale_mode="row", fusion="gelu"),
        grouped("5x16x16", 3, dtype="bf16", layout="nt"),
    }


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("1x64x64", {"op": "experts", "experts": 8}, "needs the option top_k, as in --top-k"),
        ("1x64x64", {"op": "grouped_matmul"}, "needs the option experts"),
        ("1x64x64", {"experts": 8}, "matmul takes no experts"),
        ("1x64x64", {"op": "grouped_matmul", "experts": 8, "top_k": 2}, "does not take top_k"),
        ("9x64x64", {"op": "grouped_matmul", "experts": 8, "layout": "tn"}, "row-major"),
        ("1x63x64", {"op": "moe", "experts": 8, "top_k": 2}, "must be even"),
        ("1x64x64", {"op": "moe", "experts": 8, "top_k": 2, "fusion": "norm silu"}, "an activation alone"),
        ("1x64x64", {"op": "moe", "experts": 8, "top_k": 2, "scale_mode": "128x128"}, "multiple of 128"),
        ("1x64x64", {"op": "moe", "experts": 8, "top_k": 2, "epilogue": "relu"}, "does not take epilogue"),
        ("1x64x256", {"op": "moe", "experts": 8, "top_k": 2, "scale_mode": "Q4_K"}, "have 32 inputs"),
        ("1x64x64", {"op": "moe", "experts": 8, "top_k": 2, "scale_mode": "mxfp4_wide"}, "need x in bf16"),
        (
            "1x64x64",
            {"op": "fp8_experts", "experts": 8, "top_k": 2, "scale_mode": "g32"},
            "takes the scale modes",
        ),
        ("1x64x64", {"op": "moe", "experts": 5000, "top_k": 2}, "4,096 experts"),
        ("2^24x64x64", {"op": "moe", "experts": 8, "top_k": 2}, "at most 16,777,216"),
    ],
)
def test_a_problem_that_cannot_be_tuned_says_why(shape, options, message):
    with pytest.raises(InputError, match=message):
        problem(shape, **options)


@pytest.mark.parametrize("tuned", [*EXPERTS[1::2], *QUANTIZED_EXPERTS[3::3], *GROUPED[2:5]], ids=str)
def test_torchs_own_formula_passes_every_gate(tuned):
    operation = OPERATIONS[tuned.op]
    verifier, plan = Verifier(tuned, operation, CPU), operation.solvers["torch"].build(tuned, {}, CPU)
    assert [verifier.check(plan, gate) for gate in verifier.gates] == [None] * len(verifier.gates)


def _once_each(given):
    given["weights"][:, 1:] *= given["ids"][:, 1:] != given["ids"][:, :1]


def _a_fixed_capacity(given):
    counts = (
        F.one_hot(given["ids"].flatten().clamp(0, 5))
        .cumsum(0)
        .gather(1, given["ids"].view(-1, 1).clamp(0, 5))
    )
    given["ids"][counts.view_as(given["ids"]) > 30] = -1


@pytest.mark.parametrize(
    ("fault", "gate"),
    [
        (lambda given: given["a"][..., -1].zero_(), "exact"),
        (lambda given: given["down"][..., -1].zero_(), "exact"),
        (lambda given: given.update(weights=given["weights"].flip(1)), "exact"),
        (_once_each, "skewed"),
        (_a_fixed_capacity, "skewed"),
        (lambda given: given["ids"].clamp_(0, 5), "empty"),
        (lambda given: given["a"].add_(0 * given["a"].roll(1, 1)), "empty"),
        (lambda given: given.update(weights=given["weights"].to(torch.float8_e5m2).float()), "random"),
    ],
)
def test_each_kind_of_fault_fails_its_own_gate(fault, gate):
    def run(out, operands, workspace):
        fault(given := {name: each.clone() for name, each in operands.items()})
        out.copy_(layer(stacks_of(verifier.problem), "silu", {}, torch.matmul, given | {"a": given["a"][0]}))

    verifier = Verifier(experts("40x96x200", 6, 2), OPERATIONS["experts"], CPU)
    assert next(each.name for each in verifier.gates if verifier.check(Plan(run, "faulty"), each)) == gate


def test_timing_rotates_by_the_experts_that_a_call_reads():
    one_token, operation = experts("1x1024x1024", 64, 2), OPERATIONS["experts"]
    assert operation.rotated_bytes_read(one_token) == 2 * 3 * 2**20
    assert copies_to_rotate(operation, one_token, 50 * 2**20) == 25


@pytest.mark.parametrize("card", [HOPPER, AMPERE])
@pytest.mark.parametrize("mode", [None, "row", "128x128", "g128", "q6_k", "g32_desc_act"])
def test_every_size_has_a_default(card, mode):
    solver = OPERATIONS["experts"].solvers["experts"]
    for m in (1, 2, 4, 7, 16, 17, 128, 500, 70_000):
        for sizes, count, top_k in [
            ("256x16", 1, 1),
            ("1536x2048", 128, 8),
            ("28672x4096", 8, 2),
            ("1024x2880", 512, 10),
            ("256x100", 20, 16),
        ]:
            if mode not in (None, "row", "128x128") and count not in (128, 8):
                continue
            tuned = experts(f"{m}x{sizes}", count, top_k, scale_mode=mode)
            assert solver.kernels(tuned, card, solver.checked(tuned, card, solver.guess(tuned, card)))
