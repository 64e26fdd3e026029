"""A grouped product in plain torch."""

from collections.abc import Callable

import torch

from lt_tuner.adapters.pytorch import grouped_mm
from lt_tuner.formats.spec import ALIGNMENT
from lt_tuner.ops.call import Matmul

INDEX_DTYPES = (torch.int32, torch.int64)


def group_ends(offsets: torch.Tensor, m: int) -> torch.Tensor:
    """Reads offsets as the kernel does: one that falls leaves its group empty, and none passes M."""
    return offsets.clamp(0, m).cummax(0).values.int()


def stays_on_device(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether torch has one kernel for the product. Otherwise it reads the offsets on the host."""
    return (
        a.is_cuda
        and torch.cuda.get_device_capability(a.device) in ((9, 0), (10, 0))
        and a.dtype == b.dtype == torch.bfloat16
        and 0 < len(b) < 1024
        and min(a.shape) > 0 < b.shape[2]
        and (b.is_contiguous() or b.mT.is_contiguous())
        and a.is_contiguous()
        and not any(2 * each % ALIGNMENT for each in b.shape[1:])
        and not any(2 * each.storage_offset() % ALIGNMENT for each in (a, b))
    )


def grouped_product(matmul: Matmul, a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies each group of a's rows by its own matrix. Rows past the last group give zeros."""
    if not stays_on_device(a, b):
        return group_by_group(matmul, a, b.unbind().__getitem__, ends, b.shape[2])
    # torch leaves those rows unwritten, in a's gradient too.
    is_real = (torch.arange(len(a), device=a.device) < ends[-1])[:, None]
    return grouped_mm(a.where(is_real, 0) if a.requires_grad else a, b, ends).where(is_real, 0)


def group_by_group(
    matmul: Matmul, a: torch.Tensor, weights_of: Callable[[int], torch.Tensor], ends: torch.Tensor, n: int
) -> torch.Tensor:
    """Multiplies one group at a time, by the (K, N) matrix that `weights_of` gives for it."""
    *groups, rest = a.tensor_split(ends.tolist())
    products = [matmul(rows, weights_of(index)) for index, rows in enumerate(groups) if len(rows)]
    # An empty product gives zeros that autograd still traces to a.
    return torch.cat([*products, rest[:, :0] @ rest.new_empty(0, n)])
