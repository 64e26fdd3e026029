"""A quantised layer's `weight`, which much model code reads only for its type, device or shape."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lt_tuner.errors import UnsupportedError


class DecodedWeight(torch.Tensor):
    """It holds no values. An operator that needs them gets the layer's `dequantize()`."""

    layer: Any
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: Any) -> "DecodedWeight":
        shape = layer.out_features, layer.in_features
        weight: Any = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=layer.dtype, device=layer.codes.device
        )
        weight.layer = layer
        return weight  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is torch.ops.aten.detach.default:  # as `.data` is
            return cls(args[0].layer)
        written = kwargs.get("out", args[0]) if operator._schema.is_mutable else None
        if any(isinstance(each, cls) for each in tree_leaves(written)):
            raise UnsupportedError("a quantised layer's weight cannot be written to: use load_state_dict")
        args, kwargs = tree_map_only(cls, lambda each: each.layer.dequantize(each.dtype), (args, kwargs))
        return operator(*args, **kwargs)
