"""Q6KWeight and its repacking, beside the gguf package."""

import pytest
import torch

from lt_tuner import InputError, Q4KWeight, Q6KWeight, dispatcher
from lt_tuner.formats import k_quant
from lt_tuner.formats.q6k import format as q6k
from tests.four_bit_data import q6k_blocks


@pytest.mark.parametrize("d", [2.0**-4, -1.234e-3, 3.1e-7])
def test_blocks_come_back_exactly_as_gguf_reads_them_in_seven_bits_a_weight(d, monkeypatch):
    monkeypatch.setattr(k_quant, "_WEIGHTS_AT_ONCE", 2000)
    blocks, weights = q6k_blocks(37, 768, d)
    weight = Q6KWeight.from_blocks(blocks)
    assert torch.equal(weight.dequantize(torch.float64), weights)
    assert (weight.shape, 8 * weight.nbytes) == ((37, 768), 7 * 37 * 768)
    assert torch.equal(q6k.write_blocks(q6k.unpack(*weight._packed)).flatten(1), blocks)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q6KWeight.from_blocks(torch.zeros(2, 144, dtype=torch.uint8)), r"Q6_K .* K / 256 \* 210"),
        (lambda: Q6KWeight.from_blocks(q6k_blocks(4, 256, d=100)[0]), "fp16's range"),
        (
            lambda: dispatcher.q6k_linear(torch.ones(256), Q4KWeight.quantize(torch.ones(2, 256))),
            "a Q6KWeight",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
