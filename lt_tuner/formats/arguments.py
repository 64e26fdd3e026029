"""Checks of the tensors that users pass."""

from collections.abc import Sequence

import torch

from lt_tuner.errors import InputError


def check_tensors(names: str, values: Sequence[object]) -> None:
    for name, value in zip(names.split(), values, strict=False):
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{name} must be a tensor, not {type(value).__name__}")


def is_ordinary(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether all are strided tensors of known sizes on one device."""
    return all(
        tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.device == tensors[0].device
        and all(type(size) is int for size in tensor.shape)
        for tensor in tensors
    )


def check_together(op: str, tensors: Sequence[torch.Tensor]) -> None:
    if not is_ordinary(tensors):
        places = sorted({str(tensor.device) for tensor in tensors})
        raise InputError(f"{op} takes dense tensors on one device; these are on {' and '.join(places)}")
