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
    return (blocks.view(n, -1),)


def decoded_by_owner(format, stored):
    """The weights in float64."""
    format = FORMATS.get(format, format)
    if isinstance(format, GgmlFormat):
        return _by_gguf(format, stored[0]).double()
    if format.has_alpha:
        return decode(*stored[:2]) * stored[2].double()
    return stored[0].double() * stored[1].double()


def exact_weight(name, n, k, size=1.0, device="cpu"):
    """A weight as the exact gate makes it, times a power of two, and its values, which bf16 holds."""
    format, tuned = FORMATS[name], replace(problem("1x1x256", op=FORMATS[name].spec.op), n=n, k=k)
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
