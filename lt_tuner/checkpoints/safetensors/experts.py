"""Gathers a layer of experts from a checkpoint: from a linear layer for each matrix, or from whole stacks."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from lt_tuner.checkpoints.base import Computed, Stored, StoredStack, StoredWeight
from lt_tuner.checkpoints.safetensors.conventions import Members, picked, saved_format, stored_weight
from lt_tuner.checkpoints.safetensors.files import Unread, read
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.experts import BIASES, own_form, shape_of, usual_form
from lt_tuner.nn.module import QuantizedModule
from lt_tuner.nn.quantized_experts import QuantizedExperts
from lt_tuner.problems.experts import BLOCK_ROWS

_CPU = torch.device("cpu")
_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Place(NamedTuple):
    """Where one matrix goes in a layer of experts."""

    stack: str  # transformers' parameter
    expert: int
    part: int


def matrix_shape(layer: Any, place: Place) -> tuple[int, int]:
    _, n, k = shape_of(layer, place.stack)
    return n // len(_PARTS[place.stack]), k


def gathered(title: str, layer: Any, matrices: Mapping[Place, StoredWeight]) -> list[Stored]:
    """Returns the layer's stacks of gate, up and down. If all are FP8, the first two are one."""
    experts, *_ = shape_of(layer, "down_proj")
    projections = [(stack, part) for stack, parts in _PARTS.items() for part in range(len(parts))]
    wanted = {Place(stack, expert, part) for (stack, part), expert in product(projections, range(experts))}
    if absent := min(wanted.difference(matrices), default=None):
        raise InputError(
            f"{title} lacks quantised weights for the {_PARTS[absent.stack][absent.part]} "
            f"of expert {absent.expert}"
        )
    if extra := min(set(matrices) - wanted, default=None):
        raise InputError(f"{title} has {matrices[extra].keys[0]!r}, but the config gives {experts} experts")
    gate, up, down = stacks = [
        [matrices[Place(stack, expert, part)] for expert in range(experts)] for stack, part in projections
    ]
    if all(each.format == "fp8" for each in matrices.values()):
        both = [each for pair in zip(gate, up, strict=True) for each in pair]
        return [
            each[0]._replace(read=partial(_read, experts, each), parts=tuple(each)) for each in (both, down)
        ]
    for first, *others in stacks:
        if other := next((each for each in others if each.format != first.format), None):
            raise UnsupportedError(
                f"{title} has {first.keys[0]!r} and {other.keys[0]!r} in different formats"
            )
    return [StoredStack(each[0].format, each.__iter__) for each in stacks]


def from_stacks(owner: str, members: Members, layer: Any, title: str) -> tuple[list[Stored], dict[str, Any]]:
    """Returns the stacks and the plain biases of a layer as gpt-oss has it, or as lt-tuner saved it."""
    if "down_proj_blocks" in members:
        names = [f"{stack}_{each}" for stack in _PARTS for each in ("blocks", "scales")]
        found = picked(owner, members, title, names, *BIASES)
        stacks: list[Stored] = [
            StoredStack.of_stacked(
                "mxfp4", (blocks.key, scales.key), partial(_mxfp4, layer, name, blocks, scales)
            )
            for name, blocks, scales in zip(_PARTS, found[::2], found[1::2], strict=True)
        ]
        return stacks, {each.key: each for name, each in members.items() if name in BIASES}
    weights = QuantizedExperts.prefixes[3 if members.keys() & {"up", "up_packed"} else 2]
    _, hidden, inner = shape_of(layer, "down_proj")
    # Tensors that fit no format are refused as FP8's, which names the one at fault.
    formats = [
        saved_format(each, 3, members, inner if each == "down" else hidden, title) or "fp8"
        for each in weights
    ]
    keys = QuantizedExperts.stored_names(*formats)
    required = [
        name for own, each in zip(keys, formats, strict=True) for name in own[: len(FORMATS[each].stored)]
    ]
    picked(
        owner,
        members,
        title,
        required,
        *(name for own in keys for name in own),
        *QuantizedExperts.misfits(*formats),
        *BIASES.values(),
    )
    whole = (
        stored_weight(each, list(map(members.get, own))) for each, own in zip(formats, keys, strict=True)
    )
    stacks = [
        each
        if FORMATS[each.format].packs_stacks
        else StoredStack.of_stacked(each.format, each.keys, partial(each.read, _CPU))
        for each in whole
    ]
    return stacks, {
        f"{owner}.{theirs}": Computed(partial(_bias, layer, theirs, members[ours], title))
        for theirs, ours in BIASES.items()
        if ours in members
    }


def _bias(layer: Any, name: str, bias: Unread, title: str) -> torch.Tensor:
    if not layer.has_bias or tuple(bias.shape) != shape_of(layer, name):
        raise InputError(f"the config of {title} gives no bias of the shape of {bias.key!r}")
    return own_form(layer, name, bias[...])


def _mxfp4(layer: Any, name: str, blocks: Unread, scales: Unread) -> list[torch.Tensor]:
    """gpt-oss's stacks have their outputs as rows already, and the blocks of a row apart."""
    experts, n, k = shape_of(layer, name)
    for each, shape in ((blocks, [experts, n, k // 32, 16]), (scales, [experts, n, k // 32])):
        if each.shape != shape:
            raise InputError(f"{each.key!r} is {each.shape}, where the config gives {shape}")
    rows = usual_form(layer, f"{name}_bias", torch.arange(n)[None])[0]
    return [each.flatten(2)[:, rows] for each in read((blocks, scales), _CPU)]


def _read(experts: int, matrices: Sequence[StoredWeight], device: torch.device) -> list[torch.Tensor]:
    """Stacks FP8's standard tensors, and holds only one matrix beside the stacks."""
    stacks = list[torch.Tensor]()
    for index, matrix in enumerate(matrices):
        codes, scales = tensors = _with_grid(*matrix.read(device))
        if len(matrices) > experts and len(codes) % BLOCK_ROWS and len(scales) != len(codes):
            raise UnsupportedError(
                f"{matrix.keys[0]!r} has scales for blocks, "
                f"and {len(codes)} rows are no multiple of {BLOCK_ROWS}"
            )
        stacks = stacks or [each.new_empty(len(matrices), *each.shape) for each in tensors]
        if [each.shape for each in tensors] != [each.shape[1:] for each in stacks]:
            raise InputError("its experts' weights or scales differ in shape")
        for stack, tensor in zip(stacks, tensors, strict=True):
            stack[index] = tensor
    return [each.view(experts, -1, each.shape[-1]) for each in stacks]


def _with_grid(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A single scale becomes one for each row, since the gate and up projections each have their own."""
    codes, scale = QuantizedModule.weight_from("fp8", [codes, scale]).stored()
    return codes, scale if scale.dim() else scale.expand(len(codes), 1)
