"""The tensors of safetensors files, which are read only when they are wanted."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lt_tuner.checkpoints.json_files import field, read_json
from lt_tuner.checkpoints.source import Source
from lt_tuner.errors import InputError, first_line, quoted

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_open_files = ContextVar[dict[Path, Any]]("open_files")


class Unread:
    def __init__(self, file: Path, key: str, header: Any) -> None:
        self.file, self.key, self.dtype, self.shape = file, key, header.get_dtype(), header.get_shape()
        self.is_e8m0 = False  # although the file calls it uint8

    def __getitem__(self, everything: object) -> torch.Tensor:
        (tensor,) = read([self], torch.device("cpu"))
        return tensor


def has_safetensors(source: Source) -> bool:
    return bool(source.find(_INDEX) or source.find(_SINGLE))


def tensors_in(source: Source, other_name: str = _SINGLE) -> dict[str, Unread]:
    """`other_name` is that of the only file, if there is none of the usual names."""
    _check_inside(other_name, "the name of the weights' file is")
    index = source.find(_INDEX)
    places = _weight_map(index) if index else {}
    tensors = dict[str, Unread]()
    for name in dict.fromkeys(places.values()) or [
        _SINGLE if source.find(_SINGLE) or not source.find(other_name) else other_name
    ]:
        for each in _tensors_of(source.fetch(name)):
            if each.key in tensors and each.key not in places:
                raise InputError(f"{quoted(each.key)} is in two files, and {index} does not say which counts")
            if each.key not in tensors or places[each.key] == name:
                tensors[each.key] = each
    return tensors


def _weight_map(index: Path) -> dict[str, str]:
    places: dict[str, str] = field(read_json(index), "weight_map", dict, str(index))
    if not places:
        raise InputError(f"{index} has no 'weight_map'")
    for key in places:
        if not field(places, key, str, str(index)):
            raise InputError(f"{index} names no file for {quoted(key)}")
    for name in set(places.values()):
        _check_inside(name, f"the 'weight_map' of {index} names")
    return places


def _check_inside(name: str, subject: str) -> None:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise InputError(f"{subject} {quoted(name)}, which is outside its folder")


def _tensors_of(file: Path) -> list[Unread]:
    try:
        with safe_open(file, "pt") as opened:
            return [Unread(file, key, opened.get_slice(key)) for key in list(opened.keys())]
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is cut short, or is no safetensors file: {first_line(error)}") from None


@contextmanager
def kept_open() -> Iterator[None]:
    """Reads each file's header once meanwhile, since a mixture's lists tens of thousands of tensors."""
    before = _open_files.set({})
    try:
        yield
    finally:
        _open_files.reset(before)


def read(tensors: Iterable[Unread], device: torch.device) -> Iterator[torch.Tensor]:
    # A file is otherwise mapped anew for each call, or its pages would stay in the process's memory.
    opened = _open_files.get({})
    for each in tensors:
        if each.file not in opened:
            opened[each.file] = safe_open(each.file, "pt")
        tensor = opened[each.file].get_tensor(each.key).to(device, copy=True)
        if tensor.dim() == 4 and "weight_scale" in each.key:  # as ModelOpt stores those of blocks
            tensor = tensor.squeeze((1, 3))
        yield tensor.view(torch.float8_e8m0fnu) if each.is_e8m0 else tensor
