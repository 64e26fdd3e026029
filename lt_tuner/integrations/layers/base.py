"""What the quantised linear layers share: how they move, are stored, and take another layer's place."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from lt_tuner.cuda.torch_state import autocast_dtype
from lt_tuner.errors import InputError
from lt_tuner.formats.k_quant import row_ranges
from lt_tuner.integrations import operators  # noqa: F401 (for torch.compile)
from lt_tuner.integrations.layers.decoded_weight import DecodedWeight
from lt_tuner.ops.call import Function
from lt_tuner.routing.router import ROUTER

Layer = TypeVar("Layer", bound="QuantizedLinear")

HALVES = (torch.float16, torch.bfloat16)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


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
    return ROUTER.dispatch(function, options, tensors, None).to(dtype)


class QuantizedLinear(nn.Module):
    """`x @ weight.T + bias`. Conversions of type change the bias and `dtype`, and never a code or a scale."""

    stored: ClassVar[tuple[str, ...]]  # its `state_dict` but for the bias, and so its first arguments
    k_multiple: ClassVar[int] = 1
    _x_dtypes: ClassVar[tuple[torch.dtype, ...]] = HALVES

    codes: torch.Tensor
    scales: torch.Tensor
    bias: nn.Parameter | None

    def __init__(
        self, shape: tuple[int, int], bias: torch.Tensor | None, dtype: torch.dtype, **packed: torch.Tensor
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.dtype = dtype
        if bias is not None and (not isinstance(bias, torch.Tensor) or bias.shape != shape[:1]):
            raise InputError(f"the bias must be a tensor of {shape[:1]}, not {getattr(bias, 'shape', bias)}")
        is_ready = bias is None or isinstance(bias, nn.Parameter)
        self.register_parameter("bias", bias if is_ready else nn.Parameter(bias, requires_grad=False))  # type: ignore[arg-type]
        for name, tensor in packed.items():
            self.register_buffer(name, tensor.detach().contiguous(), persistent=False)

    @property
    def weight(self) -> torch.Tensor:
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

    def _standard(self) -> tuple[torch.Tensor, ...]:
        """The tensors that `stored` names."""
        raise NotImplementedError

    def _apply(self: Layer, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Layer:
        packed = list(self.buffers(recurse=False))

        def keeping_bits(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is each for each in packed):
                return fn(tensor)
            bits = tensor.view(_INTEGERS[tensor.element_size()])  # which `to` and `half` only move
            moved = fn(bits)
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        self.dtype = fn(self.codes.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(keeping_bits, recurse)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        """torch cannot read back an FP8 tensor that `pickle` wrote."""
        fp8 = [name for name, each in self.named_buffers() if each.dtype == torch.float8_e4m3fn]
        as_bytes = {name: self.get_buffer(name).view(torch.uint8) for name in fp8}
        return {**super().__getstate__(), "_buffers": {**self._buffers, **as_bytes}, "_fp8": fp8}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in vars(self).pop("_fp8"):
            setattr(self, name, self.get_buffer(name).view(torch.float8_e4m3fn))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(zip((prefix + name for name in self.stored), self._standard(), strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + name for name in self.stored]
        absent = [key for key in keys if key not in state_dict]
        given = [state_dict.pop(key) for key in keys if key in state_dict]
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        missing_keys += absent
        assign = local_metadata.get("assign_to_params_buffers", False)
        if given and absent:  # even if not `strict`, since codes mean nothing under other scales
            error_msgs.append(f"{', '.join(absent)} must come with the rest of the quantised layer")
        elif given:
            try:
                self._copy(
                    type(self)(*(each if assign else each.to(self.codes.device) for each in given)), assign
                )  # type: ignore[arg-type]
            except InputError as error:
                error_msgs.append(f"{keys[0]}: {error}")

    def _copy(self, other: "QuantizedLinear", assign: bool) -> None:
        """In place unless `assign`, so that a captured graph sees the new weights."""
        shapes = [[(each.out_features, each.in_features), tuple(each.scales.shape)] for each in (self, other)]
        for what, own, new in zip(("weights", "scales"), *shapes, strict=True):
            if own != new:
                raise InputError(f"size mismatch: the layer's {what} are {own}, and these are {new}")
        for name, tensor in other.named_buffers():
            setattr(self, name, tensor if assign else self.get_buffer(name).copy_(tensor))

    def take_place_of(self, layer: nn.Module) -> None:
        """`layer` becomes this one, but keeps its bias, its hooks and all that refer to it."""
        dtype, plain = layer.weight.dtype, vars(nn.Module())
        del layer.weight
        layer.__class__ = type(self)
        vars(layer).update(
            {name: each for name, each in vars(self).items() if name not in plain}, dtype=dtype
        )
        for name, tensor in self.named_buffers():
            layer.register_buffer(name, tensor, persistent=False)
