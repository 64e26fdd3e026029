"""What the calls with 4-bit operands share: their alphas and scales."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from numbers import Real
from typing import Any

import torch

from lt_tuner.errors import InputError
from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.call import Tensors
from lt_tuner.solvers.base import Operands

NVFP4_OPTIONS = "str scale_layout, float? alpha"
_BAD_ALPHA = "alpha must be a number, or a floating-point tensor with one element"


def with_alphas(tensors: Tensors, *alphas: object) -> tuple[tuple[object, ...], Tensors]:
    """The options and the tensors that these alphas make. None stands for each that is a tensor."""
    options: tuple[object, ...] = ()
    for alpha in alphas:
        if isinstance(alpha, torch.Tensor):
            options, tensors = (*options, None), (*tensors, alpha)
        elif alpha is None:
            raise InputError(_BAD_ALPHA)
        else:
            options = (*options, alpha)
    return options, tensors


def alpha_numbers(names: Sequence[str], alphas: Sequence[Any], tensors: Tensors) -> dict[str, float]:
    """Checks what `with_alphas` made."""
    on_device = tensors[len(tensors) - sum(alpha is None for alpha in alphas) :]
    if not all(isinstance(alpha, Real | None) for alpha in alphas) or any(
        alpha.numel() != 1 or not alpha.is_floating_point() for alpha in on_device
    ):
        raise InputError(_BAD_ALPHA)
    return {name: float(alpha) for name, alpha in zip(names, alphas, strict=True) if alpha is not None}


def check_scale_shape(
    name: str, scale: torch.Tensor, values: torch.Tensor, layout: str, is_vector: bool = False
) -> None:
    """`values` are bytes, with or without a batch."""
    k = 2 * values.shape[-1]
    if layout == "plain":
        wanted = (*values.shape[:-1], k // nvfp4.BLOCK)
        if scale.shape != wanted:
            raise InputError(
                f"plain {name} must be {wanted}, not {tuple(scale.shape)}; tiles need scale_layout='tiled'"
            )
        return
    *batch, rows = (*values.shape[:-1], 1) if is_vector else values.shape[:-1]
    wanted = (*batch, nvfp4.scale_count(rows, k, "tiled"))
    if scale.numel() != prod(wanted) or scale.shape[: len(batch)] != tuple(batch):
        raise InputError(f"tiled {name} must be {wanted} or fold into that, not {tuple(scale.shape)}")


def named(specs: Mapping[str, Spec], numbers: Collection[str], tensors: Tensors) -> Operands:
    return dict(zip((name for name in specs if name not in numbers), tensors, strict=True))


def in_shapes_of(specs: Mapping[str, Spec], numbers: Collection[str], *tensors: torch.Tensor) -> Operands:
    """With bytes viewed as the specs' types."""
    return {
        name: (each.view(specs[name].dtype) if specs[name].dtype.itemsize == 1 else each).reshape(
            specs[name].shape
        )
        for name, each in named(specs, numbers, tensors).items()
    }
