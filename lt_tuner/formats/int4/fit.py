"""Chooses the int4 groups that come nearest to given weights."""

import torch

_TOP_CODE = 15
# The shares of a group's range that are tried. Less than all clips its ends to serve the rest better.
_SHARES = (1.0, 0.95, 0.9)


def fit_groups(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """Quantises fp32 (rows, groups, size) to uint8 codes, scales of that type and uint8 zeros."""
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    smallest, trials = (
        torch.finfo(dtype).tiny * torch.finfo(torch.float16).eps ** (dtype == torch.float16),
        [],
    )
    for share in _SHARES:
        scales = (share * (high - low) / _TOP_CODE).clamp_(min=smallest).to(dtype).float()
        zeros = (-share * low / scales).round_().clamp_(0, _TOP_CODE)
        errors = (_nearest_codes(groups, scales, zeros) - zeros).mul_(scales).sub_(groups).square_()
        trials.append(torch.stack([errors.sum(-1, keepdim=True), scales, zeros]))
    found = torch.stack(trials)
    _, scales, zeros = found.take_along_dim(found[:, :1].argmin(0, keepdim=True), 0)[0]
    return _nearest_codes(groups, scales, zeros).byte(), scales[..., 0].to(dtype), zeros[..., 0].byte()


def _nearest_codes(groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    return (groups / scales).round_().add_(zeros).clamp_(0, _TOP_CODE)
