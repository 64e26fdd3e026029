"""Chooses the Q4_K blocks that come nearest to given weights."""

import torch

from lt_tuner.formats.q4k.blocks import BLOCK, GROUP, write_blocks

_TOP_CODE, _TOP_FACTOR = 15, 63
# How many steps a group's range is first cut into. More than 15 clips its ends to serve the rest better.
_TRIAL_STEPS = (15.0, 14.5, 15.5, 16.0)
_SMALLEST_FP16 = 2.0**-24


def fit_blocks(weights: torch.Tensor) -> torch.Tensor:
    """Quantises fp32 (rows, K) to bytes (rows, K / 256, 144)."""
    groups = weights.unflatten(-1, (-1, BLOCK // GROUP, GROUP))
    scales, mins = _best_line(groups)
    (d, scales), (dmin, mins) = _six_bits(scales[..., 0]), _six_bits(mins[..., 0])
    codes = _nearest_codes(groups, (d * scales)[..., None], (dmin * mins)[..., None])
    return write_blocks(d.half(), dmin.half(), scales.byte(), mins.byte(), codes.byte())


def _nearest_codes(groups: torch.Tensor, scales: torch.Tensor, mins: torch.Tensor) -> torch.Tensor:
    return torch.where(scales > 0, (groups + mins) / scales, 0).round_().clamp_(0, _TOP_CODE)


def _best_line(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each group's scale and min, neither negative, by least squares over a few trial roundings."""

    def error(scales: torch.Tensor, mins: torch.Tensor) -> torch.Tensor:
        return (_nearest_codes(groups, scales, mins) * scales - mins - groups).square_().sum(-1, keepdim=True)

    mean, lowest = groups.mean(-1, keepdim=True), groups.amin(-1, keepdim=True).clamp_(max=0)
    span = groups.amax(-1, keepdim=True) - lowest
    best_scales, best_mins = span / _TOP_CODE, lowest.abs()
    least = error(best_scales, best_mins)
    for steps in _TRIAL_STEPS:
        step = span / steps
        codes = _nearest_codes(groups, step, -lowest - step * (steps - _TOP_CODE) / 2)
        mean_code = codes.mean(-1, keepdim=True)
        codes -= mean_code
        scales = (codes * groups).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True)
        mins = (scales * mean_code - mean).clamp_(min=0)
        trial = error(scales, mins)
        better = trial < least  # never where all codes are equal, and the scale is no number
        best_scales, best_mins = scales.where(better, best_scales), mins.where(better, best_mins)
        least = trial.where(better, least)
    return best_scales.clamp_(min=0), best_mins


def _six_bits(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns an fp16 unit for each block, and the values as multiples of it."""
    # Small weights have a subnormal unit, which to round down would clip them, or flush them to zero.
    unit = values.amax(-1, keepdim=True) / _TOP_FACTOR
    unit = (unit / _SMALLEST_FP16).ceil_().mul_(_SMALLEST_FP16).half().float()
    return unit, torch.where(unit > 0, values / unit, 0).round_().clamp_(max=_TOP_FACTOR)
