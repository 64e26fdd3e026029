"""An operand's type, and how it lies in memory."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import torch

from lt_tuner.problems.problem import round_up

# The widest access that any plan makes.
ALIGNMENT = 16
WORKSPACE_ALIGNMENT = 256  # that cuBLASLt asks for, and so that of each region of a workspace
_TORCH_ALIGNMENT = 512  # of its allocator

TORCH_DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16x3": torch.float32,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    "fp4_e2m1": torch.uint8,  # two values a byte; torch can hardly even copy its own FP4 type
    "int8": torch.int8,
    "int32": torch.int32,
    "int64": torch.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items() if name not in ("tf32", "fp16x3")}
DTYPE_NAMES[torch.float4_e2m1fn_x2] = "fp4_e2m1"
HALVES = (torch.float16, torch.bfloat16)


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype) -> "Spec":
        strides = [*accumulate(shape[::-1], mul, initial=1)]
        return cls(tuple(shape), tuple(strides[-2::-1]), dtype)

    @classmethod
    def matrices(cls, batch: int, rows: int, columns: int, letter: str, dtype: torch.dtype) -> "Spec":
        """Returns a dense batch of row-major (`n`) or column-major (`t`) matrices."""
        inner = (columns, 1) if letter == "n" else (1, rows)
        return cls((batch, rows, columns), (rows * columns, *inner), dtype)

    @property
    def span(self) -> int:
        """Counts the elements from the first to the end of the last row's padding."""
        return max((size * stride for size, stride in zip(self.shape, self.strides, strict=True)), default=1)

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    def zeros(self, device: torch.device) -> torch.Tensor:
        raw = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        return raw.view(self.dtype).as_strided(self.shape, self.strides)

    def describes(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, of this shape, has this type and these strides."""
        steps = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return tensor.dtype == self.dtype and all(size == 1 or want == have for size, want, have in steps)

    def reshaped(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives `tensor` this shape, and views bytes as this type."""
        return (tensor.view(self.dtype) if self.dtype.itemsize == 1 else tensor).reshape(self.shape)

    def conform(self, tensor: torch.Tensor, alignment: int = ALIGNMENT) -> torch.Tensor:
        """Returns `tensor`, or a copy of it where its type, strides or address would not do."""
        if self.describes(tensor) and tensor.data_ptr() % alignment == 0 and not tensor.is_neg():
            return tensor
        if self.span != prod(self.shape):
            return self.zeros(tensor.device).copy_(tensor)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=tensor.device).copy_(
            tensor
        )


def zeros_in_order(
    specs: Mapping[str, Spec], count: int, device: torch.device
) -> list[dict[str, torch.Tensor]]:
    """Allocates so many sets of tensors, which follow each other in one block of memory."""
    *starts, nbytes = accumulate(
        (round_up(each.nbytes, _TORCH_ALIGNMENT) for each in specs.values()), initial=0
    )
    return [
        {
            name: row[start:].view(spec.dtype).as_strided(spec.shape, spec.strides)
            for (name, spec), start in zip(specs.items(), starts, strict=True)
        }
        for row in torch.zeros((count, nbytes), dtype=torch.uint8, device=device)
    ]


def regions(sizes: Iterable[int]) -> list[int]:
    """Returns where regions of these sizes start in a workspace, and then its size."""
    return list(accumulate((round_up(size, WORKSPACE_ALIGNMENT) for size in sizes), initial=0))
