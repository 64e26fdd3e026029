"""A quantised weight matrix, as dense, fused and expert products take it."""

import copy
from collections.abc import Iterable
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

    Make one with `from_stored`, `quantize` or `stack`. The layout may change with any release, so save
    `stored()`.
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
        """Quantises floating-point weights (N, K) or (E, N, K) on their device, with no calibration."""
        kind = format_named(format)
        if not isinstance(weights, torch.Tensor) or not weights.is_floating_point():
            given = getattr(weights, "dtype", type(weights).__name__)
            raise InputError(f"only a floating-point torch tensor can be quantised, not {given}")
        if weights.dim() == 3:
            return cls.stack(QuantizedWeight.quantize(each, format) for each in weights)
        if weights.dim() != 2 or weights.shape[1] % kind.spec.block:
            raise InputError(
                f"weights must be (N, K), with K a multiple of {kind.spec.block}, not {tuple(weights.shape)}"
            )
        return cls.from_stored(format, *kind.quantize(weights.detach()))

    @classmethod
    def stack(cls: type[Weight], matrices: Iterable["QuantizedWeight"]) -> Weight:
        """Joins matrices of one format and shape into (E, N, K), as `experts` takes them."""
        given = list(matrices)
        if not given or not all(
            isinstance(each, QuantizedWeight) and len(each.shape) == 2 and each.scale_layout == "plain"
            for each in given
        ):
            raise InputError("a stack is made from one or more quantised matrices (N, K), with plain scales")
        if len(kinds := {(each.format, each.shape, each.device): each for each in given}) > 1:
            raise InputError(
                "a stack's matrices must be alike, and these are {} and {}".format(*kinds.values())
            )
        codes, scales, alphas, extras, _ = zip(
            *given[0].kind.alike([each.packed for each in given]), strict=True
        )
        is_shared = not isinstance(extras[0], numpy.ndarray)
        if len({(each.shape, each.dtype) for each in scales}) > 1 or (is_shared and len(set(extras)) > 1):
            raise InputError("a stack's matrices must have scales of one kind, and these differ")
        alpha = (
            None
            if alphas[0] is None
            else torch.stack(
                [torch.as_tensor(each, device=codes[0].device).float().reshape(()) for each in alphas]
            )
        )
        weight, kind, stacks = cls.__new__(cls), given[0].kind, (torch.stack(codes), torch.stack(scales))
        extra = extras[0] if is_shared else numpy.stack(extras)
        packed = kind.pack(*stacks) if kind.packs_stacks else Packed(*stacks, alpha, extra)
        QuantizedWeight.__init__(weight, kind.spec.name, *packed)
        weight.quantize_x = all(each.quantize_x for each in given)
        return weight

    def unbind(self) -> list["QuantizedWeight"]:
        """Returns a stack's matrices, which share its memory."""
        if len(self.shape) != 3:
            raise InputError(f"{self} is no stack")

        def own(each: Any, at: int) -> Any:
            return each[at] if getattr(each, "shape", ())[:1] == (len(self.codes),) else each

        return [
            QuantizedWeight(self.format, *(own(each, at) for each in self.packed))
            for at in range(len(self.codes))
        ]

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
        """Returns the standard tensors that `from_stored` takes, or stacks of them. An absent one is None."""
        if self.scale_layout != "plain":
            raise InputError("only a weight with plain scales can be stored")
        if len(self.shape) == 2 or self.kind.packs_stacks:
            return self.kind.unpack(self.packed)
        tensors = zip(*(each.stored() for each in self.unbind()), strict=True)
        return tuple(None if each[0] is None else torch.stack(each) for each in tensors)

    def rows(self, rows: Rows) -> torch.Tensor:
        """Decodes a slice of rows, or the rows at a tensor of indices, to fp32."""
        if len(self.shape) > 2:
            return torch.stack([each.rows(rows) for each in self.unbind()])
        values = self.kind.decode(self.packed, rows, slice(0, self.shape[-1]), torch.float32)
        return values if self.alpha is None else values * self.alpha

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        weights = self.codes.new_empty(self.shape, dtype=dtype)
        for values, matrix in (
            zip(weights, self.unbind(), strict=True) if weights.dim() > 2 else [(weights, self)]
        ):
            for rows in row_ranges(*values.shape):
                values[rows] = matrix.rows(rows)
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
