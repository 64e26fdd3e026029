"""A quantised layer's `weight`, which much model code reads only for its type, device or shape."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.adapters.pytorch import is_alias_of, make_wrapper_subclass, tree_leaves, tree_map_only
from lt_tuner.errors import UnsupportedError


def refuse_write(*arguments: object, **keywords: object) -> NoReturn:
    raise UnsupportedError(
        "a quantised layer's weight cannot be written to. Change the weights, or merge an adapter, before "
        "quantising; load_state_dict takes new quantised ones, and dequantize() gives a copy"
    )


class DecodedWeight(torch.Tensor):
    """A read-only tensor. An operator gets the layer's `dequantize()`, and its views are read-only too."""

    _source: Any  # the layer, or the values of a view
    __torch_function__ = pytorch.no_torch_function

    def __new__(cls, source: Any) -> "DecodedWeight":
        if isinstance(source, torch.Tensor):
            layout = source.shape, source.stride(), source.storage_offset()
            weight = make_wrapper_subclass(cls, *layout, dtype=source.dtype, device=source.device)
        else:
            shape = source.out_features, source.in_features
            weight = make_wrapper_subclass(cls, shape, dtype=source.dtype, device=source.codes.device)
        weight._source = source
        return weight  # type: ignore[no-any-return]

    def _read(self) -> torch.Tensor:
        source = self._source
        return source if isinstance(source, torch.Tensor) else source.dequantize(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(each, cls) for each in _written(operator, args, kwargs or {})):
            refuse_write()

        def view(source: Any) -> torch.Tensor:
            with torch.inference_mode(args[0].is_inference()):  # a view shares its base's version counter
                return cls(source)

        if operator is torch.ops.aten.detach.default:  # as `.data` is
            return view(args[0]._source)
        given, named = tree_map_only(cls, cls._read, (args, kwargs or {}))
        result = operator(*given, **named)
        if not (args and isinstance(args[0], cls)):
            return result
        return tree_map_only(
            torch.Tensor, lambda each: view(each) if is_alias_of(each, given[0]) else each, result
        )

    # None of the rest passes through an operator.

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("data", "__class__"):  # the latter by `swap_tensors`
            super().__setattr__(name, value)
        elif not is_weight_of(self._source, value):
            refuse_write()

    apply_ = map_ = map2_ = __dlpack__ = refuse_write

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._read().tolist()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __format__(self, format_spec: str) -> str:
        return format(self._read(), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._read())


class TracedWeight(DecodedWeight):
    """Decoded values that torch.compile can trace, so that a write raises there too."""

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_source"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, torch.Tensor], *_: object) -> DecodedWeight:
        return TracedWeight(tensors["_source"])


def is_weight_of(layer: object, value: object) -> bool:
    """Whether assigning the value to the layer's weight would change nothing."""
    return isinstance(value, DecodedWeight) and value._source is layer


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    schema = pytorch.schema_of(operator)
    if schema.name == "aten::set_":  # which would give a writable alias
        yield from args
    for at, argument in enumerate(schema.arguments):
        # Collectives such as `broadcast_` say so only by their names.
        if (argument.alias_info and argument.alias_info.is_write) or (at == 0 and schema.name.endswith("_")):
            yield from tree_leaves(args[at] if at < len(args) else kwargs.get(argument.name))
