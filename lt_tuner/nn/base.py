"""What the quantised linear layers share."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from lt_tuner.adapters.pytorch import autocast_dtype
from lt_tuner.dispatcher import operators  # noqa: F401 (for torch.compile)
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError
from lt_tuner.formats.blocks import row_ranges
from lt_tuner.formats.spec import HALVES
from lt_tuner.nn.decoded_weight import DecodedWeight
from lt_tuner.nn.packed import PackedModule
from lt_tuner.ops.call import Function


def multiply(
    function: Function,
    options: tuple[Any, ...],
    x: torch.Tensor,
    *operands: torch.Tensor | None,
    x_dtypes: tuple[torch.dtype, ...] = HALVES,
) -> torch.Tensor:
    """As a layer does: under autocast, and for x of any floating-point type."""
    dtype = autocast_dtype(x.device.type) or x.dtype
    narrow = x.to(dtype if dtype in x_dtypes else torch.bfloat16) if x.is_floating_point() else x
    tensors = (narrow, *[each for each in operands if each is not None])
    return DISPATCHER.dispatch(function, options, tensors, None).to(dtype)


class QuantizedLinear(PackedModule, nn.Linear):
    """`x @ weight.T + bias`. It is an nn.Linear so that libraries such as PEFT take it for one."""

    k_multiple: ClassVar[int] = 1
    _x_dtypes: ClassVar[tuple[torch.dtype, ...]] = HALVES

    bias: nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self, shape: tuple[int, int], bias: torch.Tensor | None, dtype: torch.dtype, **packed: torch.Tensor
    ) -> None:
        super().__init__(dtype, **packed)
        self.out_features, self.in_features = shape
        if bias is not None and (not isinstance(bias, torch.Tensor) or bias.shape != shape[:1]):
            raise InputError(f"the bias must be a tensor of {shape[:1]}, not {getattr(bias, 'shape', bias)}")
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias, requires_grad=False))  # type: ignore[arg-type]

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """For model code that reads a layer's weight. Each use of its values decodes them anew."""
        return self.dequantize(self.dtype) if torch.compiler.is_compiling() else DecodedWeight(self)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The weights (N, K)."""
        weights = self.codes.new_empty((self.out_features, self.in_features), dtype=dtype)
        for rows in row_ranges(self.out_features, self.in_features):
            weights[rows] = self._decoded(rows)
        return weights

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.dtype in self._x_dtypes or input.is_cuda or not input.is_floating_point():
            return self._multiply(input)
        return F.linear(
            input, self.dequantize(input.dtype), None if self.bias is None else self.bias.to(input)
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _decoded(self, rows: slice) -> torch.Tensor:
        """Those rows of the weights, in fp32."""
        raise NotImplementedError

    def _sizes(self) -> tuple[object, object]:
        return (self.out_features, self.in_features), tuple(self.scales.shape)

    def take_place_of(self, layer: nn.Module) -> None:
        """`layer` becomes this one, but keeps its bias."""
        self.dtype = layer.weight.dtype  # type: ignore[assignment]
        self._take_over(layer)
