"""The `out=` argument."""

from collections.abc import Callable

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.errors import InputError
from lt_tuner.formats.arguments import check_tensors
from lt_tuner.ops.call import Call, Tensors


def takes_directly(out: torch.Tensor, call: Call, tensors: Tensors) -> bool:
    """Whether the result may be written straight into `out` while the tensors are being read."""
    if not (
        type(out) is torch.Tensor
        and out.shape == call.shape
        and out.dtype == call.dtype
        and out.device == tensors[0].device
        and out.is_contiguous()
        and not (out.requires_grad or out.is_neg() or pytorch.is_observed())
        and (torch.is_inference_mode_enabled() or not out.is_inference())
    ):
        return False
    start = out.data_ptr()
    end = start + out.nbytes
    return all(
        pytorch.is_plain(tensor)
        and (
            end <= (first := tensor.data_ptr())
            or first + _extent(tensor) <= start
            or (call.in_place and call.ready and first == start)
        )
        for tensor in tensors
    ) and not pytorch.needs_grad(tensors)


def deliver(compute: Callable[[], torch.Tensor], out: torch.Tensor, tensors: Tensors) -> torch.Tensor:
    """Computes the result elsewhere and copies it, with the rules that torch has for `out=`."""
    check_no_grad(out, tensors)
    with pytorch.autocast_off(out.device.type):
        result = compute()
    check_like(out, result)
    return out.copy_(result)


def check_no_grad(out: torch.Tensor, tensors: Tensors) -> None:
    check_tensors("out", [out])
    if pytorch.needs_grad((*tensors, out)):
        raise RuntimeError("out= does not support automatic differentiation, but an argument requires grad")


def check_like(out: torch.Tensor, result: torch.Tensor) -> None:
    """Checks that `out` can take the result. An empty `out` is resized, as in torch."""
    if (out.dtype, out.device) != (result.dtype, result.device):
        raise InputError(
            f"out is {out.dtype} on {out.device}, but the result is {result.dtype} on {result.device}"
        )
    if out.shape != result.shape:
        if out.numel():
            raise InputError(f"out has shape {tuple(out.shape)}, but the result has {tuple(result.shape)}")
        out.resize_(result.shape)


def _extent(tensor: torch.Tensor) -> int:
    """Counts the bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
