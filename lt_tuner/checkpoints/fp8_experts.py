"""Gathers a layer of experts from a checkpoint, which stores each of their matrices as a linear layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from lt_tuner.checkpoints.safetensors_files import Unread, read
from lt_tuner.checkpoints.stored_layers import fp8_linear, read_layer
from lt_tuner.checkpoints.values import are_plainly_sound
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.nn.fp8_experts import FP8Experts, stacked
from lt_tuner.nn.linear import FP8Linear
from lt_tuner.problems.experts import BLOCK_ROWS

_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Place(NamedTuple):
    """Of one matrix."""

    stack: str  # transformers' parameter
    expert: int
    part: int


def experts_reader(
    title: str, layer: Any, matrices: Mapping[Place, Sequence[Unread]]
) -> Callable[[torch.device], FP8Experts]:
    """Each of the `matrices` is a weight and its scale."""
    experts, _, inner = layer.down_proj.shape
    places = {
        stack: [Place(stack, *each) for each in product(range(experts), range(len(parts)))]
        for stack, parts in _PARTS.items()
    }
    wanted = {place for each in places.values() for place in each}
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
    return partial(
        _read, experts, {stack: [matrices[place] for place in each] for stack, each in places.items()}
    )


def _read(experts: int, stacks: Mapping[str, Sequence[Sequence[Unread]]], device: torch.device) -> FP8Experts:
    found = list[torch.Tensor]()
    for stack, matrices in stacks.items():
        weights, scales = (read(each, device) for each in zip(*matrices, strict=True))
        found += stacked(map(fp8_linear, weights, scales), experts, len(_PARTS[stack]))
        if not are_plainly_sound(*found[-2:]):  # one check for all, since each waits for the GPU
            for matrix in matrices:
                read_layer(FP8Linear, matrix, device)
    return FP8Experts(*found)
