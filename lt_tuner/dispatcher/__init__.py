"""Replays tuned plans.

Every function returns what torch would, on the current stream, and takes `out=`. A call with no tuned plan
is a miss: it is counted, and goes to our own kernel, untuned, where that is faster, or else to torch.
Nothing here tunes, and nothing happens before the first call.
"""

from collections.abc import Callable

import torch

from lt_tuner.dispatcher import operators  # noqa: F401 (an exported program names its operators)
from lt_tuner.dispatcher.attention import decode_attention
from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.dispatcher.counts import Stats
from lt_tuner.dispatcher.fused import fused_linear, gated_linear, multi_linear
from lt_tuner.dispatcher.mixtures import experts, grouped_matmul
from lt_tuner.dispatcher.outputs import deliver
from lt_tuner.errors import InputError
from lt_tuner.formats.nvfp4.arguments import with_alphas
from lt_tuner.formats.table import FORMATS
from lt_tuner.formats.weight import FP8Weight, NVFP4Weight, QuantizedWeight
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.attention.call import RoPE
from lt_tuner.ops.call import check_product_options
from lt_tuner.ops.cumsum.call import CUMSUM, implied_dtype, whole_dim
from lt_tuner.ops.fused.call import RMSNorm
from lt_tuner.ops.matmul.call import LINEAR, LINEAR_FP16X3, MATMUL, MATMUL_FP16X3
from lt_tuner.ops.matmul.precision import check_call, set_program_precision
from lt_tuner.ops.product import activate
from lt_tuner.ops.quantized.call import LINEARS, NVFP4_DUAL_GEMM, NVFP4_MATMUL, linear_request
from lt_tuner.ops.scaled_matmul.call import adds_bias_apart
from lt_tuner.store.locations import PathLike
from lt_tuner.store.output_file import write_workload

__all__ = [
    "FP8Weight",
    "NVFP4Weight",
    "QuantizedWeight",
    "RMSNorm",
    "RoPE",
    "Stats",
    "configure",
    "cumsum",
    "decode_attention",
    "experts",
    "fp8_linear",
    "fused_linear",
    "gated_linear",
    "grouped_matmul",
    "linear",
    "matmul",
    "multi_linear",
    "nvfp4_dual_gemm",
    "nvfp4_gemv",
    "nvfp4_linear",
    "nvfp4_matmul",
    "q4k_linear",
    "q6k_linear",
    "reload",
    "scaled_matmul",
    "stats",
    "write_misses",
]

(_SCALED_MATMUL,), (_NVFP4_GEMV,) = (OPERATIONS[name].functions for name in ("scaled_matmul", "nvfp4_gemv"))


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.matmul(a, b)`. 16-bit operands may give `out_dtype=torch.float32`, and int8 gives int32.

    For fp32 operands, `precision="fp16x3"` is faster. It keeps 22 bits of each value, and fewer of those that
    are under 2**-17 of the largest in their row of a or their column of b.
    """
    if precision is None:
        return DISPATCHER.dispatch(MATMUL, (out_dtype,), (a, b), out)
    check_call(precision, getattr(a, "dtype", type(a).__name__))
    return DISPATCHER.dispatch(MATMUL_FP16X3, (out_dtype,), (a, b), out)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | QuantizedWeight,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(F.linear(x, weight, bias))`, where the activation is None, "relu", "gelu" or "gelu_tanh".

    x is (..., K), weight (N, K) and bias (N,). A weight of (batch, N, K) multiplies x of (batch, M, K).
    A `QuantizedWeight` of any format gives a result of x's type, and autocast has no effect on it.
    `precision` is as in `matmul`.
    """
    function = LINEAR
    if precision is not None:
        function = LINEAR_FP16X3
        check_call(precision, getattr(weight, "dtype", type(weight).__name__))
    if isinstance(weight, QuantizedWeight):
        function, options, operands = linear_request(x, weight, bias)
        if activation is None and out_dtype is None:
            return DISPATCHER.dispatch(function, options, operands, out)
        check_product_options(activation, out_dtype)
        result = activate(DISPATCHER.dispatch(function, options, operands, None), activation)
        if out_dtype not in (None, result.dtype):
            raise InputError(f"with a quantised weight the result has x's type, not {out_dtype}")
        return result if out is None else deliver(lambda: result, out, operands)
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return DISPATCHER.dispatch(function, (activation, out_dtype), tensors, out)


def scaled_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    scale_mode: str | None = None,
    fast_accum: bool = False,
    activation: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for FP8 a (..., M, K) and b (K, N), best stored as (N, K).

    With L = ceil(K / 128), the scales of a and of b are, for each `scale_mode`:

        tensor    one each
        row       (M, 1) and (1, N), or a single one for either
        1x128     (M, L) and (L, N)
        128x128   (M, L) and (L, ceil(N / 128))
        mxfp8     e8m0 in 128x4 tiles
        nvfp4     e4m3 in 128x4 tiles, with a (M, K / 2) and b (K / 2, N) packed FP4

    The first four take fp32, bf16, fp16 or e8m0. None infers the mode from the scales, and refuses where two
    modes would give different results.
    """
    if bias is not None and adds_bias_apart(bias, b, out_dtype):
        check_product_options(activation, out_dtype)
        in_fp32 = None, torch.float32, scale_mode, bool(fast_accum)
        sums = DISPATCHER.dispatch(_SCALED_MATMUL, in_fp32, (a, b, scale_a, scale_b), None)
        result = activate(sums + bias, activation).to(out_dtype)
        return result if out is None else deliver(lambda: result, out, (a, b, scale_a, scale_b, bias))
    options = (activation, out_dtype, scale_mode, bool(fast_accum))
    tensors = (a, b, scale_a, scale_b) if bias is None else (a, b, scale_a, scale_b, bias)
    return DISPATCHER.dispatch(_SCALED_MATMUL, options, tensors, out)


