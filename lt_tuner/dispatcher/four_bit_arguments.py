"""What the calls with 4-bit operands share: their alphas, scales and devices."""

from collections.abc import Sequence
from math import prod
from numbers import Real

import torch

from lt_tuner.dispatcher.call import Tensors, is_ordinary
from lt_tuner.errors import InputError
from lt_tuner.formats import nvfp4
from lt_tuner.formats.spec import Spec

# Stands among a call's options for an alpha that is among its tensors.
ON_DEVICE = object()


def with_alphas(tensors: Tensors, *alphas: object) -> tuple[tuple[object, ...], Tensors]:
    """The options and the tensors that these alphas make."""
    options: tuple[object, ...] = ()
    for alpha in alphas:
        if isinstance(alpha, torch.Tensor):
            options, tensors = (*options, ON_DEVICE), (*tensors, alpha)
        else:
            options = (*options, alpha)
    return options, tensors


def alpha_numbers(alphas: Sequence[object], on_device: Tensors) -> tuple[float | None, ...]:
    """Checks what `with_alphas` made. None stands for each alpha that is a tensor."""
    if not all(alpha is ON_DEVICE or isinstance(alpha, Real) for alpha in alphas) or any(
        alpha.numel() != 1 or not alpha.is_floating_point() for alpha in on_device
    ):
        raise InputError("alpha must be a number, or a floating-point tensor with one element")
    return tuple(float(alpha) if isinstance(alpha, Real) else None for alpha in alphas)


def check_together(op: str, tensors: Tensors) -> None:
    if not is_ordinary(tensors):
        places = sorted({str(tensor.device) for tensor in tensors})
        raise InputError(f"{op} takes dense tensors on one device; these are on {' and '.join(places)}")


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


def in_shapes_of(specs: Sequence[Spec], tensors: Tensors) -> Tensors:
    """With bytes viewed as the specs' types."""
    return [
        (tensor.view(spec.dtype) if spec.dtype.itemsize == 1 else tensor).reshape(spec.shape)
        for tensor, spec in zip(tensors, specs, strict=False)
    ]
