"""The 4-bit products on CPU tensors, their problems, and the data that they are verified on."""

from dataclasses import replace

import pytest
import torch

from lt_tuner import InputError, Q4KWeight, dispatcher, nvfp4
from lt_tuner.formats import blocks as parts
from lt_tuner.ops import OPERATIONS
from tests.four_bit_data import LINEARS, OPS, batch_last, case_of, nvfp4_matrix, q4k_blocks
from tests.helpers import problem
from tests.kernel_cases import FOUR_BIT
from tests.nvfp4_data import decode


@pytest.mark.parametrize("tuned", FOUR_BIT, ids=str)
def test_the_result_is_exact_with_and_without_out(tuned, monkeypatch):
    monkeypatch.setattr(parts, "_WEIGHTS_AT_ONCE", 2**17)
    case = case_of(tuned)
    with torch.autocast("cpu"):
        result = case.run(dispatcher)
    assert (result.dtype, result.is_contiguous()) == (case.expected.dtype, True)
    assert torch.equal(result, case.expected)
    out = torch.empty_like(result)
    assert case.run(dispatcher, out=out) is out
    assert torch.equal(out, case.expected)


@pytest.mark.parametrize("op", LINEARS)
@pytest.mark.parametrize("leading", [(), (2, 3), (1, 1, 1)])
def test_leading_dimensions_fold(op, leading):
    case = case_of(problem((torch.Size(leading).numel(), 5, 256), op=op, epilogue="bias"))
    x, *others, bias = case.arguments
    result = case.run(dispatcher, [x.view(*leading, 256), *others, bias.float()])
    assert torch.equal(result, case.expected.view(*leading, 5))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("size", ["m", "n", "k"])
def test_an_empty_product(op, size):
    tuned = problem("3x5x256", op=op, epilogue="bias" if op.endswith("linear") else None)
    case = case_of(replace(tuned, **{size: 0}))
    assert torch.equal(case.run(dispatcher), case.expected)


@pytest.mark.parametrize("tensors", [("alpha1",), ("alpha2",), ("alpha1", "alpha2")])
def test_either_alpha_may_be_a_tensor(tensors):
    case = case_of(problem("9x12x64", op="nvfp4_dual_gemm"))
    alphas = {name: torch.tensor([case.keywords[name]], dtype=torch.float64) for name in tensors}
    assert torch.equal(case.run(dispatcher, **alphas), case.expected)


def test_batch_last_tensors_through_views():
    matrices = [nvfp4_matrix(2, rows, 128) for rows in (128, 256, 256)]
    given = [batch_last(*each) for each in matrices]
    out = torch.empty(2, 128, 256, dtype=torch.float16).permute(1, 2, 0)
    dispatcher.nvfp4_dual_gemm(
        *(codes.permute(2, 0, 1) for codes, _ in given),
        *(scales.permute(5, 2, 4, 0, 1, 3) for _, scales in given),
        alpha1=0.01,
        scale_layout="tiled",
        out=out.permute(2, 0, 1),
    )
    a, b1, b2 = (decode(*each) for each in matrices)
    expected = torch.nn.functional.silu(a @ b1.mT * 0.01) * (a @ b2.mT)
    torch.testing.assert_close(out.double(), expected.permute(1, 2, 0), rtol=1e-3, atol=1e-3)


