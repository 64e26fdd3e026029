"""The alphas and scales of calls with NVFP4 operands."""

from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Any

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.nvfp4.codec import BLOCK, scale_count

NVFP4_OPTIONS = "str scale_layout, float? alpha"
_BAD_ALPHA = "alpha must be a number, or a floating-point tensor with one element"


def with_alphas(
    tensors: Sequence[torch.Tensor], *alphas: object
) -> tuple[tuple[object, ...], Sequence[torch.Tensor]]:
    """Returns a call's options and tensors. An alpha that is a tensor joins those, and its option is None."""
    options: tuple[object, ...] = ()
    for alpha in alphas:
        if isinstance(alpha, torch.Tensor):
            options, tensors = (*options, None), (*tensors, alpha)
        elif alpha is None:
            raise InputError(_BAD_ALPHA)
        else:
            options = (*options, alpha)
    return options, tensors


def alpha_numbers(
    names: Sequence[str], alphas: Sequence[Any], tensors: Sequence[torch.Tensor]
) -> dict[str, float]:
    """Checks what `with_alphas` made, and returns the alphas that are numbers."""
    on_device = tensors[len(tensors) - sum(alpha is None for alpha in alphas) :]
    if not all(isinstance(alpha, Real | None) for alpha in alphas) or any(
        alpha.numel() != 1 or not alpha.is_floating_point() for alpha in on_device
    ):
        raise InputError(_BAD_ALPHA)
    return {name: float(alpha) for name, alpha in zip(names, alphas, strict=True) if alpha is not None}


def check_scale_shape(
    name: str, scale: torch.Tensor, values: torch.Tensor, layout: str, is_vector: bool = False
) -> None:
    """Checks the scales of `values`, which are bytes with or without a batch."""
    k = 2 * values.shape[-1]
    if layout == "plain":
        wanted = (*values.shape[:-1], k // BLOCK)
        if scale.shape != wanted:
            raise InputError(
                f"plain {name} must be {wanted}, not {tuple(scale.shape)}; tiles need scale_layout='tiled'"
            )
        return
    *batch, rows = (*values.shape[:-1], 1) if is_vector else values.shape[:-1]
    wanted = (*batch, scale_count(rows, k, "tiled"))
    if scale.numel() != prod(wanted) or scale.shape[: len(batch)] != tuple(batch):
        raise InputError(f"tiled {name} must be {wanted} or fold into that, not {tuple(scale.shape)}")
