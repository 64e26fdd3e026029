"""Reaches torch's own kernels while `route_torch` has replaced them, so that a miss is routed only once."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F

from lt_tuner.adapters import pytorch
from lt_tuner.adapters.pytorch import FORWARD_AD, LEVEL
from lt_tuner.cuda.driver import make_blas_handle, this_thread
from lt_tuner.dispatcher.counts import Cell
from lt_tuner.formats.spec import Spec
from lt_tuner.ops.call import Call, Tensors

Kernel = Callable[..., torch.Tensor]


class Kernels(NamedTuple):
    """torch's own kernels, each of which takes the dispatch `keys` first."""

    keys: object
    mm: Kernel
    addmm: Kernel


replaced: dict[str, Kernels] = {}  # by device type


def linear_in_torch(call: Call, tensors: Tensors, count: Cell) -> Kernel | None:
    """Returns the kernels that `F.linear` would run for tensors like these, as one function."""
    if not replaced or call.through_torch is not F.linear or call.untunable or not call.ready:
        return None
    x, weight, *_ = tensors
    kernels = replaced.get(x.device.type)
    if not (kernels and pytorch.needs_only_a_kernel(tensors) and x.dim() >= weight.dim() == 2):
        return None
    # Even the stride of a size of 1 reaches cuBLAS, and may change its algorithm.
    if any(each.stride() != Spec.dense(each.shape, each.dtype).strides for each in (x, weight)):
        return None
    (keys, mm, addmm), view, index = kernels, pytorch.reinterpret, x.device.index
    (n, k), m, (shape, strides, _) = weight.shape, prod(x.shape[:-1]), Spec.dense(call.shape, call.dtype)
    rows, row_strides, columns, column_strides = (m, k), (k, 1), (k, n), (1, k)
    wants_grad = any(each.requires_grad for each in tensors)

    def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        count.value += 1
        if index not in this_thread.blas_handles:
            make_blas_handle(index)
        if (wants_grad and torch.is_grad_enabled()) or FORWARD_AD[LEVEL] >= 0:
            return F.linear(x, weight, bias)
        a, b = view(x, rows, row_strides), view(weight, columns, column_strides)
        return view(mm(keys, a, b) if bias is None else addmm(keys, bias, a, b), shape, strides)

    return linear