def test_gradients_reach_x_and_the_bias_and_no_decoded_weights_are_saved():
    blocks, weights = q4k_blocks(300, 512)
    x, bias = torch.randn(2, 512, requires_grad=True), torch.randn(300, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        result = dispatcher.q4k_linear(x, Q4KWeight.from_blocks(blocks), bias)
    assert max(each.numel() for each in saved) < weights.numel() // 10
    result.sum().backward()
    assert torch.equal(x.grad.double(), weights.sum(0).expand(2, -1))
    assert torch.equal(bias.grad, torch.full((300,), 2.0))


def test_torch_func_sees_through_it():
    blocks, weights = q4k_blocks(4, 256)
    weight = Q4KWeight.from_blocks(blocks)
    jacobians = torch.vmap(torch.func.jacrev(lambda x: dispatcher.q4k_linear(x, weight)))(torch.ones(2, 256))
    assert torch.equal(jacobians.double(), weights.expand(2, -1, -1))


X, WEIGHT = torch.ones(2, 256).half(), Q4KWeight.quantize(torch.ones(8, 256))
(A, SCALE_A), (B, SCALE_B) = nvfp4_matrix(4, 256), nvfp4_matrix(8, 256)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dispatcher.q4k_linear(X, B), "a QuantizedWeight in Q4_K, not Tensor"),
        (lambda: dispatcher.q6k_linear(X, WEIGHT), "in Q6_K, not Q4_K"),
        (lambda: dispatcher.q4k_linear([1.0], WEIGHT), "x must be a tensor"),
        (lambda: dispatcher.q4k_linear(X.double(), WEIGHT), "fp16 or bf16 or fp32, not torch.float64"),
        (lambda: dispatcher.q4k_linear(X[:, :128], WEIGHT), r"need x of \(\.\.\., 256\)"),
        (lambda: dispatcher.q4k_linear(X[0, 0], WEIGHT), "need x of"),
        (lambda: dispatcher.q4k_linear(X, WEIGHT, X[0]), r"bias must be floating-point \(8,\)"),
        (lambda: dispatcher.q4k_linear(X, WEIGHT, out=torch.empty(2, 8)), "out is torch.float32"),
        (lambda: dispatcher.nvfp4_linear(X.float(), B, SCALE_B), "fp16 or bf16, not"),
        (lambda: dispatcher.nvfp4_linear(X, B[:, :12], SCALE_B), "multiple of 16"),
        (lambda: dispatcher.nvfp4_linear(X, B[0], SCALE_B[0]), r"\(N, K/2\)"),
        (lambda: dispatcher.nvfp4_linear(X, B[None], SCALE_B[None]), r"need x of \(1, M, 256\)"),
        (lambda: dispatcher.nvfp4_linear(X, B, SCALE_B, 0.5), "bias must be a tensor"),
        (lambda: dispatcher.nvfp4_linear(X, B, nvfp4.tile_scales(SCALE_B)), "scale_layout='tiled'"),
        (lambda: dispatcher.nvfp4_linear(X, B, SCALE_B, alpha=None), "alpha must be"),
        (lambda: dispatcher.nvfp4_matmul(A, B.mT, SCALE_A, SCALE_B), r"b \(128, 8\) are not"),
        (lambda: dispatcher.nvfp4_matmul(X, B, SCALE_A, SCALE_B), "a must be a uint8"),
        (lambda: dispatcher.nvfp4_matmul(A, B, SCALE_A, SCALE_B, alpha=X), "one element"),
        (lambda: dispatcher.nvfp4_matmul(A, B, SCALE_A, SCALE_B, scale_layout="tiled"), r"\(2048,\)"),
        (lambda: dispatcher.nvfp4_dual_gemm(A, B, A, SCALE_A, SCALE_B, SCALE_A), r"b2 \(4, 128\) are not"),
        (lambda: dispatcher.nvfp4_dual_gemm(A, B, B, SCALE_A, SCALE_B, SCALE_A), "scale_b2 must be"),
        (lambda: problem("4x8x384", op="q4k_linear"), "blocks of 256"),
        (lambda: problem("4x8x256", op="q4k_linear", batch=2), "does not take batch"),
        (lambda: problem("4x8x256", op="q4k_linear", epilogue="bias_relu"), "does not take epilogue"),
        (lambda: problem("4x8x24", op="nvfp4_linear"), "blocks of 16 values"),
        (lambda: problem("4x8x32", op="nvfp4_linear", dtype="fp32"), "in fp16 or bf16"),
        (lambda: problem("4x8x32", op="nvfp4_matmul", epilogue="bias"), "does not take epilogue"),
        (lambda: problem("4x32", op="nvfp4_dual_gemm"), "needs three"),
        (lambda: problem("4x8x32", scale_layout="tiled"), "nvfp4 operations"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_weight_on_another_device_is_refused_after_good_calls_too():
    for _ in range(4):  # the good call gets a route, and then a fast path
        with pytest.raises(InputError, match="cpu and meta"):
            dispatcher.q4k_linear(X, WEIGHT.to("meta"))
        dispatcher.q4k_linear(X, WEIGHT)


@pytest.mark.parametrize("tuned", FOUR_BIT, ids=str)
def test_the_public_call_is_the_searched_problem_and_passes_its_gates_in_fp32(tuned):
    operation = OPERATIONS[tuned.op]
    operands = operation.zeros(tuned, "cpu")
    expected = operation.output_spec(tuned).zeros("cpu")
    function, options, tensors = operation.example(tuned, operands)
    call = function.describe(tensors, *options)
    assert (call.problem, call.ready) == (tuned, True)
    assert operation.gates(tuned)[0].exact
    for gate in operation.gates(tuned):
        gate.fill(operands, torch.Generator().manual_seed(0))
        operation.reference(tuned, operands, expected)
        result = call.through_torch(*tensors).view_as(expected)
        torch.testing.assert_close(result, expected, rtol=gate.rtol, atol=gate.atol)
        assert expected.isfinite().all()
        assert len(expected.unique()) > min(10, expected.numel() - 1)


@pytest.mark.parametrize("op", OPS)
def test_one_wrong_weight_fails_the_exact_gate(op):
    tuned, operation = problem("16x8x8192", op=op), OPERATIONS[op]
    operands = operation.zeros(tuned, "cpu")
    right, wrong = (operation.output_spec(tuned).zeros("cpu") for _ in range(2))
    operation.gates(tuned)[0].fill(operands, torch.Generator().manual_seed(0))
    operation.reference(tuned, operands, right)
    operands["b"].view(-1)[-1] ^= 0x22
    operation.reference(tuned, operands, wrong)
    assert not torch.equal(right, wrong)
