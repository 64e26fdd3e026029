"""Describes calls to `scaled_matmul`."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

import torch

from lt_tuner.adapters import pytorch
from lt_tuner.cuda.device import card
from lt_tuner.errors import InputError, LtTunerWarning, UnsupportedError, first_line
from lt_tuner.formats.arguments import check_tensors, check_together
from lt_tuner.formats.fp8.scale_grid import other_grids
from lt_tuner.formats.spec import ALIGNMENT, DTYPE_NAMES, TORCH_DTYPES, Spec
from lt_tuner.ops.base import Operation
from lt_tuner.ops.call import Call, Function, Miss, Tensors, check_product_options
from lt_tuner.ops.geometry import Geometry, geometry_of
from lt_tuner.ops.product import activate
from lt_tuner.problems.problem import EPILOGUE_NAMES, FP4, FP8, Problem, bias_dtype, ceil_div
from lt_tuner.problems.rules import SCALED_OUTPUTS
from lt_tuner.problems.scale_modes import BLOCKWISE, TILED, Scale, Sizes, fitting_modes, modes_for, scales_of
from lt_tuner.problems.spelling import parse_scale_mode
from lt_tuner.solvers.base import Bindings, Operands
from lt_tuner.solvers.cublaslt.support import check_card

OUTPUTS = [TORCH_DTYPES[name] for name in SCALED_OUTPUTS]
_SCALE_TYPES = {**DTYPE_NAMES, torch.uint8: "bytes", torch.float8_e8m0fnu: "e8m0"}


def function_of(operation: Operation) -> Function:
    options = "str? activation, ScalarType? out_dtype, str? scale_mode, bool fast_accum"
    return Function(operation.name, partial(_describe, operation), options, _fake)


def adds_bias_apart(bias: object, b: object, out_dtype: object) -> bool:
    """Whether the bias is valid and on a GPU, but of another type than plans read."""
    if not (isinstance(bias, torch.Tensor) and isinstance(b, torch.Tensor) and out_dtype in OUTPUTS):
        return False
    native = torch.float16 if out_dtype == torch.float16 else torch.bfloat16
    return bias.dtype != native and bias.is_cuda and bias.device == b.device and bias.shape == b.shape[-1:]


def _fake(tensors: Tensors, activation: object, out_dtype: torch.dtype | None, *_: object) -> torch.Tensor:
    a, b = (each.new_empty(each.shape, dtype=torch.float32) for each in tensors[:2])
    return a.new_empty((a @ b).shape, dtype=out_dtype or torch.bfloat16)


def _describe(
    operation: Operation,
    tensors: Tensors,
    activation: str | None,
    out_dtype: torch.dtype | None,
    mode: str | None,
    fast_accum: bool,
) -> Call:
    check_tensors("a b scale_a scale_b bias", tensors)
    a, b, scale_a, scale_b = tensors[:4]
    bias = tensors[4] if len(tensors) > 4 else None
    check_product_options(activation, out_dtype)
    out_dtype = out_dtype or torch.bfloat16
    geometry, dtypes = _check_operands(tensors, bias, out_dtype)
    k = geometry.k * (2 if dtypes[0] == "fp4_e2m1" else 1)
    mode = _scale_mode(mode, dtypes[0], (geometry.m, geometry.n, k), scale_a, scale_b)
    if geometry.batch > 1 and mode != "tensor":
        raise InputError(f"a batch of scaled products takes per-tensor scales, not {mode}")
    if mode in TILED and a.is_cuda:
        check_card(mode, card(a.device.index).capability)
    problem = geometry._replace(k=k).problem(
        operation.name,
        dtypes[0],
        dtype_b=dtypes[1],
        out_dtype=DTYPE_NAMES[out_dtype],
        epilogue=EPILOGUE_NAMES[bias is not None, activation],
        scale_mode=mode,
        fast_accum=bool(fast_accum),
    )
    # Rounding a bias to the type that cuBLASLt reads would change the result.
    bias_fits = bias is None or bias.dtype == TORCH_DTYPES[bias_dtype(problem)]
    specs = operation.operand_specs(problem)
    scales = specs["scale_a"], specs["scale_b"]
    empty = not (a.numel() and b.numel())
    ready = (
        geometry.dense
        and (bias is None or bias.is_contiguous())
        and all(map(_has_a_view, (scale_a, scale_b), scales))
    )
    grids = {}
    if ready and not empty and mode not in TILED:
        grid_a, grid_b = map(_shaped, (scale_a, scale_b), scales)
        grids = other_grids(problem, scale_a=grid_a, scale_b=grid_b.t())
    product = _Product(operation, problem, geometry, specs, bias_fits)
    as_torch_takes_them = (
        ready
        and not grids
        and bias_fits
        and a.dim() == b.dim() == 2
        and problem.layout == "nt"
        and b.stride(0) == 1
        and (mode == "tensor" or (scale_a.shape, scale_b.shape) == (scales[0].shape, scales[1].shape))
    )
    through_torch = product.directly if as_torch_takes_them else product.copied
    return Call(
        through_torch=product.of_nothing if empty else through_torch,
        problem=problem,
        untunable=Miss.EMPTY if empty else None if bias_fits else Miss.UNSUPPORTED,
        shape=geometry.shape,
        dtype=out_dtype,
        arrange=product.arrange,
        ready=ready,
        worth_copying=True,  # torch needs the same copies
        in_float64=product.in_float64,
        asks_cublas=not empty and not _refusal(problem),
        bindings=Bindings(specs=grids) if grids else None,
    )


@dataclass(frozen=True)
class _Product:
    """One scaled product in plain torch."""

    operation: Operation
    problem: Problem
    geometry: Geometry
    specs: dict[str, Spec]
    bias_fits: bool

    def arrange(self, *tensors: torch.Tensor) -> Operands:
        given = dict(zip(self.specs, tensors, strict=True))
        a, b = (given[name].view(torch.uint8) if self.problem.dtype == FP4 else given[name] for name in "ab")
        given["a"], given["b"] = self.geometry.arrange(a, b)
        return given | {name: _shaped(given[name], self.specs[name]) for name in ("scale_a", "scale_b")}

    def directly(self, *tensors: torch.Tensor) -> torch.Tensor:
        if pytorch.is_observed() or pytorch.needs_grad(tensors):
            return self.in_float64(*tensors)
        # cuBLASLt 13.1 checks few of these at launch, and faults instead.
        if gcd(ALIGNMENT, *map(torch.Tensor.data_ptr, tensors)) != ALIGNMENT:
            return self.copied(*tensors)
        try:
            return activate(scaled_mm(self.problem, *tensors), self.problem.activation)
        except UnsupportedError:
            return self.in_float64(*tensors)

    def copied(self, *tensors: torch.Tensor) -> torch.Tensor:
        watched = pytorch.is_observed() or pytorch.needs_grad(tensors)
        if watched or not (tensors[0].is_cuda and self.bias_fits):
            return self.in_float64(*tensors)
        problem = replace(self.problem, layout="nt")
        specs = self.operation.operand_specs(problem)
        operands = {name: specs[name].conform(each) for name, each in self.arrange(*tensors).items()}
        out = self._new_output(tensors[0])
        try:
            self.operation.through_torch(problem, operands, out)
        except UnsupportedError:
            return self.in_float64(*tensors)
        return out.view(self.geometry.shape)

    def in_float64(self, *tensors: torch.Tensor) -> torch.Tensor:
        if tensors[0].is_cuda:
            warnings.warn(
                "lt-tuner: a scaled product is computed in float64, which is far slower. "
                "That happens where it needs gradients or is being traced, or no plan can run: "
                "dispatcher.stats() has the reason",
                LtTunerWarning,
                stacklevel=2,
            )
        out = self._new_output(tensors[0])
        self.operation.reference(self.problem, self.arrange(*tensors), out)
        return out.view(self.geometry.shape)

    def of_nothing(self, *tensors: torch.Tensor) -> torch.Tensor:
        out = self._new_output(tensors[0]).zero_().view(self.geometry.shape)
        return activate(out.add_(tensors[-1]) if self.problem.has_bias else out, self.problem.activation)

    def _new_output(self, like: torch.Tensor) -> torch.Tensor:
        spec = self.operation.output_spec(self.problem)
        return like.new_empty(spec.shape, dtype=spec.dtype)


def _check_operands(
    tensors: Tensors, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> tuple[Geometry, tuple[str, str]]:
    a, b = tensors[:2]
    check_together("scaled_matmul", tensors)
    dtypes = DTYPE_NAMES.get(a.dtype, ""), DTYPE_NAMES.get(b.dtype, "")
    if not (set(dtypes) <= set(FP8) or set(dtypes) == {"fp4_e2m1"}):
        raise InputError(f"scaled_matmul takes FP8 or packed FP4 operands, not {a.dtype} and {b.dtype}")
    if out_dtype not in OUTPUTS:
        raise InputError(f"scaled_matmul gives bfloat16, float16 or float32, not {out_dtype}")
    geometry = geometry_of(a, b) if min(a.dim(), b.dim()) > 1 else None
    if geometry is None:
        raise InputError(f"a {tuple(a.shape)} and b {tuple(b.shape)} are not (M, K) and (K, N)")
    if bias is not None and bias.shape != (geometry.n,):
        raise InputError(f"bias must be ({geometry.n},), not {tuple(bias.shape)}")
    return geometry, dtypes


def _scale_mode(asked: str | None, dtype: str, sizes: Sizes, *scales: torch.Tensor) -> str:
    modes = [mode for mode in modes_for(dtype) if asked is None or mode == parse_scale_mode(asked)]
    if not modes:
        raise InputError(f"scale mode {asked!r} does not go with {dtype} operands")
    given = [Scale(_SCALE_TYPES.get(each.dtype, str(each.dtype)), tuple(each.shape)) for each in scales]
    if not (fitting := fitting_modes(modes, sizes, *given)):
        wanted = "; ".join(f"{mode} takes {_said(scales_of(mode, sizes))}" for mode in modes)
        raise InputError(f"scales of {_said(given)} do not fit {'x'.join(map(str, sizes))}: {wanted}")
    if len({tuple(scales_of(mode, sizes)) for mode in fitting}) > 1:
        raise InputError(f"these scales fit the modes {' and '.join(fitting)}: pass scale_mode")
    return fitting[0]


def _said(scales: Sequence[Scale]) -> str:
    return " and ".join(f"{scale.dtype} {scale.shape}" for scale in scales)


def _shaped(scale: torch.Tensor, spec: Spec) -> torch.Tensor:
    """Gives a scale that fits `spec` the shape of `spec`."""
    if scale.numel() == 1:
        return scale.reshape(1, 1).expand(spec.shape)
    if scale.numel() != prod(spec.shape):
        return scale[: spec.shape[0]]
    return (scale.view(spec.dtype) if scale.dtype == torch.uint8 else scale).reshape(spec.shape)


def _has_a_view(scale: torch.Tensor, spec: Spec) -> bool:
    """Whether the scale can take its spec's shape with no copy. Tiles must also be dense."""
    return scale.is_contiguous() or (scale.dim() == 2 and scale.shape[1:] == spec.shape[1:])


