"""Routers' tails as models spell them, for any device."""

import torch

from lt_tuner import dispatcher


def _normalised(weights, ids, eps=0):
    return weights / (weights.sum(-1, keepdim=True) + eps), ids


def _softmax_after(logits, bias):
    values, ids = logits.topk(4)
    return values.softmax(1), ids


def _biased(logits, bias):
    scores = logits.float().sigmoid()
    ids = (scores + bias).topk(5, sorted=False).indices
    return _normalised(scores.gather(1, ids), ids, 1e-20)[0] * 2.5, ids


def _squared(logits, bias):
    weights, ids = logits.float().softmax(-1).topk(2)
    return weights * weights, ids


# Each gives weights and ids. The name's first word is the scoring that the launch should take over.
FUSED = {
    "softmax, renormalised": lambda logits, bias: _normalised(*logits.softmax(-1, torch.float32).topk(8)),
    "softmax, rounded first": lambda logits, bias: logits.softmax(-1).topk(3),
    "sigmoid, with a bias": _biased,
    "none, then a softmax": _softmax_after,
    "none, of other scores": lambda logits, bias: _normalised(*logits.abs().add(1).topk(2)),
}
LEFT = {
    "the smallest": lambda logits, bias: logits.topk(2, largest=False),
    "other weights": _squared,
    "a softmax over tokens": lambda logits, bias: (
        (found := logits.topk(2)).values.softmax(0),
        found.indices,
    ),
}


def inputs(tokens, experts, device):
    """Whole logits, so that many tie, and experts that each write their weight into a column of their own."""
    logits = torch.randint(-3, 4, (tokens, experts), device=device).bfloat16()
    down = torch.eye(experts, dtype=logits.dtype, device=device)[..., None] / 128
    gate_up = down.new_tensor([128, 1])[:, None] * torch.eye(1, experts, device=device).bfloat16()
    return logits, torch.randint(2, (experts,), device=device) / 8, gate_up.repeat(experts, 1, 1), down


def layer(tail, logits, bias, gate_up, down):
    weights, ids = tail(logits, bias)
    return dispatcher.experts(torch.ones_like(logits), gate_up, down, ids, weights)
