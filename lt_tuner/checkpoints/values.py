"""Refuses codes, scales and plain tensors that no sound checkpoint has.

Sound tensors cost only reductions on their device, and no copy.
"""

from math import inf, isnan

import torch
from torch import nn

from lt_tuner.errors import InputError
from lt_tuner.formats.blocks import row_ranges
from lt_tuner.formats.fp8.scale_grid import spread
from lt_tuner.formats.nvfp4 import codec as nvfp4
from lt_tuner.formats.q4k import format as q4k

Named = tuple[str, torch.Tensor]  # a tensor, after its key in the checkpoint

# These may rightly be minus infinity: a bias masks a logit, and A_log is a logarithm.
_LOGARITHMS = ("bias", "A_log")


def are_plainly_sound(codes: torch.Tensor, scales: torch.Tensor) -> bool:
    """For a whole stack of FP8 matrices. If not, `check_fp8` must judge each."""
    low, high = _range(scales)
    return 0 < low <= high < inf and not _has_nan(codes)


def check_fp8(weight: Named, scale: Named, mode: str) -> None:
    (key, codes), grid = weight, torch.atleast_2d(scale[1])
    if _has_nan(codes):
        raise InputError(f"{key!r} has codes that are NaN")
    if _has_zeros(scale):
        for rows in row_ranges(*codes.shape):
            is_zero = spread(grid, mode, "scale_b", (slice(0, 1), rows, slice(0, codes.shape[1]))) == 0
            _check_zeros(scale[0], is_zero & (codes[rows].view(torch.uint8) & 0x7F != 0))


def check_nvfp4(weight: Named, scale: Named, global_scale: Named) -> None:
    codes, bits = weight[1].view(torch.uint8), scale[1].view(torch.uint8)
    if _has_zeros(global_scale):
        _check_zeros(global_scale[0], codes & 0x77)
    low, high = _range(bits)
    if (low > 0 and high < 0x7F) or not _has_zeros((scale[0], bits.view(nvfp4.SCALE_DTYPE).float())):
        return
    # ModelOpt divides by a scale that has underflowed, so each code of a tiny block is zero or the largest.
    may_underflow = bool((bits & 0x7F).any())
    for rows in row_ranges(*codes.shape):
        blocks = codes[rows].unflatten(1, (-1, nvfp4.BLOCK // 2))[bits[rows] & 0x7F == 0]
        sizes = torch.stack([blocks & 7, blocks >> 4 & 7])
        _check_zeros(scale[0], sizes % 7 if may_underflow else sizes)


def check_divisor(scale: Named) -> None:
    if _has_zeros(scale):
        raise InputError(f"{scale[0]!r} has a scale of zero, by which the weights would be divided")


def check_k_quant(weight: Named, block_bytes: int) -> None:
    """A block's fp16 scales come first in Q4_K and last in Q6_K. They may be zero or negative."""
    blocks = weight[1].flatten(1).unflatten(1, (-1, block_bytes))
    scales = blocks[..., :4] if block_bytes == q4k.BLOCK_BYTES else blocks[..., -2:]
    if not scales.contiguous().view(torch.float16).isfinite().all():
        raise InputError(f"{weight[0]!r} has scales that are not finite")


def check_plain(model: nn.Module, title: str) -> None:
    """Buffers may be infinite, as masks and bounds are, but for RoPE's frequencies."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_floating_point() or tensor.element_size() == 1 or tensor.is_meta:
            continue
        low, high = _range(tensor)
        is_bounded = isinstance(tensor, nn.Parameter) or name.endswith("inv_freq")
        is_infinite = high == inf or (low == -inf and not name.endswith(_LOGARITHMS))
        if isnan(high) or (is_bounded and is_infinite):
            hint = ", or too large for torch.float16" * (tensor.dtype == torch.float16 and not isnan(high))
            raise InputError(f"{name!r} of {title} has values that are not finite{hint}")


def _range(tensor: torch.Tensor) -> list[float]:
    """Both ends are NaN if any value is."""
    return torch.stack(tensor.detach().aminmax()).tolist() if tensor.numel() else [1, 1]


def _has_nan(codes: torch.Tensor) -> bool:
    """e4m3's two NaNs are the largest byte with a sign, and the largest without."""
    return bool(codes.numel()) and bool(
        (codes.view(torch.uint8).amax() == 0xFF) | (codes.view(torch.int8).amax() == 0x7F)
    )


def _has_zeros(scale: Named) -> bool:
    """It raises for any other scale that is not positive and finite."""
    low, high = _range(scale[1])
    if not -inf < low <= high < inf:
        raise InputError(f"{scale[0]!r} has a scale that is not finite")
    if low < 0:
        raise InputError(f"{scale[0]!r} has a scale that is negative")
    return low == 0


def _check_zeros(key: str, lost_codes: torch.Tensor) -> None:
    if lost_codes.any():
        raise InputError(f"{key!r} has a scale of zero for weights that are not zero")
