"""Describes calls to `matmul` and `linear`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.formats.arguments import check_tensors, is_ordinary
from lt_tuner.formats.spec import DTYPE_NAMES
from lt_tuner.ops.call import Call, Dispatch, Function, Miss, Tensors, check_product_options
from lt_tuner.ops.geometry import Geometry, geometry_of
from lt_tuner.ops.matmul.in_torch import TorchProduct, default_output, float_product, torch_way
from lt_tuner.ops.matmul.precision import program_precision
from lt_tuner.ops.product import activate
from lt_tuner.problems.problem import EPILOGUE_NAMES, FP16X3
from lt_tuner.problems.rules import MATMUL_OUTPUTS
from lt_tuner.solvers.base import Operands


def describe_matmul(tensors: Tensors, out_dtype: torch.dtype | None, precision: str | None = None) -> Call:
    check_tensors("a b", tensors)
    return _describe(TorchProduct(False, None, out_dtype), precision, *tensors)


def describe_linear(
    tensors: Tensors, activation: str | None, out_dtype: torch.dtype | None, precision: str | None = None
) -> Call:
    check_tensors("x weight bias", tensors)
    return _describe(TorchProduct(True, activation, out_dtype), precision, *tensors)


def describe_affine(tensors: Tensors) -> Call:
    """Describes `a @ b + bias`, as `addmm` and transformers' Conv1D compute it."""
    check_tensors("x weight bias", tensors)
    return _describe(TorchProduct(False, None, None), None, *tensors)


def describe_activated(tensors: Tensors, transposes: bool, activation: str) -> Call:
    """Describes a GEMM and the activation after it in a graph. Apart, the GEMM keeps its own records."""
    function, options = (LINEAR, (None, None)) if transposes else (AFFINE, ())
    plain = function.describe(tensors, *options).problem
    call = _describe(TorchProduct(transposes, activation, None), None, *tensors)

    def apart(dispatch: Dispatch, *others: torch.Tensor) -> torch.Tensor:
        return activate(dispatch(function, options, others, None), activation)

    # The GEMM's own call is the one that asks torch, and is guarded against its faults.
    unguarded = replace(
        call, through_torch_into=None, in_float64=None, asks_cublas=False, follows_autocast=False
    )
    return replace(unguarded, composed=apart, parts=(plain,) if plain else ())


def _traceable(transposes: bool, tensors: Tensors, *options: Any) -> torch.Tensor:
    activation, out_dtype = (None, None, *options)[-2:]
    product = TorchProduct(transposes, activation, out_dtype)
    return torch_way(product, tensors[0], tensors[1], len(tensors) > 2)(*tensors)


MATMUL = Function("matmul", describe_matmul, "ScalarType? out_dtype", traceable=partial(_traceable, False))
LINEAR = Function(
    "linear", describe_linear, "str? activation, ScalarType? out_dtype", traceable=partial(_traceable, True)
)
AFFINE = Function("affine", describe_affine, traceable=partial(_traceable, False))
ACTIVATED = Function("activated", describe_activated, "bool transposes, str activation")
MATMUL_FP16X3, LINEAR_FP16X3 = (
    replace(each, name=f"{each.name}_{FP16X3}", describe=partial(each.describe, precision=FP16X3))
    for each in (MATMUL, LINEAR)
)


def _describe(
    product: TorchProduct,
    precision: str | None,
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> Call:
    check_product_options(product.activation, product.out_dtype)
    through_torch = torch_way(product, a, b, bias is not None)
    ordinary = is_ordinary((a, b) if bias is None else (a, b, bias))
    geometry = geometry_of(a, b, product.transposes) if ordinary else None
    dtype = DTYPE_NAMES.get(a.dtype)
    if geometry is None or dtype not in MATMUL_OUTPUTS:
        return Call(through_torch=through_torch, untunable=Miss.UNSUPPORTED)
    if dtype == "fp32":
        dtype = "tf32" if pytorch.fp32_precision() == "tf32" else precision or program_precision()
    out_dtype = product.out_dtype or default_output(a)
    out_name = DTYPE_NAMES.get(out_dtype, str(out_dtype))
    epilogue = EPILOGUE_NAMES[bias is not None, product.activation]
    problem = geometry.problem("matmul", dtype, out_dtype=out_name, epilogue=epilogue)
    bias_fits = bias is None or (bias.shape == (geometry.n,) and bias.dtype in (a.dtype, out_dtype))
    tunable = b.dtype == a.dtype and problem.out_dtype in MATMUL_OUTPUTS[dtype] and bias_fits
    bias_is_ready = bias is None or (bias.is_contiguous() and bias.dtype == out_dtype)
    empty = not (a.numel() and b.numel())
    into = None
    if tunable and dtype != "int8" and not empty:
        into = _torch_into(product, geometry)
        if out_dtype != a.dtype:
            through_torch = _widening(product, geometry, into)
    return Call(
        through_torch=through_torch,
        problem=problem,
        untunable=Miss.EMPTY if empty else None if tunable else Miss.UNSUPPORTED,
        shape=geometry.shape,
        dtype=out_dtype,
        arrange=partial(_arrange, product, geometry),
        ready=geometry.dense and bias_is_ready,
        row_strides=geometry.row_strides if bias_is_ready else {},
        worth_copying=geometry.dense and bias is not None and bias.dtype != out_dtype,
        through_torch_into=into,
        in_float64=product.in_float64 if b.dtype == a.dtype else None,
        asks_cublas=not empty,
        follows_autocast=product.out_dtype is None and a.is_floating_point(),
    )


def _arrange(
    product: TorchProduct, geometry: Geometry, a: torch.Tensor, b: torch.Tensor, *bias: torch.Tensor
) -> Operands:
    return dict(zip(("a", "b", "bias"), (*geometry.arrange(a, product.right(b)), *bias), strict=False))


def _torch_into(product: TorchProduct, geometry: Geometry) -> Callable[..., object]:
    def into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> object:
        # A dimension of one may have any stride, and torch would hand that to cuBLASLt.
        b, out = product.right(b), out.view(-1).view(out.shape)
        if not a.dim() == b.dim() == 2:
            a, b = geometry.arrange(a, b)
            out = out.view(geometry.batch, geometry.m, geometry.n)
            if geometry.batch == 1:
                a, b, out = a[0], b[0], out[0]
        return float_product(a, b, bias, product.activation, out)

    return into


def _widening(
    product: TorchProduct, geometry: Geometry, into: Callable[..., object]
) -> Callable[..., torch.Tensor]:
    """Returns the product of 16-bit operands in fp32. torch's has no gradient, so autograd gets copies."""

    def widen(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if pytorch.is_observed() or pytorch.needs_grad((a, b, bias)):
            return product.retyped(a, b, bias)
        out = a.new_empty(geometry.shape, dtype=torch.float32)
        into(out, a, b, bias)
        return out

    return widen
