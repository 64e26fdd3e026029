"""A weight matrix in Q4_K, ready for `dispatcher.q4k_linear`."""

import os
from collections.abc import Callable

import numpy
import torch
from numpy.typing import NDArray

from lt_tuner.errors import InputError
from lt_tuner.formats import q4k
from lt_tuner.formats.gguf_file import read_q4k_blocks
from lt_tuner.formats.q4k_fit import fit_blocks

_WEIGHTS_AT_ONCE = 2**22
_LARGEST = torch.finfo(torch.float16).max

Device = torch.device | str | int


class Q4KWeight:
    """An (N, K) matrix at 5 bits a weight. Make one with `from_blocks`, `from_gguf` or `quantize`.

    Its layout may change with any release, so store GGML's blocks, and not this.
    """

    def __init__(self, _packed: tuple[torch.Tensor, torch.Tensor]) -> None:
        if not isinstance(_packed, tuple):
            raise InputError("a Q4KWeight comes from its from_blocks, from_gguf or quantize")
        self._packed = _packed

    @classmethod
    def from_blocks(cls, blocks: torch.Tensor | NDArray[numpy.uint8]) -> "Q4KWeight":
        """Repacks GGML's bytes, (N, K / 256 * 144) or (N, K / 256, 144), on their device."""
        if isinstance(blocks, numpy.ndarray) and blocks.dtype == numpy.uint8:
            blocks = torch.from_numpy(blocks.copy())  # gguf's arrays are read-only
        if not isinstance(blocks, torch.Tensor) or blocks.dtype != torch.uint8:
            raise InputError(
                f"Q4_K blocks must be uint8, not {getattr(blocks, 'dtype', type(blocks).__name__)}"
            )
        rows = blocks.flatten(1) if blocks.shape[2:] == (q4k.BLOCK_BYTES,) else blocks
        if rows.dim() != 2 or rows.shape[1] % q4k.BLOCK_BYTES:
            raise InputError(
                f"Q4_K blocks must be (N, K / 256 * 144), with K a multiple of 256, not {tuple(blocks.shape)}"
            )
        k = rows.shape[1] // q4k.BLOCK_BYTES * q4k.BLOCK
        return cls(_repack(rows, k, lambda some: some.unflatten(1, (-1, q4k.BLOCK_BYTES))))

    @classmethod
    def from_gguf(cls, path: str | os.PathLike[str], name: str, *, device: Device = "cpu") -> "Q4KWeight":
        """Loads the tensor `name`, such as "blk.0.attn_q.weight". Needs the gguf extra."""
        return cls.from_blocks(read_q4k_blocks(path, name).to(device))

    @classmethod
    def quantize(cls, weights: torch.Tensor) -> "Q4KWeight":
        """Fits Q4_K blocks to floating-point weights (N, K), on their device."""
        if not isinstance(weights, torch.Tensor) or not weights.is_floating_point():
            kind = getattr(weights, "dtype", type(weights).__name__)
            raise InputError(f"only a floating-point torch tensor can be quantised, not {kind}")
        if weights.dim() != 2 or weights.shape[1] % q4k.BLOCK:
            raise InputError(f"weights must be (N, K), with K a multiple of 256, not {tuple(weights.shape)}")

        def blocks_of(rows: torch.Tensor) -> torch.Tensor:
            values = rows.float()
            _check_range(values)
            return fit_blocks(values)

        return cls(_repack(weights.detach(), weights.shape[1], blocks_of))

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

    def to(self, device: Device) -> "Q4KWeight":
        if not isinstance(device, Device):
            raise InputError(f"a Q4KWeight moves to a device, not to {device!r}; it serves every type of x")
        codes, scales = self._packed
        return type(self)((codes.to(device), scales.to(device)))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        codes, scales = self._packed
        weights = codes.new_empty(self.shape, dtype=dtype)
        for rows in _row_ranges(*self.shape):
            weights[rows] = q4k.unpack(codes[:, rows], scales[:, rows]).weights(torch.float32)
        return weights

    def __repr__(self) -> str:
        return f"Q4KWeight(shape={tuple(self.shape)}, device='{self.device}')"


def _repack(
    source: torch.Tensor, k: int, blocks_of: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    code_shape, scale_shape = q4k.packed_shapes(len(source), k)
    codes = source.new_empty(code_shape, dtype=torch.uint8)
    scales = source.new_empty(scale_shape, dtype=torch.float16)
    for rows in _row_ranges(len(source), k):
        groups = q4k.read_blocks(blocks_of(source[rows]))
        _check_range(q4k.MIDDLE_CODE * groups.scales.abs() + groups.middles.abs())
        codes[:, rows], scales[:, rows] = q4k.pack(groups)
    return codes, scales


def _check_range(values: torch.Tensor) -> None:
    if not (values.abs() <= _LARGEST).all():
        raise InputError("Q4_K weights must be finite and within fp16's range, and some of these are not")


def _row_ranges(n: int, k: int) -> list[slice]:
    """Few enough rows at a time that the temporaries stay small."""
    step = max(1, _WEIGHTS_AT_ONCE // max(k, 1))
    return [slice(first, first + step) for first in range(0, n if k else 0, step)]
