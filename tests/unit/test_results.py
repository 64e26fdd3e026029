"""With no GPU, each public function gives what torch would."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lt_tuner import InputError, dispatcher
from lt_tuner.formats import e2m1, scale_tiles
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.geometry import geometry_of
from tests.helpers import exact_linear, integers
from tests.scaled import MODES, scaled_case

sizes = st.integers(0, 3)


@st.composite
def tensors(draw, shape):
    order = draw(st.permutations(range(len(shape))))
    stored = integers(
        *(shape[axis] + draw(st.sampled_from([0, 0, 0, 1])) for axis in order), dtype=torch.float32
    )
    return stored.permute([order.index(axis) for axis in range(len(shape))])[tuple(map(slice, shape))]


@st.composite
def operand_pairs(draw, sizes=sizes):
    m, n, k, batch = draw(sizes), draw(sizes), draw(sizes), draw(st.lists(sizes, max_size=2))

    def shape(matrix):
        leading = [
            draw(st.sampled_from([size, size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]
        ]
        return draw(st.sampled_from([[*leading, *matrix], [*leading, *matrix], [k]]))

    return draw(tensors(shape([m, k]))), draw(tensors(shape([k, n])))


@given(operand_pairs())
def test_geometry_agrees_with_torch_and_is_dense_only_where_memory_is(pair):
    a, b = pair
    found, expected = geometry_of(a, b), torch.matmul(a, b)
    assert found.shape == expected.shape
    left, right = found.arrange(a, b)
    assert torch.equal((left @ right).reshape(found.shape), expected)
    if found.dense and a.numel() and b.numel():
        for given_tensor, arranged, letter in zip(pair, (left, right), found.layout, strict=True):
            spec = Spec.matrices(*arranged.shape, letter, arranged.dtype)
            assert torch.equal(given_tensor.as_strided(spec.shape, spec.strides), arranged)


@settings(max_examples=400)
@given(operand_pairs(st.sampled_from([1, 2, 3, 3, 3])))
def test_row_strides_are_given_only_where_they_find_every_value(pair):
    found = geometry_of(*pair)
    for name, tensor, arranged, letter in zip("ab", pair, found.arrange(*pair), found.layout, strict=True):
        if found.row_strides:
            stride = found.row_strides.get(name, arranged.shape[1 + (letter == "n")])
            inner = (stride, 1) if letter == "n" else (1, stride)
            assert torch.equal(tensor.as_strided(arranged.shape, (0, *inner)), arranged)
            assert name not in found.row_strides or stride % 4 == 0


@given(operand_pairs())
def test_matmul_is_torch_matmul(pair):
    expected = torch.matmul(*pair)
    assert torch.equal(dispatcher.matmul(*pair), expected)
    assert torch.equal(dispatcher.matmul(*pair, out=torch.full_like(expected, 99).contiguous()), expected)
    halves = [operand.half() for operand in pair]
    assert torch.equal(dispatcher.matmul(*halves, out_dtype=torch.float32), expected)


@pytest.mark.parametrize("out_dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [None, "relu", "gelu_tanh"])
@pytest.mark.parametrize("weight_shape", [(5, 16), (2, 5, 16)])
def test_linear(activation, out_dtype, weight_shape):
    x, weight, bias = integers(2, 3, 16), integers(*weight_shape), integers(5)
    expected = exact_linear(x, weight, bias, torch.float32)
    expected = {None: expected, "relu": expected.relu(), "gelu_tanh": F.gelu(expected, approximate="tanh")}
    result = dispatcher.linear(x, weight, bias, activation=activation, out_dtype=out_dtype)
    torch.testing.assert_close(result, expected[activation].to(out_dtype or x.dtype))


def test_int8_gives_int32():
    a, b = torch.full((2, 300), 127, dtype=torch.int8), torch.full((300, 3), -128, dtype=torch.int8)
    assert torch.equal(dispatcher.matmul(a, b), torch.full((2, 3), -127 * 128 * 300, dtype=torch.int32))


def test_a_wider_output_keeps_its_gradient():
    x, weight = integers(3, 16).requires_grad_(), integers(5, 16)
    dispatcher.linear(x, weight, out_dtype=torch.float32).sum().backward()
    assert torch.equal(x.grad, weight.sum(0).expand(3, 16))


def test_sparse_meta_and_double_tensors_go_to_torch():
    a, b = integers(3, 4, dtype=torch.float64), integers(4, 2, dtype=torch.float64)
    for left in (a, a.to_sparse()):
        assert torch.equal(dispatcher.matmul(left, b), a @ b)
    assert dispatcher.matmul(a.half().to("meta"), b.half().to("meta")).shape == (3, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("k", [512, 416])
def test_scaled_matmul_infers_each_mode(mode, k):
    case = scaled_case(12, 260, k, mode)
    bias = integers(260, dtype=torch.bfloat16)
    assert torch.equal(dispatcher.scaled_matmul(*case.tensors, bias=bias), (case.exact + bias).bfloat16())
    named = dispatcher.scaled_matmul(
        *case.tensors, scale_mode=mode, out_dtype=torch.float32, activation="relu"
    )
    assert torch.equal(named, case.exact.relu().float())


def test_scaled_matmul_takes_flat_row_scales_leading_dimensions_and_empty_operands():
    case = scaled_case(6, 16, 32, "row")
    a, b, scale_a, scale_b = case.tensors
    expected = case.exact.bfloat16()
    assert torch.equal(dispatcher.scaled_matmul(a, b, scale_a.flatten(), scale_b.flatten()), expected)
    folded = dispatcher.scaled_matmul(a.view(2, 3, 32), b, scale_a.view(2, 3, 1), scale_b)
    assert torch.equal(folded, expected.view(2, 3, 16))
    assert dispatcher.scaled_matmul(a[:0], b, scale_a[:0], scale_b).shape == (0, 16)


def test_scaled_matmul_keeps_the_gradient_of_a_bias():
    bias = integers(16, dtype=torch.bfloat16).requires_grad_()
    dispatcher.scaled_matmul(*scaled_case(6, 16, 32, "tensor").tensors, bias=bias).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 6))


def test_bad_arguments_are_named():
    a, b, scale_a, scale_b = scaled_case(6, 16, 256, "row").tensors
    x = integers(4, 4)
    for call, message in [
        (lambda: dispatcher.matmul([[1.0]], x), "a must be a tensor"),
        (lambda: dispatcher.linear(x, None), "weight must be a tensor"),
        (lambda: dispatcher.linear(x, x, activation="silu"), "'gelu_tanh' or 'gelu'"),
        (lambda: dispatcher.matmul(x, x, out_dtype="fp32"), "must be a torch.dtype"),
        (lambda: dispatcher.matmul(a, b), "call scaled_matmul"),
        (lambda: dispatcher.scaled_matmul(x, x, scale_a, scale_b), "takes FP8 or packed FP4"),
        (lambda: dispatcher.scaled_matmul(a, b.t(), scale_a, scale_b), r"are not \(M, K\) and \(K, N\)"),
        (lambda: dispatcher.scaled_matmul(a, b, scale_b, scale_a), "do not fit 6x16x256"),
        (lambda: dispatcher.scaled_matmul(a, b, scale_a, scale_b, scale_mode="1x128"), "1x128 takes"),
        (lambda: dispatcher.scaled_matmul(a, b, scale_a, scale_b, scale_mode="col"), "unknown scale mode"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_e2m1_codes_and_their_nibble_order():
    magnitudes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = magnitudes + [-magnitude for magnitude in magnitudes]
    expected = [value for byte in range(256) for value in (values[byte & 15], values[byte >> 4])]
    decoded = e2m1.unpack(torch.arange(256, dtype=torch.uint8))
    assert decoded.tolist() == expected
    assert torch.equal(e2m1.unpack(e2m1.pack(decoded)), decoded)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100])
    assert e2m1.unpack(e2m1.pack(ties)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6]


@given(st.integers(1, 300), st.integers(1, 9))
def test_scale_tiles_follow_the_documented_formula(rows, columns):
    scales = torch.randint(1, 256, (rows, columns), dtype=torch.uint8)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    byte = ((r // 128) * -(-columns // 4) + c // 4) * 512 + (r % 32) * 16 + (r % 128 // 32) * 4 + c % 4
    tiled = scale_tiles.tile(scales)
    assert torch.equal(tiled[byte], scales)
    assert torch.equal(scale_tiles.untile(tiled, rows, columns), scales)
