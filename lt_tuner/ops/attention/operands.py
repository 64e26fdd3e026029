"""Attention's operands, in the order of a call's tensors, and its numbers."""

from typing import NamedTuple

import torch

from lt_tuner.formats.spec import TORCH_DTYPES, Spec
from lt_tuner.problems import Problem
from lt_tuner.problems.attention import attention_of

CACHE = ("keys", "values")


class Numbers(NamedTuple):
    """The arguments that decide no plan. The defaults are those that a search verifies with."""

    scale: float = 0.125
    window: int = 0  # or no limit
    soft_cap: float = 2.0
    q_eps: float = 1e-6
    q_offset: float = 0.0
    k_eps: float = 1e-5
    k_offset: float = 1.0


def operand_specs(problem: Problem) -> dict[str, Spec]:
    own, dtype = attention_of(problem), TORCH_DTYPES[problem.dtype]
    batch, tokens, slots, size = problem.batch, problem.m, problem.n, problem.k
    table = Spec.dense((batch, tokens, own.table_width), torch.float32 if own.fp32_tables else dtype)
    mask = Spec.dense(
        (batch, own.heads if own.per_head else 1, tokens, slots), dtype if own.bias else torch.bool
    )
    groups = (
        (True, CACHE, Spec.dense((batch, own.kv_heads, slots, size), dtype)),
        (True, ["q"], Spec.dense((batch, tokens, own.heads, size), dtype)),
        (not own.read_only, ["k", "v"], Spec.dense((batch, tokens, own.kv_heads, size), dtype)),
        (not own.read_only, ["position"], Spec.dense((batch,), torch.int64)),
        (own.mask or own.bias, ["mask"], mask),
        (own.rope, ["cos", "sin"], table),
        (own.norm, ["q_norm", "k_norm"], Spec.dense((size,), dtype)),
        (own.sinks, ["sinks"], Spec.dense((own.heads,), dtype)),
    )
    return {name: spec for is_there, names, spec in groups if is_there for name in names}
