"""The layer in plain torch. It sorts the slots by expert, and needs memory only for those."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from lt_tuner.adapters.pytorch import autocast_off
from lt_tuner.formats.base import Packed
from lt_tuner.ops.call import Matmul
from lt_tuner.ops.experts.operands import format_of_stack
from lt_tuner.ops.groups import group_by_group, grouped_product
from lt_tuner.ops.product import combined
from lt_tuner.problems.experts import Stack
from lt_tuner.problems.fusion import SWIGLU_OAI
from lt_tuner.solvers.base import Operands


def gated(
    gate: torch.Tensor, up: torch.Tensor, glu: str | None, numbers: Mapping[str, float]
) -> torch.Tensor:
    if glu != SWIGLU_OAI:
        return combined([gate, up], glu, None)
    gate, up = gate.clamp(max=numbers["limit"]), up.clamp(-numbers["limit"], numbers["limit"])
    return gate * torch.sigmoid(numbers["alpha"] * gate) * (up + 1)


def weights_of(
    stack: Stack, operands: Operands, expert: int, rows: slice, dtype: torch.dtype
) -> torch.Tensor:
    """Decodes those rows of one expert's matrix."""
    codes = operands[stack.name][expert]
    if not (format := format_of_stack(stack)):
        return codes[rows].to(dtype)
    values = format.decode(
        Packed(codes, operands[f"scale_{stack.name}"][expert]), rows, slice(0, stack.k), torch.float32
    ).to(dtype)
    return values * operands[f"alpha_{stack.name}"][expert] if format.has_alpha else values


def layer(
    stacks: Sequence[Stack], glu: str | None, numbers: Mapping[str, float], matmul: Matmul, operands: Operands
) -> torch.Tensor:
    x, ids = operands["a"], operands["ids"]
    experts, top, wide = len(operands["down"]), ids.shape[-1], torch.promote_types(x.dtype, torch.float32)
    is_real = (ids >= 0) & (ids < experts)
    ranked, order = ids.where(is_real, experts).long().flatten().sort(stable=True)
    ends = torch.searchsorted(ranked, torch.arange(experts, device=x.device), right=True, out_int32=True)

    def multiply(rows: torch.Tensor, stacks: Sequence[Stack], bias: torch.Tensor | None) -> torch.Tensor:
        def product(stack: Stack) -> torch.Tensor:
            if bias is None and not format_of_stack(stack):
                return grouped_product(matmul, rows, operands[stack.name].mT, ends)
            decoded = partial(weights_of, stack, operands, rows=slice(0, stack.n), dtype=wide)
            return group_by_group(matmul, rows.to(wide), lambda expert: decoded(expert).T, ends, stack.n)

        sums = product(stacks[0]) if len(stacks) == 1 else torch.cat(list(map(product, stacks)), 1)
        return sums if bias is None else sums + torch.nn.functional.pad(bias, (0, 0, 0, 1))[ranked]

    with autocast_off(x.device.type):
        inner = stacks[-1].k
        both = multiply(
            x.unsqueeze(0).flatten(0, -2)[order // top], stacks[:-1], operands.get("bias_gate_up")
        )
        hidden = gated(both[:, :inner], both[:, inner:], glu, numbers).to(x.dtype)
        results = multiply(hidden, stacks[-1:], operands.get("bias_down")).to(x.dtype)
        by_slot = results[order.argsort()].view(*ids.shape, x.shape[-1])
        return (by_slot * operands["weights"].where(is_real, 0).to(wide)[..., None]).sum(-2).to(x.dtype)
