"""Maps a layer's tensors, as each tool names and shapes them, to a format and its standard tensors."""

from collections.abc import Mapping, Sequence
from math import prod

import torch

from lt_tuner.adapters.huggingface import QUANT_METHOD
from lt_tuner.checkpoints.base import StoredWeight
from lt_tuner.checkpoints.safetensors.files import Unread, read
from lt_tuner.errors import InputError, UnsupportedError
from lt_tuner.formats.damage import has_zero_scale
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.module import stored_names

Members = Mapping[str, Unread]  # one module's tensors, by the last part of their names

_FLOATS = ("F64", "F32", "F16", "BF16")
_DIVIDES = "weight_global_scale"
_MX_BLOCK = 32


def is_quantized(tensor: Unread) -> bool:
    """Whether the tensor shows that its module is quantised."""
    member = tensor.key.rpartition(".")[2]
    is_weight = (
        member in ("weight", "down", "down_packed", "down_proj_blocks") and tensor.dtype not in _FLOATS
    )
    is_companion = member.startswith(("weight_packed", "weight_scale", "qweight", _DIVIDES))
    return is_weight or is_companion or tensor.dtype.startswith("F8")


def saved_format(weight: str, dimensions: int, members: Members, k: int, title: str) -> str | None:
    """Returns the format in which a `state_dict` has the weight of that name, with rows of this length."""
    found = [
        name
        for name, kind in FORMATS.items()
        if members.keys() >= set(own := stored_names(weight, name)[: len(kind.stored)])
        if tuple(members[own[0]].shape[-len(row := kind.row_shape(k)) :]) == row and not k % kind.spec.block
        if len(row) > 1 or kind.spec.block == 1 or len(members[own[0]].shape) == dimensions
    ]
    if found[1:]:
        raise InputError(f"{next(iter(members.values())).key!r} of {title} may be {' or '.join(found)}")
    return found[0] if found else None


def format_of(members: Members, k: int, method: str, title: str) -> tuple[str, Sequence[str]]:
    """Returns the format of a matrix with K inputs, and the file's names for its standard tensors."""
    if method == QUANT_METHOD and (format := saved_format("weight", 2, members, k, title)):
        return format, FORMATS[format].stored + FORMATS[format].optional
    weight = members.get("weight_packed") or members.get("qweight") or members.get("weight")
    if weight and (other := _other_format(weight, members, k)):
        if other == "MXFP4":
            return "mxfp4", (weight.key.rpartition(".")[2], "weight_scale")
        raise UnsupportedError(f"{weight.key!r} of {title} is {other}, a format that lt-tuner lacks")
    if "weight_packed" in members or _DIVIDES in members:
        return "nvfp4", ("weight_packed", "weight_scale", _DIVIDES)
    if "weight_scale_2" in members or (weight and weight.dtype == "U8"):
        return "nvfp4", FORMATS["nvfp4"].stored
    # "fp8" is transformers' method, and also vLLM's name for a single `weight_scale`.
    is_single = "weight_scale" in members and prod(members["weight_scale"].shape) == 1
    return "fp8", ("weight", "weight_scale_inv" if method == "fp8" and not is_single else "weight_scale")


def _other_format(weight: Unread, members: Members, k: int) -> str:
    if weight.key.endswith("qweight"):
        return "packed as by AWQ or GPTQ, under settings that name neither"
    if weight.dtype not in ("F8_E4M3", "U8", *_FLOATS):
        return f"of type {weight.dtype}"
    scale = members.get("weight_scale") or members.get("weight_scale_inv")
    if scale and scale.dtype in ("U8", "F8_E8M0") and scale.shape == [*weight.shape[:1], k / _MX_BLOCK]:
        return "MXFP4" if weight.dtype == "U8" else "MXFP8" * (k > _MX_BLOCK)
    return ""


def stored_weight(format: str, tensors: Sequence[Unread | None]) -> StoredWeight:
    """An optional tensor that the file lacks is None."""
    present = list(filter(None, tensors))

    def in_place(device: torch.device) -> list[torch.Tensor | None]:
        found = iter(_standard_tensors(present, device))
        return [next(found) if each else None for each in tensors]

    return StoredWeight(format, tuple(each.key for each in present), in_place)


def _standard_tensors(tensors: Sequence[Unread], device: torch.device) -> list[torch.Tensor]:
    (*others, last), key = read(tensors, device), tensors[-1].key
    if key.endswith(_DIVIDES):
        if has_zero_scale(key, last.float()):
            raise InputError(f"{key!r} has a scale of zero, by which the weights would be divided")
        last = last.float().reciprocal()
    return [*others, last]


def picked(owner: str, members: Members, title: str, wanted: Sequence[str], *others: str) -> list[Unread]:
    """Returns the `wanted` tensors, and refuses a module that has any but those and the `others`."""
    if absent := [f"{owner}.{name}" for name in wanted if name not in members]:
        raise InputError(f"{title} lacks {' and '.join(absent)}; that layer has {sorted(members)}")
    if unknown := [name for name in members if name not in (*wanted, *others)]:
        raise UnsupportedError(f"{title} has {f'{owner}.{unknown[0]}'!r}, whose meaning is unknown")
    return [members[name] for name in wanted]
