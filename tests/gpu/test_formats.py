"""Every format in the table, in both kernels, beside its owner's decoder."""

import pytest
import torch

from lt_tuner.dispatcher import QuantizedWeight
from lt_tuner.formats.table import FORMATS
from tests.checkpoint_data import assert_near
from tests.format_data import by_name, decoded_by_owner, random_stored
from tests.gpu.pinning import GPU
from tests.integer_data import random_layer


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("m", [16, 64])
@pytest.mark.parametrize("size", [0.02, 30])
@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_lands_in_its_place(dispatcher, name, size, m, dtype):
    spec = FORMATS[name].spec
    stored = random_stored(name, 200, k := 256 + max(spec.block, spec.skinny_k), size)
    weight = QuantizedWeight.from_stored(name, *(each.to(GPU) for each in by_name(name, stored).values()))
    found = torch.cat([dispatcher.linear(x, weight) for x in torch.eye(k, dtype=dtype, device=GPU).split(m)])
    expected, eps = decoded_by_owner(name, stored).T, torch.finfo(dtype).eps
    torch.testing.assert_close(found.double().cpu(), expected, rtol=2 * eps, atol=4 * eps * size)
    assert dispatcher.stats()["defaults"] == dispatcher.stats()["misses"] > 0


@pytest.mark.parametrize("m", [2, 64])
@pytest.mark.parametrize(
    ("of_scales", "of_x", "size", "gain"),
    [
        (torch.bfloat16, torch.float16, 1e-8, 1e4),
        (torch.bfloat16, torch.float16, 1e6, 1e-4),
        (torch.float16, torch.float16, 1e-6, 1e3),
        (torch.float16, torch.bfloat16, 1e-6, 1),
        (torch.float16, torch.bfloat16, 1e5, 1),
    ],
    ids=str,
)
def test_int4_scales_neither_flush_nor_overflow(dispatcher, of_scales, of_x, size, gain, m):
    tensors, values = random_layer("compressed-tensors", 72, 256, group_size=32, dtype=of_scales, size=size)
    weight = QuantizedWeight.from_stored("int4", *(each.to(GPU) for each in tensors.values()))
    x = (torch.randn(m, 256) * gain).to(of_x)
    assert_near(dispatcher.linear(x.to(GPU), weight), x.double() @ values.T, torch.finfo(of_x).eps)
    assert dispatcher.stats()["defaults"] == 1
