"""A weight matrix in one of GGML's K types, ready for the kernels."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import numpy
import torch
from numpy.typing import NDArray

from lt_tuner.errors import InputError
from lt_tuner.formats.gguf_file import read_blocks
from lt_tuner.formats.q4k import format as q4k
from lt_tuner.formats.q6k import format as q6k

_WEIGHTS_AT_ONCE = 2**22
_LARGEST = torch.finfo(torch.float16).max

Device = torch.device | str | int
Weight = TypeVar("Weight", bound="KQuantWeight")


class KQuantWeight:
    """Its layout may change with any release, so store GGML's blocks, and not this."""

    _format: ModuleType  # q4k or q6k

    def __init__(self, _packed: tuple[torch.Tensor, torch.Tensor]) -> None:
        if not isinstance(_packed, tuple):
            raise InputError(f"a {type(self).__name__} comes from a method such as its from_blocks")
        self._packed = _packed

    @classmethod
    def from_blocks(cls: type[Weight], blocks: torch.Tensor | NDArray[numpy.uint8]) -> Weight:
        """Repacks GGML's bytes, (N, K / 256 * bytes) or (N, K / 256, bytes), on their device."""
        name, size = cls._format.NAME, cls._format.BLOCK_BYTES
        if isinstance(blocks, numpy.ndarray) and blocks.dtype == numpy.uint8:
            blocks = torch.from_numpy(blocks.copy())  # gguf's arrays are read-only
        if not isinstance(blocks, torch.Tensor) or blocks.dtype != torch.uint8:
            raise InputError(
                f"{name} blocks must be uint8, not {getattr(blocks, 'dtype', type(blocks).__name__)}"
            )
        rows = blocks.flatten(1) if blocks.shape[2:] == (size,) else blocks
        if rows.dim() != 2 or rows.shape[1] % size:
            raise InputError(
                f"{name} blocks must be (N, K / 256 * {size}), with K a multiple of 256, "
                f"not {tuple(blocks.shape)}"
            )
        return cls._repacked(
            rows, rows.shape[1] // size * q4k.BLOCK, lambda some: some.unflatten(1, (-1, size))
        )

    @classmethod
    def from_gguf(
        cls: type[Weight], path: str | os.PathLike[str], name: str, *, device: Device = "cpu"
    ) -> Weight:
        """Loads the tensor `name`, such as "blk.0.attn_q.weight". Needs the gguf extra."""
        return cls.from_blocks(read_blocks(path, name, cls._format.NAME).to(device))

    @classmethod
    def _repacked(
        cls: type[Weight], source: torch.Tensor, k: int, blocks_of: Callable[[torch.Tensor], torch.Tensor]
    ) -> Weight:
        specs = cls._format.packed_specs(len(source), k)
        codes, scales = (source.new_empty(each.shape, dtype=each.dtype) for each in specs)
        for rows in row_ranges(len(source), k):
            groups = cls._format.read_blocks(blocks_of(source[rows]))
            cls._check_range(groups.bounds())
            codes[:, rows], scales[:, rows] = cls._format.pack(groups)
        return cls((codes, scales))

    @classmethod
    def _check_range(cls, values: torch.Tensor) -> None:
        if not (values.abs() <= _LARGEST).all():
            raise InputError(
                f"{cls._format.NAME} weights must be finite and within fp16's range, and some are not"
            )

    @property
    def shape(self) -> torch.Size:
        steps, n, _ = self._packed[0].shape
        return torch.Size((n, steps * q4k.STEP))

    @property
    def device(self) -> torch.device:
        return self._packed[0].device

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._packed)

    def to(self: Weight, device: Device) -> Weight:
        if not isinstance(device, Device):
            raise InputError(
                f"a {type(self).__name__} moves to a device, not to {device!r}; it serves every type of x"
            )
        codes, scales = self._packed
        return type(self)((codes.to(device), scales.to(device)))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        codes, scales = self._packed
        weights = codes.new_empty(self.shape, dtype=dtype)
        for rows in row_ranges(*self.shape):
            weights[rows] = self._format.unpack(codes[:, rows], scales[:, rows]).weights(torch.float32)
        return weights

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, device='{self.device}')"


class Q6KWeight(KQuantWeight):
    """An (N, K) matrix at 7 bits a weight. Make one with `from_blocks` or `from_gguf`."""

    _format = q6k


def row_ranges(n: int, k: int) -> list[slice]:
    """Few enough rows at a time that the temporaries stay small."""
    step = max(1, _WEIGHTS_AT_ONCE // max(k, 1))
    return [slice(first, min(first + step, n)) for first in range(0, n if k else 0, step)]
