"""Tests for scales that no sound checkpoint has. Sound tensors cost only a reduction, and no copy."""

from math import inf

import torch

from lt_tuner.errors import InputError


def value_range(tensor: torch.Tensor) -> list[float]:
    """Returns the least and the largest value, which are both NaN if any value is."""
    return torch.stack(tensor.detach().aminmax()).tolist() if tensor.numel() else [1, 1]


def has_zero_scale(key: str, scales: torch.Tensor) -> bool:
    """Raises InputError for any other scale that is not positive and finite."""
    low, high = value_range(scales)
    if not -inf < low <= high < inf:
        raise InputError(f"{key!r} has a scale that is not finite")
    if low < 0:
        raise InputError(f"{key!r} has a scale that is negative")
    return low == 0


def check_unscaled(key: str, codes: torch.Tensor) -> None:
    """Raises InputError unless these codes, whose scales are zero, are zero too."""
    if codes.any():
        raise InputError(f"{key!r} has a scale of zero for weights that are not zero")
