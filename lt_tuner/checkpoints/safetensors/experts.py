"""Gathers a layer of experts from a checkpoint, which stores each of their matrices as a linear layer."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from lt_tuner.checkpoints.base import StoredWeight
from lt_tuner.checkpoints.safetensors.conventions import stored_weight
from lt_tuner.checkpoints.safetensors.files import Unread, read
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.quantized_experts import stacked
from lt_tuner.problems.experts import BLOCK_ROWS

_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Place(NamedTuple):
    """Where one matrix goes in a layer of experts."""

    stack: str  # transformers' parameter
    expert: int
    part: int


def gathered(title: str, layer: Any, matrices: Mapping[Place, Sequence[Unread]]) -> list[StoredWeight]:
    """Returns the layer's two stacks. Each of the `matrices` is an FP8 weight and its scale."""
    experts, _, inner = layer.down_proj.shape
    places = [
        [Place(stack, *each) for each in product(range(experts), range(len(parts)))]
        for stack, parts in _PARTS.items()
    ]
    wanted = {place for each in places for place in each}
    if absent := min(wanted.difference(matrices), default=None):
        raise InputError(
            f"{title} lacks FP8 weights for the {_PARTS[absent.stack][absent.part]} of expert {absent.expert}"
        )
    if extra := min(set(matrices) - wanted, default=None):
        raise InputError(f"{title} has {matrices[extra][0].key!r}, but the config gives {experts} experts")
    grid = matrices[Place("gate_up_proj", 0, 0)][1].shape
    if inner % BLOCK_ROWS and len(grid) > 1 and 1 < torch.Size(grid).numel() != inner:
        raise UnsupportedError(
            f"{title} has scales for blocks, and {inner} rows are no multiple of {BLOCK_ROWS}"
        )
    return [_stack(experts, [matrices[place] for place in each]) for each in places]


def _stack(experts: int, matrices: Sequence[Sequence[Unread]]) -> StoredWeight:
    parts = tuple(stored_weight("fp8", each) for each in matrices)
    return parts[0]._replace(read=partial(_read, experts, matrices), parts=parts)


def _read(experts: int, matrices: Sequence[Sequence[Unread]], device: torch.device) -> list[torch.Tensor]:
    weights, scales = (read(each, device) for each in zip(*matrices, strict=True))
    stacks = stacked(map(_with_grid, weights, scales), len(matrices))
    return [each.view(experts, -1, each.shape[-1]) for each in stacks]


def _with_grid(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A single scale becomes one for each row, since the gate and up projections each have their own."""
    codes, scale = QuantizedModule.weight_from("fp8", [codes, scale]).stored()
    return codes, scale if scale.dim() else scale.expand(len(codes), 1)
