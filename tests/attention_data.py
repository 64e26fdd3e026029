"""Calls to `decode_attention`, and their results by a plain loop that shares no code with it."""

import torch

from lt_tuner import dispatcher
from lt_tuner.dispatcher import RMSNorm, RoPE

BATCH, SLOTS = 3, 150


def random(*shape, dtype, device):
    return torch.randn(shape).to(device, dtype)


def arguments(
    dtype, device, tokens=2, heads=6, kv_heads=2, size=64, slots=SLOTS, positions=(0, 77, SLOTS - 8)
):
    """q, k and v are slices of one product's result, and the unfilled cache is NaN."""
    torch.manual_seed(0)
    merged = random(BATCH, tokens, heads + 2 * kv_heads, size, dtype=dtype, device=device)
    keys, values = (random(BATCH, kv_heads, slots, size, dtype=dtype, device=device) for _ in range(2))
    for row, position in enumerate(positions):
        keys[row, :, position:] = values[row, :, position:] = torch.nan
    return [
        *merged.split([heads, kv_heads, kv_heads], 2),
        keys,
        values,
        torch.tensor(positions, device=device),
    ]


def causal(given):
    q, *_, keys, _, position = given
    ends = position[:, None] + torch.arange(q.shape[1], device=q.device)
    return torch.arange(keys.shape[2], device=q.device) <= ends[:, None, :, None]


def holes(given, heads=1):
    mask = causal(given).expand(-1, heads, -1, -1)
    mask = mask & (torch.rand(mask.shape) < 0.6).to(mask.device)
    mask[2, :, :, :40] = False
    mask[1, :, 0] = False
    return mask


def tables(given, width, dtype=None, **kind):
    q = given[0]
    angles = torch.rand(*q.shape[:2], width) * 6
    return RoPE(*(each.to(q.device, dtype or q.dtype) for each in (angles.cos(), angles.sin())), **kind)


def like_q(given, *shape):
    return random(*shape, dtype=given[0].dtype, device=given[0].device)


def norms(given):
    size = given[0].shape[3]
    return {"q_norm": RMSNorm(like_q(given, size), 0.5), "k_norm": RMSNorm(like_q(given, size) / 4, 0.1, 1.0)}


def bias(given):
    mask = holes(given, given[0].shape[2])
    return like_q(given, *mask.shape).masked_fill(~mask, -torch.inf)


OPTIONS = {
    "causal": lambda given: {},
    "window": lambda given: {"window": 20, "scale": 0.2},
    "padding and holes": lambda given: {"mask": holes(given)},
    "a mask for each head": lambda given: {"mask": holes(given, given[0].shape[2])},
    "a bias": lambda given: {"mask": bias(given)},
    "norms and RoPE": lambda given: {**norms(given), "rope": tables(given, given[0].shape[3])},
    "partial RoPE": lambda given: {"rope": tables(given, 16, torch.float32, paired=True)},
    "interleaved RoPE": lambda given: {"rope": tables(given, 32, interleaved=True), **norms(given)},
    "both, with few angles": lambda given: {"rope": tables(given, 5, interleaved=True, paired=True)},
    "soft cap": lambda given: {"soft_cap": 1.5},
    "sinks": lambda given: {"sinks": like_q(given, given[0].shape[2]) * 3, "mask": holes(given)},
}


def turned(x, norm, rope):
    x = x.double().cpu()
    if norm:
        x = (
            x
            / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
            * (norm.weight.double().cpu() + norm.offset)
        )
    if rope is None:
        return x
    cos, sin, result = rope.cos.double().cpu(), rope.sin.double().cpu(), x.clone()
    pairs = cos.shape[-1] if rope.paired else cos.shape[-1] // 2
    for pair in range(pairs):
        first, second = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + pairs)
        for own, other, sign in ((first, second, -1), (second, first, 1)):
            at = pair if rope.paired else own
            result[..., own] = x[..., own] * cos[..., at, None] + sign * x[..., other] * sin[..., at, None]
    return result


def expected(
    given, mask=None, window=None, rope=None, q_norm=None, k_norm=None, scale=None, soft_cap=None, sinks=None
):
    """The result, and the cache after the call."""
    q, k, v, keys, values, position = given
    (batch, tokens, heads, size), keys, values = q.shape, keys.double().cpu(), values.double().cpu()
    q, k, result = turned(q, q_norm, rope), turned(k, k_norm, rope), torch.zeros(q.shape, dtype=torch.float64)
    for row, first in enumerate(position.expand(batch).tolist()):
        keys[row, :, first : first + tokens] = k[row].transpose(0, 1)
        values[row, :, first : first + tokens] = v[row].transpose(0, 1)
        for token in range(tokens):
            for head in range(heads):
                added = torch.full((keys.shape[2],), -torch.inf, dtype=torch.float64)
                if mask is None:
                    added[max(0, first + token + 1 - (window or 10**9)) : first + token + 1] = 0
                else:
                    own = mask.expand(batch, heads, tokens, -1)[row, head, token].cpu()
                    added = added.masked_fill(own, 0) if own.dtype == torch.bool else own.double()
                seen, group = added > -torch.inf, head // (heads // keys.shape[1])
                scores = keys[row, group, seen] @ q[row, token, head] * (scale or size**-0.5)
                weights = (
                    (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores) + added[seen]
                ).exp()
                total = weights.sum() + (0 if sinks is None else sinks[head].double().exp().cpu())
                result[row, token, head] = weights / total @ values[row, group, seen]
    return result, keys, values


def check(given, **options):
    wanted = expected(given, **options)
    found = dispatcher.decode_attention(*given, **options)
    assert (found.dtype, found.is_contiguous()) == (given[0].dtype, True)
    eps = torch.finfo(found.dtype).eps
    for own, right, tolerance in zip((found, *given[3:5]), wanted, (6 * eps, eps, 0), strict=True):
        torch.testing.assert_close(own.double().cpu(), right, rtol=tolerance, atol=tolerance, equal_nan=True)
    return found


def check_only_lowest_bias(dtype, device):
    """Eager masks hide keys with the type's lowest number, and a row of only those gives a mean."""
    given = arguments(dtype, device)
    given[3:5] = (each.nan_to_num() for each in given[3:5])
    hidden = ~holes(given)
    found = dispatcher.decode_attention(*given, mask=(hidden * torch.finfo(dtype).min).to(dtype))
    wanted = expected(given, mask=~hidden)[0]
    means = given[4].double().mean(2).repeat_interleave(3, 1).cpu()[:, None].expand(wanted.shape)
    wanted = means.where(hidden.all(-1).mT[..., None].cpu(), wanted)
    torch.testing.assert_close(found.double().cpu(), wanted, rtol=0.03, atol=0.02)
