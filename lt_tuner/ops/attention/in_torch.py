"""Decode attention in plain torch, which is the fallback in fp32 and the reference in float64."""

import torch

from lt_tuner.ops.attention.operands import Numbers
from lt_tuner.problems.attention import Attention
from lt_tuner.solvers.base import Operands


def rotated(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool, paired: bool
) -> torch.Tensor:
    """Applies RoPE along the last dimension, with tables that broadcast to x."""
    if paired:
        cos, sin = (each.repeat_interleave(2, -1) if interleaved else each.tile(2) for each in (cos, sin))
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        partners = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    else:
        first, second = turned.chunk(2, -1)
        partners = torch.cat([-second, first], -1)
    return torch.cat([turned * cos + partners * sin, rest], -1)


def prepared(
    name: str, own: Attention, numbers: Numbers, operands: Operands, wide: torch.dtype
) -> torch.Tensor:
    """Returns "q" or "k" after the norm and RoPE, rounded once to its own type."""
    x = operands[name].to(wide)
    if own.norm:
        eps, offset = (numbers.q_eps, numbers.q_offset) if name == "q" else (numbers.k_eps, numbers.k_offset)
        x = (
            x
            * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
            * (operands[f"{name}_norm"].to(wide) + offset)
        )
    if own.rope:
        cos, sin = (operands[each].to(wide)[:, :, None] for each in ("cos", "sin"))
        x = rotated(x, cos, sin, own.interleaved, own.paired)
    return x.to(operands[name].dtype)


def new_slots(operands: Operands) -> torch.Tensor:
    """Returns each new token's slot, as (batch, tokens)."""
    position = operands["position"]
    first = torch.where(position < 0, position + operands["keys"].shape[2], position)
    return first[:, None] + torch.arange(operands["q"].shape[1], device=position.device)


def places(operands: Operands) -> tuple[torch.Tensor, slice, torch.Tensor]:
    """Returns the index at which the cache has the shape of k and v."""
    slots = new_slots(operands)
    return torch.arange(len(slots), device=slots.device)[:, None], slice(None), slots


def attend(own: Attention, numbers: Numbers, operands: Operands, wide: torch.dtype) -> torch.Tensor:
    """Updates the cache, and returns the result in the `wide` type."""
    keys, values = operands["keys"], operands["values"]
    if not own.read_only:
        keys[places(operands)] = prepared("k", own, numbers, operands, wide)
        values[places(operands)] = operands["v"]
    q = prepared("q", own, numbers, operands, wide).to(wide).transpose(1, 2)
    by_key_head = (len(q), own.kv_heads, own.group * q.shape[2])
    scores = (q.reshape(*by_key_head, q.shape[3]) @ keys.to(wide).mT).view(
        *q.shape[:3], keys.shape[2]
    ) * numbers.scale
    if own.soft_cap:
        scores = numbers.soft_cap * (scores / numbers.soft_cap).tanh()
    if own.bias:
        bias = operands["mask"]
        scores = torch.where(bias <= torch.finfo(bias.dtype).min, bias, scores + bias)
    elif own.mask:
        scores = scores.where(operands["mask"], -torch.inf)
    elif not own.read_only:
        ages = new_slots(operands)[:, None, :, None] - torch.arange(keys.shape[2], device=keys.device)
        scores = scores.where((ages >= 0) & (ages < (numbers.window or keys.shape[2])), -torch.inf)
    sinks = operands["sinks"].to(wide)[:, None, None] if own.sinks else scores.new_full((), -torch.inf)
    logits = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    weights = (logits - logits.amax(-1, keepdim=True).clamp(min=torch.finfo(wide).min)).exp()
    of_keys = weights[..., :-1].reshape(*by_key_head, keys.shape[2])
    # A hidden slot may hold NaN, which a weight of zero would pass on.
    sums = of_keys @ values.to(wide).where((of_keys != 0).any(2)[..., None], 0)
    return (sums.view(q.shape) / weights.sum(-1, keepdim=True).clamp(min=1)).transpose(1, 2)
