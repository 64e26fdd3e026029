"""Weights in any format of the table, and their values by a decoder that is not ours."""

from dataclasses import replace
from functools import cache

import gguf
import numpy
import torch

from lt_tuner.formats.base import Packed
from lt_tuner.formats.ggml import GgmlFormat
from lt_tuner.formats.table import FORMATS
from lt_tuner.formats.weight import QuantizedWeight
from tests.helpers import integers, problem
from tests.nvfp4_data import decode

GGML = [name for name, each in FORMATS.items() if isinstance(each, GgmlFormat)]
# One format of each layout, for tests of code that treats all formats of a layout alike.
LAYOUTS = ["int4", "q4k", "q6k", "q5_0", "q8_0"]


def _by_gguf(format, blocks):
    with numpy.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[format.spec.title]))


@cache
def _fp16_fields(format):
    """The places in a block, in fp16s, at which a NaN spoils its weights."""
    probes = torch.eye(format.block_bytes // 2).masked_fill_(
        torch.eye(format.block_bytes // 2) > 0, torch.nan
    )
    return _by_gguf(format, probes.half().view(torch.uint8)).isnan().any(1)


def random_stored(format, n, k, size=0.02):
    """The standard tensors of weights of about that size, with any codes."""
    format = FORMATS.get(format, format)
    if not isinstance(format, GgmlFormat):
        return format.quantize(torch.randn(n, k) * size)
    blocks = torch.randint(256, (n * k // format.spec.block, format.block_bytes), dtype=torch.uint8)
    halves, fields = blocks.view(torch.float16), _fp16_fields(format)
    factors = 1 + torch.rand(len(blocks), int(fields.sum()))
    halves[:, fields] = factors.half()
    halves[:, fields] = (factors * size / _by_gguf(format, blocks).square().mean().sqrt()).half()
    return (blocks.view(n, *format.row_shape(k)),)


def by_name(format, stored):
    """The standard tensors that are there, under their names."""
    names = FORMATS[format].stored + FORMATS[format].optional
    return {name: each for name, each in zip(names, stored, strict=False) if each is not None}


def int4_values(words, scales, shape, zeros=None, g_idx=None):
    """As compressed-tensors defines them, for groups that are powers of two."""
    (n, k), shifts = shape.tolist(), torch.arange(0, 32, 4)
    size = next(2**bits for bits in range(5, 31) if -(-k // 2**bits) == scales.shape[1])
    groups = torch.arange(k) // size if g_idx is None else g_idx
    zeros = 8 if zeros is None else (zeros[:, None] >> shifts[:, None] & 15).flatten(0, 1)[:n, groups]
    return ((words[..., None] >> shifts & 15).flatten(1) - zeros) * scales.double()[:, groups]


def decoded_by_owner(format, stored):
    """The weights in float64."""
    format = FORMATS.get(format, format)
    if isinstance(format, GgmlFormat):
        return _by_gguf(format, stored[0].flatten(1)).double()
    if format.spec.name == "int4":
        return int4_values(*stored)
    if format.spec.name == "mxfp4":  # as GGML's blocks, in whose bytes values lie 16 apart
        codes = torch.stack([stored[0] & 15, stored[0] >> 4], -1).view(len(stored[0]), -1, 2, 16)
        blocks = torch.cat([stored[1][..., None], codes[:, :, 0] | codes[:, :, 1] << 4], -1)
        return _by_gguf(format, blocks.flatten(1)).double()
    if format.has_alpha:
        return decode(*stored[:2]) * stored[2].double()
    return stored[0].double() * stored[1].double()


def exact_weight(name, n, k, size=1.0, device="cpu", **options):
    """A weight as the exact gate makes it, times a power of two, and its values, which bf16 holds."""
    format, tuned = FORMATS[name], replace(problem("1x1x256", op=FORMATS[name].spec.op, **options), n=n, k=k)
    codes, scales = (spec.zeros(device) for spec in format.specs(tuned, n))
    generator, values = torch.Generator(device).manual_seed(n + k), integers(1, n, k, device=device).float()
    if n * k:
        format.write_test_data(
            Packed(codes, scales), (slice(0, 1), slice(0, n), slice(0, k)), values, True, generator
        )
    format.draw_test_scales(scales, True, generator)
    codes, scales = format.as_given(codes, scales, "plain", 0)[:2]
    weight = QuantizedWeight(name, codes, scales, size if format.has_alpha else None)
    if not format.has_alpha:
        format.factors(scales).mul_(size)
    return weight, weight.dequantize(torch.float64)
