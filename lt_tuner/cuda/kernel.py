"""Loads a compiled kernel and launches it."""

import ctypes
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from lt_tuner.cuda import driver, nvrtc
from lt_tuner.cuda.device import card
from lt_tuner.errors import CudaError, UnsupportedError

MOST_BLOCKS = 2**31 - 1
_DRIVER_THAT_CAPTURES_OVERLAP = 12030


@dataclass(frozen=True)
class Kernel:
    """One launch, but for its addresses.

    The kernel takes one struct of 8-byte fields: `pointers` addresses, and then the `constants`.
    """

    variant: nvrtc.Variant
    blocks: int
    threads: int
    pointers: int
    constants: tuple[int | float, ...]
    shared_bytes: int = 0
    cluster: int = 1

    def __post_init__(self) -> None:
        if self.blocks > MOST_BLOCKS:
            raise UnsupportedError(f"the kernel would need {self.blocks:,} blocks, more than CUDA allows")

    def launcher(self, device: torch.device) -> Callable[..., None]:
        """(stream, *addresses), where addresses left off the end are null."""
        function = _function(self.variant, device.index, self.shared_bytes)
        overlaps = (
            card(device.index).capability >= (9, 0) and _driver_version() >= _DRIVER_THAT_CAPTURES_OVERLAP
        )
        return self.bound_to(driver.api().cuLaunchKernelEx, function, overlaps)

    def bound_to(self, enqueue: Callable[..., Any], function: object, overlaps: bool) -> Callable[..., None]:
        fields = "".join("d" if isinstance(value, float) else "q" for value in self.constants)
        arguments = ctypes.create_string_buffer(struct.pack(f"{8 * self.pointers}x{fields}", *self.constants))
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))
        address, config, lock = ctypes.addressof(parameters), self._config(overlaps), threading.Lock()
        packers = [
            struct.Struct(f"{count}Q{8 * (self.pointers - count)}x").pack_into
            for count in range(self.pointers + 1)
        ]
        name, last_stream = self.variant.path.stem, 0

        def launch(stream: int, *addresses: int, keep_alive: object = parameters) -> None:
            nonlocal last_stream
            # The driver copies the arguments with the GIL dropped.
            with lock:
                packers[len(addresses)](arguments, 0, *addresses)
                if stream != last_stream:
                    config.hStream = last_stream = stream
                (status,) = enqueue(config, function, address, 0)
            if status:
                raise CudaError(f"cuLaunchKernelEx of {name}: {status.name}")

        return launch

    def _config(self, overlaps: bool) -> Any:
        api, attributes = driver.api(), []
        if overlaps:
            attributes.append(overlap := api.CUlaunchAttribute())
            overlap.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
        if self.cluster > 1:
            attributes.append(cluster := api.CUlaunchAttribute())
            cluster.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            shape = cluster.value.clusterDim
            shape.x, shape.y, shape.z = self.cluster, 1, 1
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


@cache
def _function(variant: nvrtc.Variant, index: int, shared_bytes: int) -> object:
    """Never unloaded, since a captured graph may launch it at any time."""
    binary = nvrtc.cubin(variant, nvrtc.architecture(card(index).capability))
    with driver.setting_up(torch.device("cuda", index)):
        module = driver.call("cuModuleLoadData", binary)
        function = driver.call("cuModuleGetFunction", module, variant.path.stem.encode())
        limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes:
            driver.call("cuFuncSetAttribute", function, limit, shared_bytes)
    return function


@cache
def _driver_version() -> int:
    return int(driver.call("cuDriverGetVersion"))
