"""Decode attention's test data, reference and solver."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from types import SimpleNamespace

import torch

from lt_tuner.formats.blocks import BLOCK_ELEMENTS, slices
from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.ops.attention.call import DECODE_ATTENTION, READ_ATTENTION, RoPE, request
from lt_tuner.ops.attention.in_torch import attend, new_slots, places, prepared
from lt_tuner.ops.attention.operands import CACHE, Numbers, operand_specs
from lt_tuner.ops.attention.solver import AttentionSolver
from lt_tuner.ops.base import Gate, Operation
from lt_tuner.ops.call import Request
from lt_tuner.problems import Problem
from lt_tuner.problems.attention import Attention, attention_of
from lt_tuner.solvers.base import Operands

_FAR = 2048  # a key so far from q has a weight of exactly zero, even after a norm
_LARGEST_VALUE = 100
_ERROR = 6  # in units of the type's epsilon, for values of about 1: q, the new k and the weights are rounded


class DecodeAttention(Operation):
    name = "decode_attention"
    functions = (DECODE_ATTENTION, READ_ATTENTION)
    usual_solvers = (AttentionSolver(),)
    torch_may_win = False  # it has no such operation

    def operand_specs(self, problem: Problem) -> dict[str, Spec]:
        return operand_specs(problem)

    def output_spec(self, problem: Problem) -> Spec:
        return operand_specs(problem)["q"]

    def rotated(self, problem: Problem) -> Sequence[str]:
        return CACHE

    def flop(self, problem: Problem) -> int:
        return 4 * problem.batch * attention_of(problem).heads * problem.m * problem.n * problem.k

    def gates(self, problem: Problem) -> list[Gate]:
        own, error = attention_of(problem), _ERROR * torch.finfo(TORCH_DTYPES[problem.dtype]).eps
        return [
            Gate("exact", partial(_fill_exact, own, False)),
            Gate("ragged", partial(_fill_exact, own, True)),
            Gate("random", partial(_fill_random, own), rtol=error / 4, atol=error / 2),
        ]

    def reference(self, problem: Problem, operands: Operands, out: torch.Tensor) -> None:
        own = attention_of(problem)
        for sequences, heads, part in _parts(own, operands):
            kv_heads = part["keys"].shape[1]
            smaller = own._replace(heads=kv_heads * own.group, kv_heads=kv_heads)
            out[sequences, :, heads] = attend(smaller, Numbers(), part, torch.float64)

    def watch_writes(self, problem: Problem, operands: Operands) -> Callable[[], bool]:
        own = attention_of(problem)
        at, caches = None if own.read_only else places(operands), [operands[name] for name in CACHE]

        def sums_of_the_rest() -> list[int]:
            for cache in caches if at else ():
                cache[at] = torch.nan
            return [int(cache.view(torch.int64).sum()) for cache in caches]

        def is_right() -> bool:
            if at:
                k, eps = (
                    prepared("k", own, Numbers(), operands, torch.float64),
                    torch.finfo(caches[0].dtype).eps,
                )
                if not (
                    torch.allclose(caches[0][at], k, eps, eps) and torch.equal(caches[1][at], operands["v"])
                ):
                    return False
            return sums_of_the_rest() == before

        before = sums_of_the_rest()
        return is_right

    def example(self, problem: Problem, operands: Operands) -> Request:
        own, numbers = attention_of(problem), Numbers()
        rope = RoPE(operands["cos"], operands["sin"], own.interleaved, own.paired) if own.rope else None
        norms = [
            SimpleNamespace(weight=operands.get("q_norm"), eps=numbers.q_eps, offset=numbers.q_offset),
            SimpleNamespace(weight=operands.get("k_norm"), eps=numbers.k_eps, offset=numbers.k_offset),
        ]
        soft_cap = numbers.soft_cap if own.soft_cap else None
        return request(operands, rope, norms if own.norm else None, numbers.scale, numbers.window, soft_cap)


def _parts(own: Attention, operands: Operands) -> Iterator[tuple[slice, slice, Operands]]:
    """Cuts the operands into runs of sequences and of query heads whose float64 copies are small."""
    batch, kv_heads, slots, size = operands["keys"].shape
    count = max(1, BLOCK_ELEMENTS // (slots * max(size, own.group * operands["q"].shape[1])))
    for sequences, keys in product(slices(batch, max(1, count // kv_heads)), slices(kv_heads, count)):
        heads, whole = slice(keys.start * own.group, keys.stop * own.group), slice(None)
        cuts = {
            **dict.fromkeys(CACHE, (sequences, keys)),
            **dict.fromkeys("kv", (sequences, whole, keys)),
            **dict.fromkeys(("q_norm", "k_norm"), (whole,)),
            "q": (sequences, whole, heads),
            "mask": (sequences, heads if own.per_head else whole),
            "sinks": (heads,),
        }
        yield sequences, heads, {name: each[cuts.get(name, sequences)] for name, each in operands.items()}


def _fill_exact(own: Attention, is_ragged: bool, operands: Operands, dice: torch.Generator) -> None:
    """Gives each key a score of 0 or a weight of 0, so that a result is the mean of some whole numbers.

    Ragged data has a length for each sequence, holes in any mask, and NaN in every hidden slot.
    """
    for each in operands.values():
        each.zero_()
    q, keys, values = operands["q"], operands["keys"], operands["values"]
    keys.bernoulli_(0.5, generator=dice).mul_(-_FAR)
    for name in operands.keys() & ("values", "v", "q_norm", "k_norm"):
        low, high = (1, 3) if "norm" in name else (-_LARGEST_VALUE, _LARGEST_VALUE)
        operands[name].random_(low, high, generator=dice)
    if not own.soft_cap:  # under which no weight is zero
        # RoPE turns by 0 or 90 degrees, which keeps the first of each pair positive.
        dims = torch.arange(q.shape[3], device=q.device)
        dims = dims[(dims >= own.rope) | (dims % 2 == 0 if own.interleaved else dims < own.rope // 2)]
        q.scatter_(3, dims[torch.randint(len(dims), (*q.shape[:3], 1), generator=dice, device=q.device)], 1)
    if own.rope:
        turns = torch.empty_like(operands["cos"][..., : own.rope // 2]).bernoulli_(0.5, generator=dice)
        if not own.paired:
            turns = turns.repeat_interleave(2, -1) if own.interleaved else turns.tile(2)
        operands["sin"].copy_(turns)
        operands["cos"].copy_(1 - turns)
    visible = _draw_visibility(own, is_ragged, operands, dice)
    seen = visible.any(2).expand(-1, own.heads, -1).unflatten(1, (own.kv_heads, -1)).any(2)
    for cache in (keys, values):
        cache.masked_fill_(~seen[..., None], torch.nan)


def _fill_random(own: Attention, operands: Operands, dice: torch.Generator) -> None:
    for each in operands.values():
        if each.is_floating_point():
            each.normal_(generator=dice)
    for name in operands.keys() & ("q_norm", "k_norm", "cos", "sin"):
        operands[name].uniform_(-1, 1, generator=dice)
    _draw_visibility(own, False, operands, dice)
    if own.bias:
        operands["mask"].add_(torch.empty_like(operands["mask"]).normal_(generator=dice))


def _draw_visibility(
    own: Attention, is_ragged: bool, operands: Operands, dice: torch.Generator
) -> torch.Tensor:
    """Fills the position and any mask, and returns what is visible, as (batch, heads or 1, tokens, slots)."""
    (batch, tokens), keys = operands["q"].shape[:2], operands["keys"]
    slots = torch.arange(length := keys.shape[2], device=keys.device)
    visible = torch.ones((batch, 1, tokens, length), dtype=torch.bool, device=keys.device)
    if not own.read_only:
        operands["position"].random_(0 if is_ragged else length - tokens, length - tokens + 1, generator=dice)
        visible = slots <= new_slots(operands)[:, None, :, None]
    if (mask := operands.get("mask")) is None:
        return visible
    if is_ragged:
        # Holes, and whole tiles of padding. A ring buffer also has visible slots after the new ones.
        draw = partial(torch.rand, generator=dice, device=keys.device)
        runs = (draw(batch, 1, 1, length // 40 + 1) < 0.7)[..., slots // 40]
        visible = (visible | (draw(batch, 1, 1, 1) < 0.3)) & runs & (draw(mask.shape) < 0.8)
    mask.copy_(torch.where(visible, 0.0, -torch.inf) if own.bias else visible)
    return visible