def fp8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    quantize_x: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ (weight * scale).T + bias` in x's type, for fp16 or bf16 x (..., K) and e4m3 weight (N, K).

    There is one scale, or (N,) or (N, 1) for the rows, or (ceil(N / 128), ceil(K / 128)) for blocks.
    Where it is faster, which is for many rows, x is first rounded to e4m3. `quantize_x=False` forbids that.
    """
    tensors = (x, weight, scale) if bias is None else (x, weight, scale, bias)
    return DISPATCHER.dispatch(LINEARS["fp8_linear" if quantize_x else "w8a16_linear"], (), tensors, out)


def nvfp4_gemv(
    a: torch.Tensor,
    x: torch.Tensor,
    scale_a: torch.Tensor,
    scale_x: torch.Tensor,
    *,
    alpha: float | torch.Tensor = 1.0,
    scale_layout: str = "plain",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`alpha * (a @ x)` as fp16 (L, M), for packed NVFP4 a (L, M, K/2) and x (L, K/2). L is optional.

    Scales are e4m3: (L, M, K/16) and (L, K/16), or if "tiled" (L, bytes) from `nvfp4.tile_scales`.
    Any tensor may have any stride along L. `alpha` is applied in fp32, and may be a tensor on their device.
    """
    options, tensors = with_alphas((a, x, scale_a, scale_x), alpha)
    return DISPATCHER.dispatch(_NVFP4_GEMV, (scale_layout, *options), tensors, out)


def nvfp4_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    alpha: float | torch.Tensor = 1.0,
    scale_layout: str = "plain",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`alpha * (x @ weight.T) + bias` in x's type, for fp16 or bf16 x (..., K) and NVFP4 weight (N, K/2).

    The scale is e4m3 (N, K/16), or "tiled". A weight of (L, N, K/2) multiplies x of (L, M, K).
    """
    options, tensors = with_alphas((x, weight, scale) if bias is None else (x, weight, scale, bias), alpha)
    return DISPATCHER.dispatch(LINEARS["nvfp4_linear"], (scale_layout, *options), tensors, out)


def nvfp4_matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    alpha: float | torch.Tensor = 1.0,
    scale_layout: str = "plain",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`alpha * (a @ b.T)` as fp16 (L, M, N), for packed NVFP4 a (L, M, K/2) and b (L, N, K/2). L is optional.

    Scales are e4m3: (L, M, K/16) and (L, N, K/16), or if "tiled" (L, bytes) from `nvfp4.tile_scales`.
    """
    options, tensors = with_alphas((a, b, scale_a, scale_b), alpha)
    return DISPATCHER.dispatch(NVFP4_MATMUL, (scale_layout, *options), tensors, out)


def nvfp4_dual_gemm(
    a: torch.Tensor,
    b1: torch.Tensor,
    b2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b1: torch.Tensor,
    scale_b2: torch.Tensor,
    *,
    alpha1: float | torch.Tensor = 1.0,
    alpha2: float | torch.Tensor = 1.0,
    scale_layout: str = "plain",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`silu(alpha1 * (a @ b1.T)) * (alpha2 * (a @ b2.T))` as fp16, for `nvfp4_matmul`'s operands."""
    options, tensors = with_alphas((a, b1, b2, scale_a, scale_b1, scale_b2), alpha1, alpha2)
    return DISPATCHER.dispatch(NVFP4_DUAL_GEMM, (scale_layout, *options), tensors, out)


def _linear_in(format: str) -> Callable[..., torch.Tensor]:
    function = LINEARS[FORMATS[format].spec.op]

    def in_format(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`linear`, for a weight that must be in this function's format."""
        if not isinstance(weight, QuantizedWeight) or weight.format != format:
            given = weight.kind if isinstance(weight, QuantizedWeight) else type(weight).__name__
            raise InputError(f"weight must be a QuantizedWeight in {FORMATS[format]}, not {given}")
        tensors = x, weight.codes, weight.scales
        return DISPATCHER.dispatch(function, (), tensors if bias is None else (*tensors, bias), out)

    in_format.__name__ = in_format.__qualname__ = function.name
    return in_format


q4k_linear, q6k_linear = _linear_in("q4k"), _linear_in("q6k")


def cumsum(
    x: torch.Tensor, dim: int, *, out_dtype: torch.dtype | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.cumsum(x, dim, dtype=out_dtype)`, with the same bits on every run. `out=x` scans in place.

    16-bit floats are summed in fp32. As in torch, int32 gives int64 unless `out_dtype` or `out` is int32.
    """
    dim = dim if type(dim) is int else whole_dim(dim)  # a tensor could change after its route is known
    return DISPATCHER.dispatch(CUMSUM, (dim, out_dtype or implied_dtype(x, out)), (x,), out)


def stats(*, reset: bool = False) -> Stats:
    """This process's hits and misses. A call inside a CUDA graph counts once, when it is captured."""
    return DISPATCHER.counts.stats(reset)


def write_misses(path: PathLike) -> None:
    """Writes the problems that a search would turn into hits, with their counts, for `search --from`."""
    write_workload(path, DISPATCHER.counts.untuned())


def configure(
    *, cache: PathLike | None = None, strict: bool | None = None, precision: str | None = None
) -> None:
    """Sets the cache directory, whether a miss raises `MissError`, or "fp32" or "fp16x3" for fp32 products.

    None leaves a setting as it is.
    """
    if precision is not None:
        set_program_precision(precision)
    DISPATCHER.configure(cache, strict)


def reload() -> None:
    """Reads the cache again, to pick up what another process has tuned."""
    DISPATCHER.configure()
