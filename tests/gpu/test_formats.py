"""Every format in the table, in both kernels, beside its owner's decoder."""

import pytest
import torch

from lt_tuner.dispatcher import QuantizedWeight
from lt_tuner.formats.table import FORMATS
from tests.format_data import decoded_by_owner, random_stored
from tests.gpu.pinning import GPU


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("m", [16, 64])
@pytest.mark.parametrize("size", [0.02, 30])
@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_lands_in_its_place(dispatcher, name, size, m, dtype):
    spec = FORMATS[name].spec
    stored = random_stored(name, 200, k := 256 + max(spec.block, spec.skinny_k), size)
    weight = QuantizedWeight.from_stored(name, *(each.to(GPU) for each in stored))
    found = torch.cat([dispatcher.linear(x, weight) for x in torch.eye(k, dtype=dtype, device=GPU).split(m)])
    expected, eps = decoded_by_owner(name, stored).T, torch.finfo(dtype).eps
    torch.testing.assert_close(found.double().cpu(), expected, rtol=2 * eps, atol=4 * eps * size)
    assert dispatcher.stats()["defaults"] == dispatcher.stats()["misses"] > 0