def _refusal(problem: Problem) -> str | None:
    """Returns why torch cannot compute the problem, where that is known beforehand."""
    if problem.scale_mode == "128x128" and ceil_div(problem.k, 128) % 4:
        # torch insists on unpadded scales, and hands them to cuBLASLt, which reads them as padded.
        return "torch's 128x128 scales need ceil(K / 128) to be a multiple of 4"
    if problem.scale_mode in BLOCKWISE and problem.m % 4:
        return "torch's block scales need M to be a multiple of 4"
    if problem.n % 16 or problem.k % 16:
        return "torch needs N and K each to be a multiple of 16"
    return "torch has no e5m2 x e5m2 product" if problem.dtype == problem.dtype_b == "fp8_e5m2" else None


def scaled_mm(
    problem: Problem,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Runs `torch._scaled_mm` on one pair of matrices, whose scales are as their specs say."""
    if not a.is_cuda:
        raise UnsupportedError("torch's scaled product needs a GPU")
    if refusal := _refusal(problem):
        raise UnsupportedError(refusal)
    if problem.dtype == "fp4_e2m1":
        a, b = a.view(torch.float4_e2m1fn_x2), b.view(torch.float4_e2m1fn_x2)
    try:
        if out is None:
            return pytorch.scaled_mm(
                a, b, scale_a, scale_b, bias, None, TORCH_DTYPES[problem.out_dtype], problem.fast_accum
            )
        return pytorch.scaled_mm(a, b, scale_a, scale_b, bias, None, out.dtype, problem.fast_accum, out=out)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, ValueError) as error:
        raise UnsupportedError(f"torch refuses it: {first_line(error)}") from None
