"""Cards that are newer than NVRTC, or than lt-tuner."""

from types import SimpleNamespace

import pytest
import torch

from lt_tuner.cuda import nvrtc
from lt_tuner.cuda.device import card
from lt_tuner.errors import UnsupportedError
from tests.kernel_cases import BLACKWELL


@pytest.mark.parametrize("capability", [(10, 0), (10, 3), (12, 0)])
def test_a_card_with_clusters_never_gets_code_without_them(monkeypatch, capability):
    monkeypatch.setattr(nvrtc, "supported_architectures", lambda: [80, 86, 87, 89, 90])  # 12.6's
    with pytest.raises(UnsupportedError, match="too old for a card"):
        nvrtc.architecture(capability)


def test_the_limit_of_shared_memory_is_the_drivers(monkeypatch):
    assert hasattr(torch._C._CudaDeviceProperties, "shared_memory_per_block_optin")
    sizes = {"multi_processor_count": 148, "L2_cache_size": 1, "total_memory": 1}
    b300 = SimpleNamespace(name="B300", major=10, minor=3, shared_memory_per_block_optin=232_448, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: b300)
    assert card.__wrapped__(0).shared_bytes == BLACKWELL.shared_bytes
