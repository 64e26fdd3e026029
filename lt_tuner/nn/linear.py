"""The quantised linear layer, and the subclasses that name a format."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from lt_tuner.adapters.pytorch import autocast_dtype
from lt_tuner.dispatcher import linear
from lt_tuner.errors import InputError
from lt_tuner.formats.spec import TORCH_DTYPES
from lt_tuner.formats.table import FORMATS, format_named
from lt_tuner.formats.weight import QuantizedWeight
from lt_tuner.nn.decoded_weight import DecodedWeight, TracedWeight
from lt_tuner.nn.module import QuantizedModule

_X_DTYPES = {name: tuple(map(TORCH_DTYPES.get, each.spec.x_dtypes)) for name, each in FORMATS.items()}


def multiply(x: torch.Tensor, weight: QuantizedWeight, bias: torch.Tensor | None) -> torch.Tensor:
    """`dispatcher.linear` as a layer calls it: under autocast, and for x of any floating-point type."""
    dtype = autocast_dtype(x.device.type) or x.dtype
    is_taken = dtype in _X_DTYPES[weight.format]
    if (is_taken and dtype == x.dtype) or not x.is_floating_point():
        return linear(x, weight, bias)
    return linear(x.to(dtype if is_taken else torch.bfloat16), weight, bias).to(dtype)


class QuantizedLinear(QuantizedModule, nn.Linear):
    """`x @ weight.T + bias`, for a `QuantizedWeight` of any format. `dtype` is the type of `layer.weight`.

    It is an nn.Linear so that libraries such as PEFT take it for one.
    """

    __module__ = "lt_tuner"
    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__([weight], dtype)
        self.out_features, self.in_features = n, _ = weight.shape
        if bias is not None and (not isinstance(bias, torch.Tensor) or bias.shape != (n,)):
            raise InputError(f"the bias must be a tensor of {(n,)}, not {getattr(bias, 'shape', bias)}")
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias, requires_grad=False))  # type: ignore[arg-type]

    @staticmethod
    def from_state_dict(
        format: str, state_dict: Mapping[str, Any], *, dtype: torch.dtype = torch.bfloat16
    ) -> "QuantizedLinear":
        """Makes a layer from the `state_dict` of one in that format."""
        kind = format_named(format)
        if state_dict.keys() - {"bias", *kind.optional, *QuantizedLinear.misfits(kind.spec.name)} != set(
            kind.stored
        ):
            raise InputError(
                f"a {kind} layer has {', '.join(kind.stored)} and any bias, not {list(state_dict)}"
            )
        weight = QuantizedLinear.weight_from(
            kind.spec.name, list(map(state_dict.get, kind.stored + kind.optional))
        )
        return linear_layer(weight, state_dict.get("bias"), dtype)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A read-only stand-in for model code that looks at it. Each use of its values decodes them anew."""
        if not torch.compiler.is_compiling():
            return DecodedWeight(self)
        values = self.dequantize(self.dtype)
        return values if torch.compiler.is_exporting() else TracedWeight(values)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Decodes the weights to (N, K)."""
        return self._operand().dequantize(dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters  # which lack a bias that is pruned or parametrised
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if input.dtype in _X_DTYPES[self.format] or input.is_cuda or not input.is_floating_point():
            return multiply(input, self._operand(), bias)
        return F.linear(input, self.dequantize(input.dtype), None if bias is None else bias.to(input))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={FORMATS[self.format]}"


class _GgmlLinear(QuantizedLinear):
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__(self.weight_from(self.format, [weight]), bias, dtype=dtype)


class Q4KLinear(_GgmlLinear):
    """A layer made from Q4_K blocks, as N rows of bytes."""

    __module__, format = "lt_tuner", "q4k"


class Q6KLinear(_GgmlLinear):
    """A layer made from Q6_K blocks, as N rows of bytes."""

    __module__, format = "lt_tuner", "q6k"


class NVFP4Linear(QuantizedLinear):
    """A layer made from bytes (N, K/2), e4m3 scales (N, K/16), and one scale that multiplies all."""

    __module__, format = "lt_tuner", "nvfp4"

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        weight_scale_2: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        stored = weight, weight_scale, weight_scale_2
        super().__init__(self.weight_from(self.format, stored), bias, dtype=dtype)


class FP8Linear(QuantizedLinear):
    """A layer made from e4m3 codes (N, K) and one scale, one for each row, or one for each 128x128 block.

    With `quantize_x`, many rows of x are rounded to FP8 where that is faster.
    """

    __module__, format = "lt_tuner", "fp8"

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        dtype: torch.dtype = torch.bfloat16,
        quantize_x: bool = True,
    ) -> None:
        super().__init__(self.weight_from(self.format, [weight, weight_scale]), bias, dtype=dtype)
        self.quantize_x = quantize_x


_NAMED = {each.format: each for each in (Q4KLinear, Q6KLinear, NVFP4Linear, FP8Linear)}


def linear_layer(
    weight: QuantizedWeight, bias: torch.Tensor | None = None, dtype: torch.dtype = torch.bfloat16
) -> QuantizedLinear:
    """Makes a layer of the subclass that names the weight's format, if there is one."""
    layer: QuantizedLinear = object.__new__(_NAMED.get(weight.format, QuantizedLinear))
    QuantizedLinear.__init__(layer, weight, bias, dtype=dtype)
    return layer
