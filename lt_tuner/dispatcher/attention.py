"""Attention of a few new tokens to a KV cache."""

import torch
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from lt_tuner.dispatcher.core import DISPATCHER
from lt_tuner.errors import InputError
from lt_tuner.ops.attention.call import RoPE, request
from lt_tuner.ops.fused.call import RMSNorm


def decode_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    position: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    window: int | None = None,
    rope: RoPE | None = None,
    q_norm: RMSNorm | None = None,
    k_norm: RMSNorm | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Normalises and rotates q and k, writes k and v into the cache, and attends to it, in one launch.

    q and the result are (batch, tokens, heads, size), and k and v (batch, tokens, key heads, size). `keys`
    and `values` are (batch, key heads, slots, size). `position` is the first new token's slot, for all
    sequences or for each. Attention is causal, within any `window`, unless a `mask` says what is visible, as
    in `scaled_dot_product_attention`. Hidden slots may hold anything. `sinks` has a logit for each head.
    """
    if rope is not None and not isinstance(rope, RoPE):
        raise InputError(f"rope must be a dispatcher.RoPE, not {type(rope).__name__}")
    norms = None if q_norm is None and k_norm is None else (q_norm, k_norm)
    if norms is not None and not (isinstance(q_norm, RMSNorm) and isinstance(k_norm, RMSNorm)):
        raise InputError("q_norm and k_norm must each be a dispatcher.RMSNorm, or both be None")
    if window is not None and not (isinstance(window, int) and window > 0):
        raise InputError(f"window must be a positive whole number, not {window!r}")
    tensors = {"q": q, "k": k, "v": v, "keys": keys, "values": values, "position": position}
    if mask is not None:
        tensors["mask"] = mask
    if sinks is not None:
        tensors["sinks"] = sinks
    result = DISPATCHER.dispatch(*request(tensors, rope, norms, scale, window or 0, soft_cap), out)
    if not is_dynamo_compiling():
        increment_version((keys, values))
    return result
