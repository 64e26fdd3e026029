"""The tensors of safetensors files, which are read only when they are wanted."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lt_tuner.errors import InputError, first_line


class Unread:
    def __init__(self, file: Path, key: str, header: Any) -> None:
        self.file, self.key, self.dtype, self.shape = file, key, header.get_dtype(), header.get_shape()

    def __getitem__(self, everything: object) -> torch.Tensor:
        (tensor,) = read([self], torch.device("cpu"))
        return tensor


def tensors_of(file: Path) -> list[Unread]:
    try:
        with safe_open(file, "pt") as opened:
            return [Unread(file, key, opened.get_slice(key)) for key in list(opened.keys())]
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is cut short, or is no safetensors file: {first_line(error)}") from None


def read(tensors: Iterable[Unread], device: torch.device) -> Iterator[torch.Tensor]:
    """A file is mapped anew for each call, or its pages would stay in the process's memory."""
    for file, neighbours in groupby(tensors, lambda each: each.file):
        with safe_open(file, "pt") as opened:
            yield from (opened.get_tensor(each.key).to(device, copy=True) for each in neighbours)
