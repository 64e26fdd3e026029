"""Reads a GPU's properties."""

import warnings
from dataclasses import dataclass
from functools import cache

import torch

from lt_tuner.errors import InputError, NoGpuError, first_line

# How many clusters of each size run at once on 132 SMs, at one block to an SM. Each must lie within one GPC.
_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
CLUSTER_SIZES = tuple(_CLUSTERS)


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    sm_count: int
    l2_bytes: int
    shared_bytes: int  # the most shared memory that one block may have

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0)

    def clusters_at_once(self, size: int) -> int:
        return max(_CLUSTERS[size] * self.sm_count // _CLUSTERS[1], 1)


@cache
def card(index: int) -> Card:
    found = torch.cuda.get_device_properties(index)
    return Card(
        found.name,
        (found.major, found.minor),
        found.multi_processor_count,
        found.L2_cache_size,
        getattr(found, "shared_memory_per_block_optin", 0),  # ROCm's torch lacks it
    )


def peak_bytes_a_second(index: int) -> float:
    """Returns the memory's rated bandwidth, from its clock in kHz and its width in bits."""
    found = torch.cuda.get_device_properties(index)
    return float(2 * found.memory_clock_rate * 1e3 * found.memory_bus_width / 8)


def require_gpu(index: int = 0) -> torch.device:
    if torch.version.cuda is None:
        raise NoGpuError(f"no NVIDIA GPU can be used: torch {torch.__version__} is built without CUDA")
    # torch reports a driver that is too old as a warning.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        cause = first_line(Exception(caught[0].message)) if caught else "torch sees no CUDA device"
        raise NoGpuError(f"no NVIDIA GPU found: {cause}")
    if not 0 <= index < torch.cuda.device_count():
        raise InputError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}, counted from 0")
    return torch.device("cuda", index)
