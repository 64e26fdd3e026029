"""A quantised weight matrix, as dense, fused and expert products take it."""

import copy
from typing import Any, TypeVar

import numpy
import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.base import Packed, Rows, WeightFormat
from lt_tuner.formats.blocks import row_ranges
from lt_tuner.formats.table import FORMATS, format_named

Device = torch.device | str | int
Weight = TypeVar("Weight", bound="QuantizedWeight")


class QuantizedWeight:
    """An (N, K) matrix in a format's device layout, or a stack of them.

    Make one with `from_stored` or `quantize`. The layout may change with any release, so save `stored()`.
    """

    quantize_x = False  # whether a plan may round many rows of x to the weights' type

    def __init__(
        self,
        format: str,
        codes: torch.Tensor,
        scales: torch.Tensor,
        alpha: torch.Tensor | float | None = None,
        extra: Any = None,
        scale_layout: str = "plain",
    ) -> None:
        self.format, self.codes, self.scales, self.alpha = format, codes, scales, alpha
        self.extra, self.scale_layout = extra, scale_layout

    @classmethod
    def from_stored(cls: type[Weight], format: str, *stored: Any) -> Weight:
        """Repacks a format's standard tensors on their device. A GGML format has one: its blocks."""
        kind = format_named(format)
        if not len(kind.stored) <= len(stored) <= len(names := kind.stored + kind.optional):
            others = f", and any {' and '.join(kind.optional)}" if kind.optional else ""
            raise InputError(f"{kind} weights are made from {', '.join(kind.stored)}{others}")
        # gguf's arrays are read-only.
        tensors = [torch.tensor(each) if isinstance(each, numpy.ndarray) else each for each in stored]
        given = {
            name: each
            for name, each in zip(names, tensors, strict=False)
            if each is not None or name in kind.stored
        }
        check_tensors(" ".join(given), list(given.values()))
        check_together(f"a weight in {kind}", list(given.values()))
        weight = cls.__new__(cls)
        QuantizedWeight.__init__(weight, kind.spec.name, *kind.pack(*tensors))
        return weight

    @classmethod
    def quantize(cls: type[Weight], weights: torch.Tensor, format: str) -> Weight:
        """Quantises floating-point weights (N, K) on their device, with no calibration."""
        kind = format_named(format)
        if not isinstance(weights, torch.Tensor) or not weights.is_floating_point():
            given = getattr(weights, "dtype", type(weights).__name__)
            raise InputError(f"only a floating-point torch tensor can be quantised, not {given}")
        if weights.dim() != 2 or weights.shape[1] % kind.spec.block:
            raise InputError(
                f"weights must be (N, K), with K a multiple of {kind.spec.block}, not {tuple(weights.shape)}"
            )
        return cls.from_stored(format, *kind.quantize(weights.detach()))

    @property
    def kind(self) -> WeightFormat:
        return FORMATS[self.format]

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.scales, self.alpha, self.extra, self.scale_layout)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.kind.shape(self.codes))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self: Weight, device: Device) -> Weight:
        if not isinstance(device, Device):
            raise InputError(
                f"a {type(self).__name__} moves to a device, not to {device!r}; it serves every type of x"
            )
        moved = copy.copy(self)
        vars(moved).update(
            {name: each.to(device) for name, each in vars(self).items() if torch.is_tensor(each)}
        )
        return moved

    def stored(self) -> tuple[Any, ...]:
        """Returns the standard tensors that `from_stored` takes, with None for an absent one."""
        if self.scale_layout != "plain":
            raise InputError("only a weight with plain scales can be stored")
        return self.kind.unpack(self.packed)

    def rows(self, rows: Rows) -> torch.Tensor:
        """Decodes a slice of rows, or the rows at a tensor of indices, to fp32."""
        values = self.kind.decode(self.packed, rows, slice(0, self.shape[-1]), torch.float32)
        return values if self.alpha is None else values * self.alpha

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        weights = self.codes.new_empty(self.shape, dtype=dtype)
        for rows in row_ranges(self.shape[-2], self.shape[:-2].numel() * self.shape[-1]):
            weights[..., rows, :] = self.rows(rows)
        return weights

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.kind}, shape={tuple(self.shape)}, device='{self.device}')"


class FP8Weight(QuantizedWeight):
    """The tensors that `fp8_linear` takes, or a stack of experts', as one weight. Nothing is copied."""

    def __init__(self, weight: torch.Tensor, scale: torch.Tensor, quantize_x: bool = True) -> None:
        super().__init__("fp8", weight, scale)
        self.quantize_x = quantize_x


class NVFP4Weight(QuantizedWeight):
    """The tensors that `nvfp4_linear` takes, as one weight. Nothing is copied."""

    def __init__(
        self,
        weight: torch.Tensor,
        scale: torch.Tensor,
        alpha: float | torch.Tensor = 1.0,
        scale_layout: str = "plain",
    ) -> None:
        super().__init__("nvfp4", weight, scale, alpha, scale_layout=scale_layout)
