"""Decode steps for the compiler's backend, each with the attention that it should find there."""

import copy
import re
from collections import Counter
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.backend_cases import assert_near
from tests.models import tiny_model

HEADS, KV_HEADS, SIZE, SLOTS = 6, 2, 32, 40


def step_inputs(tokens, dtype, device, batch=3, position=17):
    torch.manual_seed(0)
    shapes = {
        "q": (batch, tokens, HEADS, SIZE),
        **dict.fromkeys("kv", (batch, tokens, KV_HEADS, SIZE)),
        **dict.fromkeys(("keys", "values"), (batch, KV_HEADS, SLOTS, SIZE)),
        **dict.fromkeys(("cos", "sin"), (batch, tokens, SIZE)),
        **dict.fromkeys(("q_gain", "k_gain"), (SIZE,)),
        "sinks": (HEADS,),
        "alibi": (HEADS, 1, SLOTS),
    }
    tensors = {name: (torch.rand(shape) * 2 - 1).to(device, dtype) for name, shape in shapes.items()}
    mask = torch.rand(batch, 1, tokens, SLOTS) < 0.6
    mask[0, :, 0] = False
    slots = torch.arange(tokens).flip(0) + position
    others = {"mask": mask, "position": torch.tensor(position), "slots": slots}
    return SimpleNamespace(**tensors, **{name: each.to(device) for name, each in others.items()})


def halves(x, p):
    first, second = x.chunk(2, -1)
    return x * p.cos[:, None] + torch.cat([-second, first], -1) * p.sin[:, None]


def neighbours(x, p):
    partners = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return partners * p.sin[:, None] + p.cos[:, None] * x


def backwards(x, p):
    first, second = x.chunk(2, -1)
    return x * p.cos[:, None] + torch.cat([second, -first], -1) * p.sin[:, None]


def sdpa(q, keys, values, p):
    return F.scaled_dot_product_attention(q, keys, values, p.mask, scale=0.7)


def bias_of(p):
    return torch.where(p.mask, 0, torch.finfo(p.q.dtype).min).to(p.q.dtype)


def written_out(change):
    def attend(q, keys, values, p):
        weights = (change(q @ keys.mT / 4) + bias_of(p)).float().softmax(-1)
        return weights.to(q.dtype) @ values

    return attend


