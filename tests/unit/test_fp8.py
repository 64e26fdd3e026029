"""The FP8 products on CPU tensors, their problems, their test data, and what they launch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lt_tuner import InputError, dispatcher
from lt_tuner.kernels.fp8_cublaslt.fp8_operands import library_problem, rewritten
from lt_tuner.ops import OPERATIONS
from lt_tuner.solvers.base import Bindings
from tests.fp8_data import E4M3, MODES, dequantised, linear_case, quantised
from tests.helpers import problem
from tests.kernel_cases import AMPERE, FP8, FP8_OPERANDS, HOPPER
from tests.scaled import scaled_case
from tests.unit.test_kernel_configs import guessed_kernel, sizes

EVERY_MODE = pytest.mark.parametrize("mode", MODES)
LINEARS = [each for each in (*FP8, *FP8_OPERANDS) if each.op != "scaled_matmul" and each.k < 5000]


@EVERY_MODE
@pytest.mark.parametrize("quantize_x", [True, False])
def test_the_result_is_exact_with_and_without_out(mode, quantize_x):
    (x, *others), expected = linear_case(6, 200, 300, mode, has_bias=True)
    assert torch.equal(dispatcher.fp8_linear(x, *others, quantize_x=quantize_x), expected)
    out = torch.empty_like(expected).view(2, 3, 200)
    assert dispatcher.fp8_linear(x.view(2, 3, 300), *others, quantize_x=quantize_x, out=out) is out
    assert torch.equal(out.view(6, 200), expected)


@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        ((), "tensor"),
        ((1,), "tensor"),
        ((1, 1), "tensor"),
        ((200,), "row"),
        ((200, 1), "row"),
        ((2, 3), "128x128"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu])
def test_scales_are_taken_as_checkpoints_store_them(shape, mode, dtype):
    (x, weight, _), _ = linear_case(3, 200, 300, "tensor")
    scale = 2.0 ** torch.randint(-3, 0, shape)
    call = OPERATIONS["fp8_linear"].functions[0].describe((x, weight, scale.to(dtype)))
    assert (call.problem.scale_mode, call.ready) == (mode, True)
    expected = (x.double() @ dequantised(weight, scale).T).bfloat16()
    assert torch.equal(dispatcher.fp8_linear(x, weight, scale.to(dtype)), expected)


@EVERY_MODE
@pytest.mark.parametrize("shape", [(0, 200, 300), (3, 0, 300), (3, 200, 0)])
def test_an_empty_product(mode, shape):
    (m, n, k), scale = shape, linear_case(*shape, "tensor").tensors[2]
    scale = scale.expand({"tensor": (), "row": (n,), "128x128": (-(-n // 128), -(-k // 128))}[mode])
    x, bias = torch.ones(m, k).half(), torch.arange(n).half()
    assert torch.equal(dispatcher.fp8_linear(x, torch.ones(n, k).to(E4M3), scale, bias), bias.expand(m, n))


X, WEIGHT, SCALE = linear_case(2, 200, 300, "128x128").tensors


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dispatcher.fp8_linear(X.float(), WEIGHT, SCALE), "fp16 or bf16, not torch.float32"),
        (lambda: dispatcher.fp8_linear(X, WEIGHT.half(), SCALE), "weight must be float8_e4m3fn"),
        (lambda: dispatcher.fp8_linear(X, WEIGHT[0], SCALE), r"\(N, K\)"),
        (lambda: dispatcher.fp8_linear(X[:, :128], WEIGHT, SCALE), r"need x of \(\.\.\., 300\)"),
        (lambda: dispatcher.fp8_linear(X, WEIGHT, 0.5), "scale must be a tensor"),
        (lambda: dispatcher.fp8_linear(X, WEIGHT, SCALE.byte()), "scale must be float32"),
        (
            lambda: dispatcher.fp8_linear(X, WEIGHT, SCALE.t()),
            r"\(2, 3\) for blocks of 128x128, not \(3, 2\)",
        ),
        (lambda: dispatcher.fp8_linear(X, WEIGHT, SCALE, X[0]), r"bias must be floating-point \(200,\)"),
        (lambda: dispatcher.fp8_linear(X, WEIGHT, SCALE.to("meta")), "cpu and meta"),
        (lambda: problem("4x8x256", op="fp8_linear", scale_mode="1x128"), "tensor, row, 128x128, not 1x128"),
        (lambda: problem("4x8x256", op="fp8_linear", dtype="fp8"), "activations in fp16 or bf16"),
        (lambda: problem("4x8x256", op="fp8_linear", batch=2), "does not take batch"),
        (lambda: problem("4x8x256", op="w8a16_linear", epilogue="gelu"), "does not take epilogue"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("tuned", LINEARS, ids=str)
def test_the_public_call_is_the_searched_problem_and_passes_its_gates_quantised_or_not(tuned):
    operation = OPERATIONS[tuned.op]
    operands, expected = operation.zeros(tuned, "cpu"), operation.output_spec(tuned).zeros("cpu")
    function, options, tensors = operation.example(tuned, operands)
    call = function.describe(tensors, *options)
    assert (call.problem, call.ready) == (tuned, True)
    assert operation.gates(tuned)[0].exact
    for gate in operation.gates(tuned):
        gate.fill(operands, torch.Generator().manual_seed(0))
        operation.reference(tuned, operands, expected)
        assert len(expected.unique()) > 10
        x, weight, scale, *bias = tensors
        results = [call.through_torch(*tensors)]
        if tuned.op == "fp8_linear":
            rounded = quantised(x, 128 if tuned.scale_mode == "128x128" else tuned.k)
            results.append((rounded @ dequantised(weight, scale).T + sum(bias)).to(x.dtype))
        for result in results:
            torch.testing.assert_close(result.view_as(expected), expected, rtol=gate.rtol, atol=gate.atol)


@pytest.mark.parametrize("wrong", ["b", "scale_b"])
def test_one_wrong_weight_or_scale_fails_the_exact_gate(wrong):
    tuned = problem("16x256x8192", op="fp8_linear", scale_mode="128x128")
    operation = OPERATIONS[tuned.op]
    operands = operation.zeros(tuned, "cpu")
    right, other = (operation.output_spec(tuned).zeros("cpu") for _ in range(2))
    operation.gates(tuned)[0].fill(operands, torch.Generator().manual_seed(0))
    operation.reference(tuned, operands, right)
    operands[wrong].view(-1)[-1] = 8
    operation.reference(tuned, operands, other)
    assert not torch.equal(right, other)


@pytest.mark.parametrize(
    ("shape", "options", "m", "operands"),
    [
        ("64x256x512", {"scale_mode": "128x128"}, 64, []),
        ("63x256x512", {"scale_mode": "row"}, 63, []),
        ("63x256x512", {"scale_mode": "128x128"}, 64, ["a", "scale_a"]),
        ("64x256x512", {"scale_mode": "128x128", "op": "fp8_linear"}, 64, ["a", "scale_a"]),
        ("64x256x640", {"scale_mode": "128x128", "op": "fp8_linear"}, 64, ["a", "scale_a", "scale_b"]),
        ("63x256x512", {"scale_mode": "tensor", "op": "fp8_linear"}, 63, ["a", "scale_a", "scale_b"]),
    ],
)
def test_only_what_cublaslt_cannot_read_is_rewritten(shape, options, m, operands):
    tuned = problem(shape, **options)
    assert (library_problem(tuned).m, list(rewritten(tuned, Bindings()))) == (m, operands)


def test_one_scale_for_a_goes_with_row_scales_for_b():
    a, b, _, scale_b = scaled_case(5, 48, 64, "row").tensors
    result = dispatcher.scaled_matmul(a, b, torch.tensor(0.5), scale_b.bfloat16())
    assert torch.equal(result, (a.double() / 2 @ (b.double() * scale_b)).bfloat16())


@settings(max_examples=200)
@given(
    sizes(14),
    sizes(18),
    sizes(17) | sizes(13).map(lambda sixteens: 16 * sixteens),
    st.sampled_from(["w8a16_linear", "scaled_matmul"]),
    st.sampled_from(MODES),
    st.sampled_from([AMPERE, HOPPER]),
)
def test_every_fp8_product_has_a_default_that_its_solver_accepts(m, n, k, op, mode, card):
    kernel = guessed_kernel("fp8", problem((m, n, k), op=op, scale_mode=mode), card)
    assert kernel.cluster == 1 or card is HOPPER
