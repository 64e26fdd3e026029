"""Q4KWeight: its repacking, its quantiser and GGUF files, beside the gguf package."""

import copy
import sys

import gguf
import numpy
import pytest
import torch

from lt_tuner import InputError, Q4KWeight, UnsupportedError
from lt_tuner.checkpoints.gguf.file import read_header
from lt_tuner.formats import blocks as parts
from lt_tuner.formats.q4k.fit import fit_blocks
from tests.four_bit_data import q4k_blocks

Q4_K = gguf.GGMLQuantizationType.Q4_K


def by_gguf(blocks):
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), Q4_K))


def error(values, truth):
    return float((values.double() - truth.double()).norm() / truth.double().norm())


def gaussian(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("d", [2.0**-4, -2.0, 2.0**-24])
def test_exact_blocks_come_back_as_gguf_reads_them_in_five_bits_a_weight(d, monkeypatch):
    monkeypatch.setattr(parts, "_WEIGHTS_AT_ONCE", 2000)
    blocks, weights = q4k_blocks(37, 768, d, 2 * d)
    weight = Q4KWeight.from_blocks(blocks)
    assert torch.equal(by_gguf(blocks).double(), weights)
    assert torch.equal(weight.dequantize(torch.float64), weights)
    assert (weight.shape, 8 * weight.nbytes) == ((37, 768), 5 * 37 * 768)


@pytest.mark.parametrize("d", [3.1e-7, 1.234e-4, 0.7])
def test_real_scales_lose_only_fp16s_rounding_even_where_they_are_subnormal(d):
    blocks, _ = q4k_blocks(64, 512, d, 7.7 * d)
    assert error(Q4KWeight.from_blocks(blocks).dequantize(), by_gguf(blocks)) < 2**-11


def test_blocks_may_be_an_array_a_view_or_three_dimensional():
    blocks, weights = q4k_blocks(4, 512)
    read_only = blocks.numpy().copy()
    read_only.flags.writeable = False
    odd = torch.cat([blocks[:, :1], blocks], 1)[:, 1:]
    for given in (read_only, odd, blocks.mT.contiguous().mT, blocks.view(4, 2, 144)):
        assert torch.equal(Q4KWeight.from_blocks(given).dequantize(torch.float64), weights)
    one = Q4KWeight.from_blocks(odd[:1, :144])
    assert torch.equal(copy.deepcopy(one).to("cpu").dequantize(torch.float64), weights[:1, :256])
    assert repr(one.to("meta")) == "Q4KWeight(shape=(1, 256), device='meta')"


@pytest.mark.parametrize("size", [1e-5, 1e-4, 0.02, 1, 1e3])
def test_quantising_gaussian_weights_loses_under_eight_percent(size):
    weights = gaussian(128, 1024) * size
    restored = Q4KWeight.quantize(weights).dequantize()
    assert error(restored, weights) < 0.075
    assert error(restored, by_gguf(fit_blocks(weights).flatten(1))) < 2**-11


@pytest.mark.parametrize("value", [0.0, 3.0, -0.37])
def test_constant_weights_survive(value):
    weights = torch.full((2, 256), value, dtype=torch.bfloat16)
    restored = Q4KWeight.quantize(torch.nn.Parameter(weights)).dequantize()
    torch.testing.assert_close(restored, weights.float(), rtol=2e-3, atol=0)


def test_a_group_of_zeros_stays_zero_beside_others():
    weights = gaussian(8, 256)
    weights[:, 32:64] = 0
    assert not Q4KWeight.quantize(weights).dequantize()[:, 32:64].any()


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_an_empty_matrix(shape):
    assert Q4KWeight.quantize(torch.zeros(shape)).dequantize().shape == shape


BLOCKS, WEIGHTS = q4k_blocks(6, 512)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q4KWeight.from_blocks(BLOCKS.float()), "must be uint8, not torch.float32"),
        (lambda: Q4KWeight.from_blocks(b"abc"), "must be uint8, not bytes"),
        (lambda: Q4KWeight.from_blocks(BLOCKS[:, :216]), "multiple of 256"),
        (lambda: Q4KWeight.from_blocks(BLOCKS[0]), r"not \(288,\)"),
        (lambda: Q4KWeight.from_blocks(q4k_blocks(1, 256, d=float("nan"))[0]), "finite"),
        (lambda: Q4KWeight.from_blocks(q4k_blocks(9, 256, d=4000)[0]), "fp16's range"),
        (lambda: Q4KWeight.quantize(torch.ones(4, 384)), "multiple of 256"),
        (lambda: Q4KWeight.quantize(BLOCKS), "floating-point"),
        (lambda: Q4KWeight.quantize(torch.full((1, 256), torch.inf)), "finite"),
        (lambda: Q4KWeight(BLOCKS), "from_blocks"),
        (lambda: Q4KWeight.from_blocks(BLOCKS).to(torch.float16), "moves to a device"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def write_gguf(path, blocks=BLOCKS, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_tensor("norm.weight", numpy.ones(5, numpy.float32))
    writer.add_tensor("blk.0.attn_q.weight", blocks.numpy(), raw_dtype=Q4_K)
    writer.add_tensor(
        "blk.0.ffn_down.weight", numpy.zeros((2, 210), numpy.uint8), raw_dtype=gguf.GGMLQuantizationType.Q6_K
    )
    writer.add_tensor("experts.weight", BLOCKS.view(2, 3, -1).numpy(), raw_dtype=Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_tensor_is_loaded_by_name_and_a_rewritten_file_is_read_again(tmp_path):
    for blocks, weights in ((BLOCKS, WEIGHTS), q4k_blocks(3, 256)):
        path = write_gguf(tmp_path / "a model.gguf", blocks)
        assert torch.equal(
            Q4KWeight.from_gguf(path, "blk.0.attn_q.weight").dequantize(torch.float64), weights
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blk.0.ffn_down.weight", "is Q6_K, not Q4_K"),
        ("norm.weight", "is F32, not Q4_K"),
        ("experts.weight", "has 3 dimensions"),
        ("blk.0.attn_q", r"no tensor 'blk\.0\.attn_q'; the nearest are blk\.0\.attn_q\.weight"),
        (0, "the tensor's name"),
    ],
)
def test_another_tensor_is_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        Q4KWeight.from_gguf(str(write_gguf(tmp_path / "model.gguf")), name)


def test_a_file_that_is_missing_foreign_or_cut_anywhere_is_named(tmp_path):
    whole = write_gguf(tmp_path / "model.gguf").read_bytes()
    contents = [b"version https://git-lfs", *(whole[:end] for end in (*range(0, 400, 7), len(whole) - 100))]
    for number, content in enumerate(contents):
        (tmp_path / f"{number}.gguf").write_bytes(content)
    big_endian = write_gguf(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG)
    for path in (tmp_path, tmp_path / "absent", big_endian, *tmp_path.glob("[0-9]*")):
        with pytest.raises(InputError, match=path.name):
            Q4KWeight.from_gguf(path, "blk.0.attn_q.weight")


def test_metadata_that_is_no_utf8_does_not_hide_a_tensor(tmp_path):
    path = write_gguf(tmp_path / "model.gguf")
    path.write_bytes(path.read_bytes().replace(b"llama", b"ll\xe1ma"))
    assert torch.equal(Q4KWeight.from_gguf(path, "blk.0.attn_q.weight").dequantize(torch.float64), WEIGHTS)


def test_a_file_that_goes_after_its_header_is_read_is_named(tmp_path):
    entry = read_header(path := write_gguf(tmp_path / "model.gguf")).tensors["norm.weight"]
    path.unlink()
    with pytest.raises(InputError, match=r"cannot read .*model\.gguf"):
        entry.read()


def test_without_gguf_the_extra_is_named(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(UnsupportedError, match=r"lt-tuner\[gguf\]"):
        Q4KWeight.from_gguf(path, "blk.0.attn_q.weight")
