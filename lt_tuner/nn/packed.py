"""How a quantised layer moves, is stored, and takes another layer's place."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from lt_tuner.errors import InputError
from lt_tuner.nn.decoded_weight import is_weight_of, refuse_write
from lt_tuner.nn.saving import mark_when_saving

Layer = TypeVar("Layer", bound="PackedModule")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PackedModule(nn.Module):
    """Conversions of type change its parameters and `dtype`, and never a code or a scale."""

    stored: ClassVar[tuple[str, ...]]  # its `state_dict` but for any bias, and so its first arguments
    replaced: ClassVar[tuple[str, ...]] = ("weight",)  # the parameters of the plain layer

    codes: torch.Tensor
    scales: torch.Tensor

    def __init__(self, dtype: torch.dtype, **packed: torch.Tensor) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a weight
        mark_when_saving(PackedModule)
        self.dtype = dtype
        for name, tensor in packed.items():
            self.register_buffer(name, tensor.detach().contiguous(), persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.stored and name not in self.replaced:
            super().__setattr__(name, value)
        elif not is_weight_of(self, value):  # PEFT assigns a layer its own weight when it unloads an adapter
            refuse_write()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name in self.stored or name in self.replaced:
            refuse_write()
        super().register_parameter(name, param)

    def _standard(self) -> tuple[torch.Tensor, ...]:
        """The tensors that `stored` names."""
        raise NotImplementedError

    def _sizes(self) -> tuple[object, object]:
        """Of its weights and of their scales."""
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
        fp8 = [name for name, each in self.named_buffers(recurse=False) if each.dtype == torch.float8_e4m3fn]
        as_bytes = {name: self.get_buffer(name).view(torch.uint8) for name in fp8}
        return {**super().__getstate__(), "_buffers": {**self._buffers, **as_bytes}, "_fp8": fp8}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        mark_when_saving(PackedModule)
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
        for key in state_dict:  # even if not `strict`, since the model would quietly lack them
            if key.startswith(prefix) and self._changes_weights(key.removeprefix(prefix)):
                error_msgs.append(f"{key} cannot be applied to a quantised layer")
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

    def _changes_weights(self, key: str) -> bool:
        """Plain weights, or an adapter that PEFT could not attach, as to experts."""
        return key in self.replaced or "lora_" in key

    def _copy(self, other: "PackedModule", assign: bool) -> None:
        """In place unless `assign`, so that a captured graph sees the new weights."""
        for what, own, new in zip(("weights", "scales"), self._sizes(), other._sizes(), strict=True):
            if own != new:
                raise InputError(f"size mismatch: the layer's {what} are {own}, and these are {new}")
        for name, tensor in other.named_buffers():
            setattr(self, name, tensor if assign else self.get_buffer(name).copy_(tensor))

    def _take_over(self, layer: nn.Module) -> None:
        """`layer` loses its weights and becomes this one, but keeps its hooks and all that refer to it."""
        plain = vars(nn.Module())
        for name in self.replaced:
            delattr(layer, name)
        layer.__class__ = type(self)
        vars(layer).update({name: each for name, each in vars(self).items() if name not in plain})
        for name, tensor in self.named_buffers():
            layer.register_buffer(name, tensor, persistent=False)
