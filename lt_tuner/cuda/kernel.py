"""Loads a compiled kernel and launches it."""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress
from operator import itemgetter
from typing import Any

import torch

from lt_tuner.cuda import driver, nvrtc
from lt_tuner.cuda.argument_layout import POINTER, Constant, layout_of
from lt_tuner.cuda.device import card
from lt_tuner.errors import CudaError, UnsupportedError

MOST_BLOCKS = 2**31 - 1
_DRIVER_THAT_CAPTURES_OVERLAP = 12030


@dataclass(frozen=True)
class Kernel:
    """A launch, less its addresses. `constants` are fields of the kernel's `struct Arguments`, by name."""

    variant: nvrtc.Variant
    blocks: int
    threads: int
    constants: Mapping[str, Constant]
    shared_bytes: int = 0
    cluster: int = 1
    # What each row of x adds to `blocks`, and to constants. A launch takes that off for its `missing` rows.
    blocks_a_row: int = 0
    constants_a_row: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.blocks > MOST_BLOCKS:
            raise UnsupportedError(f"the kernel would need {self.blocks:,} blocks, more than CUDA allows")

    def amended(self, constants: Mapping[str, Constant], **defines: int | str) -> "Kernel":
        """Returns the launch with these constants and macros, beside or in place of its own."""
        return replace(
            self, variant=self.variant.with_defines(**defines), constants={**self.constants, **constants}
        )

    def launcher(self, device: torch.device, *names: str | None) -> Callable[..., None]:
        """Returns a function of (stream, *addresses), which go to the fields with these names.

        An array or a struct takes an address for each word, and None skips one. Other pointers are null.
        """
        function = _function(self.variant, device.index, self.shared_bytes)
        overlaps = (
            card(device.index).capability >= (9, 0) and _driver_version() >= _DRIVER_THAT_CAPTURES_OVERLAP
        )
        return self.bound_to(driver.api().cuLaunchKernelEx, function, overlaps, names)

    def bound_to(
        self, enqueue: Callable[..., Any], function: object, overlaps: bool, names: Sequence[str | None]
    ) -> Callable[..., None]:
        layout = layout_of(self.variant)
        values: dict[int, int | float] = {}
        for constant in self.constants.items():
            layout.fill(values, *constant)
        rewritten, in_order = _addresses(self.variant, tuple(names), tuple(values))
        words = [values.get(word, 0) for word in range(len(layout.codes))]
        if early := next(compress(layout.names, words[: rewritten.size // 8]), None):
            raise CudaError(f"the kernel {layout.kernel} has the constant {early} before an address")
        arguments = ctypes.create_string_buffer(struct.pack("".join(layout.codes), *words))
        pack = rewritten.pack_into
        parameters = ctypes.c_void_p(ctypes.addressof(arguments))
        address, config, lock = ctypes.addressof(parameters), self._config(overlaps), threading.Lock()
        last_stream = last_missing = 0

        def launch(stream: int, *addresses: int, missing: int = 0, keep_alive: object = parameters) -> None:
            nonlocal last_stream, last_missing
            # The driver copies the arguments with the GIL dropped.
            with lock:
                pack(arguments, 0, *in_order(addresses))
                if stream != last_stream:
                    config.hStream = last_stream = stream
                if missing != last_missing:
                    config.gridDimX, last_missing = self.blocks - missing * self.blocks_a_row, missing
                    for name, a_row in self.constants_a_row.items():
                        word = layout.words(name).start
                        struct.pack_into("q", arguments, 8 * word, words[word] - missing * a_row)
                (status,) = enqueue(config, function, address, 0)
            if status:
                raise CudaError(f"cuLaunchKernelEx of {layout.kernel}: {status.name}")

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
def _addresses(
    variant: nvrtc.Variant, names: tuple[str | None, ...], constant_words: tuple[int, ...]
) -> tuple[struct.Struct, Callable[[tuple[int, ...]], tuple[int, ...]]]:
    """Returns the words that a launch rewrites, up to its last address, and which addresses they take."""
    layout = layout_of(variant)
    words = [word for name in names for word in ([None] if name is None else layout.words(name))]
    for word, (name, code) in enumerate(zip(layout.names, layout.codes, strict=True)):
        count = words.count(word) + (word in constant_words)
        if count > 1 or (count == 0 and code != POINTER):
            raise CudaError(f"the kernel {layout.kernel} is given {count} values for its argument {name}")
    taken = sorted(word for word in words if word is not None)
    codes = "".join("Q" if word in taken else "8x" for word in range(taken[-1] + 1))
    return struct.Struct(codes), _getter([words.index(word) for word in taken])


def _getter(indices: list[int]) -> Callable[[tuple[int, ...]], tuple[int, ...]]:
    # A slice is quicker, and gives a tuple for a single index too.
    start, stop = indices[0], indices[-1] + 1
    return itemgetter(slice(start, stop)) if indices == list(range(start, stop)) else itemgetter(*indices)


@cache
def _function(variant: nvrtc.Variant, index: int, shared_bytes: int) -> object:
    # The module is never unloaded, since a captured graph may launch it at any time.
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
