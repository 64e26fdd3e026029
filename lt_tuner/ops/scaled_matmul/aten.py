"""torch's own scaled products, as calls to ours."""

from collections.abc import Sequence

import torch

from lt_tuner.ops.call import Function, Request, Tensors
from lt_tuner.ops.scaled_matmul.call import OUTPUTS
from lt_tuner.problems.scale_modes import RECIPES, TILED

_SWIZZLE_32_4_4 = 1


def of_scaled_mm(
    function: Function,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Request | None:
    if scale_result is not None or out_dtype not in OUTPUTS or not a.dim() == b.dim() == 2:
        return None
    tensors = (a, b, scale_a, scale_b) if bias is None else (a, b, scale_a, scale_b, bias)
    return function, (None, out_dtype, None, use_fast_accum), tensors


def of_scaled_mm_v2(
    function: Function,
    a: torch.Tensor,
    b: torch.Tensor,
    scales_a: Tensors,
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scales_b: Tensors,
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Request | None:
    """Translates the operator that `F.scaled_mm` calls."""
    mode = RECIPES.get((*recipe_a, *recipe_b))
    if mode is None or not len(scales_a) == len(scales_b) == 1 or tuple(contraction_dim) not in ((), (1, 0)):
        return None
    if out_dtype not in OUTPUTS or not a.dim() == b.dim() == 2:
        return None
    scale_b = scales_b[0]
    if mode in TILED:
        if (*swizzle_a, *swizzle_b) != (_SWIZZLE_32_4_4,) * 2:
            return None
        use_fast_accum = False  # torch ignores it
    elif mode == "1x128":
        if scale_b.dim() != 2 or scale_b.stride(0) != 1:
            return None
        scale_b = scale_b.mT  # here it is (N, L)
    tensors = (a, b, scales_a[0], scale_b, *([] if bias is None else [bias]))
    return function, (None, out_dtype, mode, use_fast_accum), tensors