def step(rope=halves, attend=sdpa, norm=False, slots=None, repeats=True, also=lambda q, k, p: ()):
    def run(p):
        q, k = p.q, p.k
        if norm:
            q, k = F.rms_norm(q, (SIZE,), p.q_gain, 0.5), F.rms_norm(k, (SIZE,), p.k_gain, 0.25)
        q, k = rope(q.transpose(1, 2), p), rope(k.transpose(1, 2), p)
        at = slots(p) if slots else torch.arange(q.shape[2], device=q.device) + p.position
        p.keys.index_copy_(2, at, k)
        p.values.index_copy_(2, at, p.v.transpose(1, 2))
        others = also(q, k, p)
        cache = (
            each.repeat_interleave(HEADS // KV_HEADS, 1) if repeats else each for each in (p.keys, p.values)
        )
        return attend(q, *cache, p).transpose(1, 2).flatten(2), *others

    return run


def with_options(**options):
    def attend(q, keys, values, p):
        return F.scaled_dot_product_attention(
            q, keys, values, **{name: get(p) for name, get in options.items()}
        )

    return attend


def tiled_heads(q, keys, values, p):
    """Head h meets key head h % 2, which is no group of neighbours."""
    return sdpa(q, keys.repeat(1, 3, 1, 1), values.repeat(1, 3, 1, 1), p)


# Each with its fusion, or None if attention stays torch's.
STEPS = {
    "usual": (step(), "6/2 rope=32 mask"),
    "norms": (step(norm=True), "6/2 norm rope=32 mask"),
    "no RoPE": (step(lambda x, p: x, norm=True), "6/2 norm mask"),
    "interleaved": (step(neighbours), "6/2 rope=32 interleaved mask"),
    "turned backwards": (step(backwards), "6/2 mask"),
    "scaled after RoPE": (step(lambda x, p: halves(x, p) * 1.5), "6/2 mask"),
    "only q is turned": (step(lambda x, p: halves(x, p) if x.shape[1] == HEADS else x), "6/2 mask"),
    "enable_gqa": (
        step(attend=with_options(attn_mask=lambda p: p.mask, enable_gqa=lambda p: True), repeats=False),
        "6/2 rope=32 mask",
    ),
    "a bias for each head": (
        step(attend=with_options(attn_mask=lambda p: p.alibi[None])),
        "6/2 rope=32 bias per_head",
    ),
    "no mask": (step(attend=with_options()), "6/2 read_only"),
    "slots in any order": (step(slots=lambda p: p.slots), "6/2 read_only mask"),
    "written out": (step(attend=written_out(lambda s: s)), "6/2 rope=32 bias"),
    "soft cap": (step(attend=written_out(lambda s: (s / 0.5).tanh() * 0.5)), "6/2 rope=32 bias soft_cap"),
    "other scores": (step(attend=written_out(torch.sin)), None),
    "heads in another order": (step(attend=tiled_heads, repeats=False), None),
    "q and k are returned": (step(also=lambda q, k, p: (q, k)), "6/2 rope=32 mask"),
    "the cache is returned": (step(also=lambda q, k, p: (p.keys, p.values)), "6/2 rope=32 mask"),
    "the cache is read first": (step(also=lambda q, k, p: (p.keys * 2,)), "6/2 rope=32 mask"),
    "the cache is read later": (lambda p: (*step()(p), p.values * 2), "6/2 rope=32 mask"),
}

_DECODER = {"head_dim": 32, "pad_token_id": 0, "num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOW = {"sliding_window": 8}
# Each family's changes to its tiny config, and the fusions of its two layers.
DECODERS = {
    "llama": (_DECODER, ["4/2 rope=32 mask"] * 2),
    "qwen2": (_DECODER, ["4/2 rope=32 mask"] * 2),
    "qwen3": (_DECODER, ["4/2 norm rope=32 mask"] * 2),
    "gemma2": (
        {**_DECODER, **_WINDOW, "attn_implementation": "eager", "attn_logit_softcapping": 0.5},
        ["4/2 read_only bias soft_cap", "4/2 rope=32 bias soft_cap"],
    ),
    "gemma3_text": (
        {**_DECODER, **_WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
        ["4/2 read_only mask", "4/2 norm rope=32 mask"],
    ),
    "phi3": ({**_DECODER, "partial_rotary_factor": 0.5}, ["4/2 rope=16 mask"] * 2),
    "mistral": ({**_DECODER, **_WINDOW}, ["4/2 read_only mask"] * 2),
    "qwen3_moe": (_DECODER, ["4/2 norm rope=32 mask"] * 2),
    "gpt_oss": ({**_DECODER, **_WINDOW}, ["4/2 read_only bias sinks", "4/2 rope=32 paired bias sinks"]),
    "olmo2": (_DECODER, ["4/2 rope=32 fp32_tables mask"] * 2),
    "cohere": (_DECODER, ["4/2 rope=32 interleaved mask"] * 2),
    "gpt2": ({}, ["2/2 mask"] * 2),
}


def decoder(family, dtype, device, **changes):
    """A tiny model whose attention is sharp, and whose norms and biases are not ones and zeros."""
    model = tiny_model(family, **{"initializer_range": 0.12, **DECODERS[family][0], **changes})
    model = model.to(device, dtype).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(torch.rand_like(parameter) - 0.5)
    return model


def attentions_shown(capsys):
    found = re.findall(r"(\d+)  decode_attention \S+ \w+ (?:batch=\d+ )?(.*)", capsys.readouterr().err)
    return sum((Counter({fusion: int(count)}) for count, fusion in found), Counter())


def check_step(whole, function, given):
    """The cache too, and the results' own memory."""
    copies = copy.deepcopy(given)
    assert_near(whole(copies), function(given))
    assert_near([copies.keys, copies.values], [given.keys, given.values])


def check_decoding(whole, model, tokens=1, steps=2):
    """Steps after a prompt with left padding, which is longer than the tiny windows."""
    from transformers import StaticCache

    ids = torch.randint(1, 100, (2, 11 + steps * tokens), generator=torch.Generator().manual_seed(0)).to(
        model.device
    )
    mask = torch.ones(2, 32, dtype=torch.bool, device=model.device)
    mask[0, :3] = False
    caches = [StaticCache(model.config, max_cache_len=32) for _ in range(2)]
    for cache in caches:
        model(ids[:, :11], attention_mask=mask, past_key_values=cache)
    for new in ids[:, 11:].split(tokens, 1):
        found, expected = (
            call(new.contiguous(), attention_mask=mask, past_key_values=cache).logits.float()
            for call, cache in zip((whole, model), caches, strict=True)
        )
        assert (found - expected).norm() < 0.01 * expected.norm()
