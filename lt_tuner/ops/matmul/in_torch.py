"""The product in plain torch, for misses, CPU tensors and calls that need gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product

import torch
import torch.nn.functional as F

from lt_tuner.adapters import pytorch
from lt_tuner.errors import InputError
from lt_tuner.formats.spec import DTYPE_NAMES, Spec
from lt_tuner.ops.product import activate
from lt_tuner.problems.problem import FP8, GELUS

_EXACT_K = 2**21  # so many products of two digits have an exact sum in float64
_K_THAT_OVERFLOWS_INT32 = 2**17  # with int8 operands


@dataclass(frozen=True)
class TorchProduct:
    """One function with its options, in plain torch."""

    transposes: bool
    activation: str | None
    out_dtype: torch.dtype | None

    def right(self, b: torch.Tensor) -> torch.Tensor:
        return b.mT if self.transposes and b.dim() > 1 else b

    def same_type(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.transposes and b.dim() <= 2:
            result = F.linear(a, b, bias)
        elif bias is not None and b.dim() == 2:
            result = _affine(a, b, bias)
        elif bias is not None and a.dim() == b.dim() == 3 and len(a) == len(b):
            result = torch.baddbmm(bias, a, self.right(b))
        else:
            result = torch.matmul(a, self.right(b))
            result = result if bias is None else result + bias
        return activate(result, self.activation)

    def in_type(
        self, dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Computes in `dtype`, whatever autocast says, and rounds to the output's type."""
        out_dtype = self.out_dtype or default_output(a)
        arguments = (a.to(dtype), b.to(dtype), None if bias is None else bias.to(dtype))
        with pytorch.autocast_off(a.device.type):
            result = self.same_type(*arguments)
        return _rounded(result, out_dtype)

    def in_float64(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.in_type(torch.float64, a, b, bias)

    def retyped(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        assert self.out_dtype is not None
        if _is_integer(a.dtype):
            return self.integers(a, b, bias)
        if self.out_dtype == a.dtype:
            return self.in_type(a.dtype, a, b, bias)
        widest = torch.promote_types(torch.promote_types(a.dtype, self.out_dtype), torch.float32)
        return self.in_type(widest, a, b, bias)

    def integers(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """Computes exact integer sums, which wrap only in the output's type."""
        right, out_dtype = self.right(b), self.out_dtype or default_output(a)
        if a.dtype.itemsize > 1 and _is_integer(out_dtype) and self.activation not in GELUS:
            total = int64_product(a, right)
            return _rounded(activate(total if bias is None else total + bias, self.activation), out_dtype)
        plain = a.dtype == torch.int8 and bias is None and self.activation not in GELUS
        if not plain or pytorch.is_observed() or not int_mm_takes(a, right):
            return self.in_float64(a, b, bias)
        if out_dtype != torch.int32 and a.shape[-1] >= _K_THAT_OVERFLOWS_INT32:
            return self.in_float64(a, b, bias)
        a = Spec.dense(a.shape, a.dtype).conform(a)
        right = Spec.dense(right.mT.shape, right.dtype).conform(right.mT).mT
        return activate(pytorch.int_mm(a, right), self.activation).to(out_dtype)


def torch_way(
    product: TorchProduct, a: torch.Tensor, b: torch.Tensor, has_bias: bool
) -> Callable[..., torch.Tensor]:
    if DTYPE_NAMES.get(a.dtype) in FP8 and a.dtype.itemsize == b.dtype.itemsize:
        raise InputError("FP8 operands need their scales: call scaled_matmul")
    if a.dtype != b.dtype and (product.out_dtype is not None or torch.int8 in (a.dtype, b.dtype)):
        raise InputError(f"the operands must have one dtype, not {a.dtype} and {b.dtype}")
    if a.dtype == torch.int8:
        return product.integers
    if product.out_dtype is not None:
        return product.retyped
    if not product.transposes:
        return (_affine if b.dim() == 2 else product.same_type) if has_bias else torch.matmul
    return F.linear if product.activation is None and b.dim() <= 2 else product.same_type


def _affine(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    *leading, k = a.shape
    return torch.addmm(bias, a.reshape(-1, k), b).view(*leading, b.shape[1])


def _rounded(result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts by way of int64, so that a sum too large for an integer type wraps as the hardware's does."""
    return (result.long() if _is_integer(dtype) and dtype != torch.bool else result).to(dtype)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def default_output(a: torch.Tensor) -> torch.dtype:
    return torch.int32 if a.dtype == torch.int8 else a.dtype


def int_mm_takes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether `torch._int_mm` accepts these shapes."""
    if not (a.is_cuda and a.dim() == b.dim() == 2 and b.numel()):
        return False
    return a.shape[0] > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0


def int64_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Computes `a @ b` modulo 2**64 from 16-bit digits in float64, since a GPU has no such product."""

    def digits(values: torch.Tensor) -> list[torch.Tensor]:
        """Splits integers into digits, the lowest first. Only the highest has a sign."""
        *lower, highest = (values.long() >> shift for shift in range(0, 8 * values.element_size(), 16))
        return [each.double() for each in (*(digit & 0xFFFF for digit in lower), highest)]

    terms = [
        (x @ y).long() << 16 * (i + j)
        for a_part, b_part in zip(a.split(_EXACT_K, -1), b.split(_EXACT_K, max(b.dim() - 2, 0)), strict=True)
        for (i, x), (j, y) in product(enumerate(digits(a_part)), enumerate(digits(b_part)))
        if i + j < 4
    ]
    return reduce(torch.add, terms)


def float_product(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, activation: str | None, out: torch.Tensor
) -> torch.Tensor:
    """Multiplies two matrices, or two equal batches, into `out`, which is of their type or fp32."""
    single = a.dim() == 2
    if out.dtype != a.dtype:
        if a.is_cuda:
            (torch.mm if single else torch.bmm)(a, b, out_dtype=out.dtype, out=out)
        else:
            torch.matmul(a.to(out.dtype), b.to(out.dtype), out=out)
        if bias is not None:
            out += bias
    elif bias is None:
        torch.matmul(a, b, out=out)
    else:
        (torch.addmm if single else torch.baddbmm)(bias, a, b, out=out)
    return activate(out, activation)
