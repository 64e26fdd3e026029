"""How a layer holds, moves and stores quantised weights, and takes a plain layer's place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from lt_tuner.errors import InputError
from lt_tuner.formats.base import WeightFormat
from lt_tuner.formats.table import FORMATS
from lt_tuner.formats.weight import FP8Weight, NVFP4Weight, QuantizedWeight
from lt_tuner.nn.decoded_weight import is_weight_of, refuse_write
from lt_tuner.nn.saving import mark_when_saving

Layer = TypeVar("Layer", bound="QuantizedModule")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _looks_plain(kind: WeightFormat) -> bool:
    """Whether the stored codes have the weights' shape, so that a plain layer would take them for weights."""
    return kind.row_shape(kind.spec.block) == (kind.spec.block,)


def stored_names(weight: str, format: str) -> list[str]:
    """Returns the keys of the standard tensors of a weight of that name, the optional ones last."""
    return [name.replace("weight", weight) for name in FORMATS[format].stored + FORMATS[format].optional]


def unstacked(stored: Sequence[Any]) -> list[list[Any]]:
    """Returns each matrix's standard tensors, from stacks of them."""
    counts = {each.shape[:1] if torch.is_tensor(each) else () for each in stored if each is not None}
    if len(counts) != 1 or not (count := counts.pop()):
        raise InputError("a stack's tensors must each have the same number of experts as their first size")
    return [[None if each is None else each[at] for each in stored] for at in range(count[0])]


