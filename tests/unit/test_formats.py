"""Every format in the table: its layout, its reference decoder, its quantiser and its products on a CPU."""

import copy

import pytest
import torch

from lt_tuner import InputError, UnsupportedError, dispatcher
from lt_tuner.dispatcher import QuantizedWeight
from lt_tuner.formats import blocks
from lt_tuner.formats.table import FORMATS
from lt_tuner.problems.rules import FUSED, RULES
from tests.checkpoint_data import assert_near, same_bits
from tests.experts_data import expected_layer
from tests.format_data import GGML, by_name, decoded_by_owner, exact_weight, random_stored
from tests.helpers import exact_linear, integers, problem

pytestmark = pytest.mark.parametrize("name", FORMATS)
N = 37


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(blocks, "_WEIGHTS_AT_ONCE", 2000)


def k_of(name):
    """No multiple of a kernel's step, where the format allows that."""
    return 256 + FORMATS[name].spec.block


def test_it_decodes_as_its_owner_does_and_gives_its_bytes_back(name):
    stored = random_stored(name, N, k_of(name))
    weight, expected = QuantizedWeight.from_stored(name, *stored), decoded_by_owner(name, stored)
    assert weight.shape == (N, k_of(name))
    assert (weight.dequantize(torch.float64) - expected).norm() <= 2 ** (
        -11 if name == "q4k" else -23
    ) * expected.norm()
    assert same_bits(by_name(name, copy.deepcopy(weight).to("cpu").stored()), by_name(name, stored))


def test_it_takes_little_more_memory_than_its_file(name):
    stored = by_name(name, random_stored(name, 64, 512 + max(64, FORMATS[name].spec.block))).values()
    assert QuantizedWeight.from_stored(name, *stored).nbytes <= 1.15 * sum(each.nbytes for each in stored)


def test_any_rows_and_columns_decode_as_the_whole_does(name):
    weight = QuantizedWeight.from_stored(name, *random_stored(name, N, k_of(name)))
    whole, ids = weight.dequantize(), torch.tensor([36, 0, 5, 5])
    assert torch.equal(weight.rows(ids), whole[ids])
    part = weight.kind.decode(weight.packed, slice(3, 9), slice(130, 257), torch.float32)
    assert torch.equal(part * (1 if weight.alpha is None else weight.alpha), whole[3:9, 130:257])


def test_its_quantiser_is_as_near_as_its_bits_allow(name):
    weights, format = torch.randn(N, k_of(name)) * 0.02, FORMATS[name]
    if not format.has_quantizer:
        with pytest.raises(UnsupportedError, match="cannot quantise"):
            QuantizedWeight.quantize(weights, name)
        return
    restored = decoded_by_owner(name, QuantizedWeight.quantize(weights, name).stored())
    bits = format.bits - 3 * format.spec.dtype.startswith("fp8")  # which spends some on range
    assert (restored - weights).norm() < (1.9 if name == "mxfp4" else 1.7) * 2.0**-bits * weights.norm()
    assert not QuantizedWeight.quantize(weights * 0, name).dequantize().any()


def test_linear_takes_it_with_a_bias_an_activation_and_out(name):
    weight, values = exact_weight(name, N, k_of(name))
    x, bias = integers(2, 3, k_of(name)), integers(N)
    expected = exact_linear(x, values, bias)
    assert torch.equal(dispatcher.linear(x, weight, bias), expected)
    out = torch.empty_like(expected)
    assert dispatcher.linear(x, weight, bias, activation="relu", out=out) is out
    assert torch.equal(out, expected.relu())
    compiled = torch.compile(dispatcher.linear, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x, weight, bias), expected)
    torch.compiler.reset()


@pytest.mark.parametrize("others", [(), ("q6k",), ("nvfp4", "fp8")], ids=str)
def test_experts_take_it_beside_any_other(name, others):
    x, ids, weights = torch.randn(3, 256), torch.tensor([[0, 2], [-1, 1], [2, 3]]), torch.rand(3, 2)
    formats, sizes = (name, *(others or [name])), (512, 256) if len(others) < 2 else (256,) * 3
    stored = [
        [random_stored(each, n, 256, 0.06) for _ in range(3)] for each, n in zip(formats, sizes, strict=True)
    ]
    *first, down = (
        QuantizedWeight.stack(QuantizedWeight.from_stored(format, *each) for each in own)
        for format, own in zip(formats, stored, strict=True)
    )
    *values, last = (
        torch.stack([decoded_by_owner(format, each) for each in own])
        for format, own in zip(formats, stored, strict=True)
    )
    result = dispatcher.experts(x, first if first[1:] else first[0], down, ids, weights)
    assert_near(result, expected_layer(x, torch.cat(values, 1), last, ids, weights), 2e-3)
    for at, each in enumerate(stored[0]):
        own = [None if stack is None else stack[at] for stack in first[0].stored()]
        assert same_bits(by_name(name, own), by_name(name, each))


def test_its_row_gives_it_operations(name):
    spec = FORMATS[name].spec
    assert {*spec.ops, spec.fused_op} <= RULES.keys()
    fused = problem("1x64x512", op=FUSED[spec.ops[-1]], fusion="norm silu")
    assert (fused.op, fused.dtype_b, fused.scale_mode) == (spec.fused_op, spec.dtype, spec.scale_modes[0])


def test_bad_input_is_named(name):
    weight, _ = exact_weight(name, N, 256)
    for call, message in [
        (lambda: QuantizedWeight.from_stored(name), "made from weight"),
        (lambda: QuantizedWeight.from_stored(f"{name}x", weight.codes), "unknown weight format"),
        (lambda: QuantizedWeight.quantize(torch.ones(256), name), r"must be \(N, K\)"),
        (lambda: dispatcher.linear(integers(2, 128), weight), r"need x of \(\.\.\., 256\)"),
        (lambda: dispatcher.linear(integers(2, 256), weight, out_dtype=torch.float32), "x's type"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    if name in GGML:
        with pytest.raises(InputError, match="fp16's range"):
            QuantizedWeight.from_stored(name, *random_stored(name, N, 256, size=6e4))