class QuantizedModule(nn.Module):
    """A layer whose buffers are the tensors of one or more `QuantizedWeight`s.

    Conversions of type change its parameters and `dtype`, and never a code or a scale.
    """

    # For each number of weights, the prefix of each one's buffers, by its stored name.
    prefixes: ClassVar[Mapping[int, Mapping[str, str]]] = {1: {"weight": ""}}
    replaced: ClassVar[tuple[str, ...]] = ("weight",)  # the parameters of the plain layer
    dimensions: ClassVar[int] = 2  # of each weight

    format: str  # of the first weight
    _formats: dict[str, str]  # of each, by its prefix
    quantize_x: bool  # whether a plan may round x to the weights' type, where the format has such plans
    codes: torch.Tensor
    scales: torch.Tensor

    def __init__(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # nn.Linear's would make a weight
        mark_when_saving(QuantizedModule)
        prefixes = self.prefixes[len(weights)]
        for name, weight in zip(prefixes, weights, strict=True):
            if not isinstance(weight, QuantizedWeight):
                raise InputError(f"{name} must be a QuantizedWeight, not {type(weight).__name__}")
            if len(weight.shape) != self.dimensions:
                raise InputError(f"{name} must have {self.dimensions} dimensions, not {tuple(weight.shape)}")
        formats = {prefix: each.format for prefix, each in zip(prefixes.values(), weights, strict=True)}
        vars(self).update(format=weights[0].format, quantize_x=weights[0].quantize_x, _formats=formats)
        self.dtype, self._extras = dtype, dict[str, Any]()
        for prefix, weight in zip(prefixes.values(), weights, strict=True):
            if isinstance(weight, FP8Weight | NVFP4Weight):  # whose tensors nothing has checked yet
                weight = self.weight_from(weight.format, weight.stored())
            self._extras[prefix] = weight.extra
            for name in ("codes", "scales", "alpha"):
                if (tensor := getattr(weight, name)) is not None:
                    tensor = torch.as_tensor(tensor, device=weight.device).detach().contiguous()
                    self.register_buffer(prefix + name, tensor, persistent=False)

    @classmethod
    def stored_names(cls, *formats: str) -> list[list[str]]:
        """Returns the keys of each weight's standard tensors in a `state_dict`."""
        return [
            stored_names(own, each) for own, each in zip(cls.prefixes[len(formats)], formats, strict=True)
        ]

    @classmethod
    def misfits(cls, *formats: str) -> list[str]:
        """Names what is saved as an empty tensor, so that a plain model refuses the `state_dict`."""
        return [name for name in cls.replaced[-1:] if name not in cls.stored_names(*formats)[-1]]

    @classmethod
    def weight_from(cls, format: str, stored: Sequence[Any]) -> QuantizedWeight:
        """Makes one weight from its tensors in a `state_dict` or a checkpoint."""
        (first, *others), kind = stored, FORMATS[format]
        if cls.dimensions > 2 and not kind.packs_stacks:
            return QuantizedWeight.stack(
                QuantizedModule.weight_from(format, each) for each in unstacked(stored)
            )
        if (
            len(row := kind.row_shape(kind.spec.block)) > 1
            and tuple(getattr(first, "shape", ()))[2:] != row[1:]
        ):
            raise InputError(
                f"{kind} blocks must be (N, blocks, {row[1]}), since other types have rows as long"
            )
        if _looks_plain(kind) and torch.is_tensor(first) and first.dim() > cls.dimensions:
            first = first.squeeze(0)
        return QuantizedWeight.from_stored(format, first, *others)

    @property
    def quantized_weights(self) -> list[QuantizedWeight]:
        """The layer's weights, which share its buffers."""
        weights = list(map(self._operand, self._formats))
        for weight, extra in zip(weights, self._extras.values(), strict=True):
            weight.extra = extra
        return weights

    def _operand(self, prefix: str = "") -> QuantizedWeight:
        """Returns a weight without its `extra`, on which torch.compile would put guards."""
        buffers: Any = self._buffers  # Module.__getattr__ takes longer than all the rest
        weight = QuantizedWeight(
            self._formats[prefix] if prefix else self.format,
            buffers[prefix + "codes"],
            buffers[prefix + "scales"],
            buffers.get(prefix + "alpha"),
        )
        weight.quantize_x = self.quantize_x
        return weight

    def _is_read_only(self, name: str) -> bool:
        return name in self.replaced or any(
            name in each for each in self.stored_names(*self._formats.values())
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._is_read_only(name):
            super().__setattr__(name, value)
        elif not is_weight_of(self, value):  # PEFT assigns a layer its own weight when it unloads an adapter
            refuse_write()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if self._is_read_only(name):
            refuse_write()
        super().register_parameter(name, param)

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
        # torch cannot read back an FP8 tensor that `pickle` wrote.
        fp8 = [name for name, each in self.named_buffers(recurse=False) if each.dtype == torch.float8_e4m3fn]
        as_bytes = {name: self.get_buffer(name).view(torch.uint8) for name in fp8}
        return {**super().__getstate__(), "_buffers": {**self._buffers, **as_bytes}, "_fp8": fp8}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_formats": dict.fromkeys(state["_extras"], state["format"]), **state})
        mark_when_saving(QuantizedModule)
        for name in vars(self).pop("_fp8"):
            setattr(self, name, self.get_buffer(name).view(torch.float8_e4m3fn))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for names, weight in zip(
            self.stored_names(*self._formats.values()), self.quantized_weights, strict=True
        ):
            first, *others = weight.stored()
            tensors = first[None] if _looks_plain(weight.kind) else first, *others
            destination.update(
                {prefix + name: each for name, each in zip(names, tensors, strict=True) if each is not None}
            )
        destination.update(
            {prefix + name: self.scales.new_empty(0) for name in self.misfits(*self._formats.values())}
        )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        local_metadata, _strict, missing_keys, _unexpected_keys, error_msgs = others
        formats = list(self._formats.values())
        keys = [[prefix + name for name in names] for names in self.stored_names(*formats)]
        given = {key: state_dict.pop(key) for own in keys for key in own if key in state_dict}
        absent = [
            key
            for own, format in zip(keys, formats, strict=True)
            for key in own[: len(FORMATS[format].stored)]
            if key not in given
        ]
        for key in (prefix + name for name in self.misfits(*formats)):
            if key in state_dict and not state_dict[key].numel():
                del state_dict[key]
        # Plain weights, or an adapter that PEFT could not attach, as to experts. They are errors even if not
        # `strict`, since the model would quietly lack them.
        for key in state_dict:
            if key.startswith(prefix) and ((name := key[len(prefix) :]) in self.replaced or "lora_" in name):
                error_msgs.append(f"{key} cannot be applied to a quantised layer")
        super()._load_from_state_dict(state_dict, prefix, *others)
        missing_keys += absent
        assign = local_metadata.get("assign_to_params_buffers", False)
        if given and absent:  # even if not `strict`, since codes mean nothing under other scales
            error_msgs.append(f"{', '.join(absent)} must come with the rest of the quantised layer")
        elif given:
            given = {key: each if assign else each.to(self.codes.device) for key, each in given.items()}
            try:
                weights = [
                    self.weight_from(format, list(map(given.get, own)))
                    for own, format in zip(keys, formats, strict=True)
                ]
                self._copy(weights, assign)
            except InputError as error:
                error_msgs.append(f"{keys[0][0]}: {error}")

    def _copy(self, weights: Sequence[QuantizedWeight], assign: bool) -> None:
        """Copies new weights in place unless `assign`, so that a captured graph sees them."""
        for own, new in zip(self.quantized_weights, weights, strict=True):
            for what, one, other in (("weights", own, new), ("scales", own.scales, new.scales)):
                if (shape := tuple(one.shape)) != (given := tuple(other.shape)):
                    raise InputError(f"size mismatch: the layer's {what} are {shape}, and these are {given}")
            if own.scales.dtype != new.scales.dtype:
                raise InputError("its scales and zero points are of another kind than the layer's")
        source = type(self).__new__(type(self))
        QuantizedModule.__init__(source, weights, self.dtype)
        self._extras = source._extras
        for name, tensor in source.named_buffers():
            setattr(self, name, tensor if assign else self.get_buffer(name).copy_(tensor))

    def take_place_of(self, layer: nn.Module) -> None:
        """Turns a plain layer into this one. It keeps its type, its bias, its hooks and its identity."""
        self.dtype, plain = getattr(layer, self.replaced[0]).dtype, vars(nn.Module())
        for name in self.replaced:
            delattr(layer, name)
        vars(layer).update({name: each for name, each in vars(self).items() if name not in plain})
        layer.__class__ = type(self)
        for name, tensor in self.named_buffers():
            vars(layer).pop(name, None)  # gpt-oss's experts have an alpha of their own
            layer.register_buffer(name, tensor, persistent=False)
