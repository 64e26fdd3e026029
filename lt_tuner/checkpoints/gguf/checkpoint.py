"""A GGUF file, or all the parts of one, under transformers' names."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import isfinite, prod
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from lt_tuner.adapters.huggingface import is_experts, tied_weights
from lt_tuner.checkpoints.base import (
    Computed,
    Contents,
    Stored,
    StoredStack,
    StoredWeight,
    is_replaceable,
    warn_of_widening,
)
from lt_tuner.checkpoints.gguf.config import architecture_of, config_of
from lt_tuner.checkpoints.gguf.file import read_header
from lt_tuner.checkpoints.gguf.generation import generation_config_of
from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.checkpoints.gguf.parts import Parts, parts_for
from lt_tuner.checkpoints.source import Source
from lt_tuner.errors import InputError, UnsupportedError, quoted
from lt_tuner.formats.blocks import row_ranges
from lt_tuner.formats.ggml import GgmlFormat, halves_in, nibbles_in
from lt_tuner.formats.int4.standard import Groups, packed_words
from lt_tuner.formats.narrow import joined_fields
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.survey import listed, weight_names
from lt_tuner.problems.formats import SPEC_OF_SCALE_MODE

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")

_GGML = {each.spec.title: each for each in FORMATS.values() if isinstance(each, GgmlFormat)}
# The scale mode in which each type stays quantised, and the byte of a block at which its scale starts.
_KEPT = {name: each.spec.scale_modes[0] for name, each in _GGML.items()} | {"Q4_0": "q4_0", "MXFP4": "mxfp4"}
_SCALE_AT = {name: each.scale_at for name, each in _GGML.items()} | {"Q4_0": 0}
_FLOATS = ("F32", "F16", "BF16")


class GgufCheckpoint:
    def __init__(self, source: Source, name: str) -> None:
        self.files = [source.fetch(each) for each in parts_of(name)]
        self._title, headers = self.files[0].name, list(map(read_header, self.files))
        self._entries = {key: entry for header in headers for key, entry in header.tensors.items()}
        fields, found = headers[0].fields, len(self._entries)
        counts = Counter(key for header in headers for key in header.tensors)
        if repeated := [key for key, count in counts.items() if count > 1]:
            raise InputError(f"several parts of {self._title} have {listed(repeated)}")
        if (count := Metadata(fields, self._title, "split.").integer("tensors.count", found)) != found:
            raise InputError(
                f"{self._title} is part of a model of {count} tensors, and {found} were found: "
                "its parts must be named as in model-00001-of-00003.gguf"
            )
        self._architecture = architecture_of(fields, self._title)
        for key, entry in self._entries.items():
            if not _can_be_decoded(entry.kind):
                raise UnsupportedError(
                    f"{quoted(key)} in {self._title} is {entry.kind}, which the gguf package cannot decode: "
                    "choose a file of other types, such as a Q4_K_M one"
                )
        self.config = config_of(self._architecture, fields, self._entries, self._title)
        self.generation_config = generation_config_of(fields, self._title, self.config)
        for key in self._architecture.rope_tensors:  # which are in the config by now
            self._entries.pop(key, None)

    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        parts, layers = self._parts(model), dict[str, tuple[Stored, ...]]()
        tensors = {
            name: Computed(partial(torch.zeros, model.get_parameter(name).shape))
            for name in self._omitted_biases(model)
        }
        kept, stored = self._kept(model, parts), cache(self._stored)
        # The largest first, while the card has room for their blocks beside them.
        for path, keys in sorted(
            kept.items(), key=lambda each: -sum(prod(self._entries[key].stored_shape) for key in each[1])
        ):
            layers[path] = tuple(map(stored, keys))
        plain = {
            name: each
            for name, each in parts.items()
            if each.shapes.keys().isdisjoint(kept.get(name.rpartition(".")[0], ()))
        }
        tensors |= {name: Computed(partial(self._joined, each, dtype)) for name, each in plain.items()}
        self._warn_of_widening([key for each in plain.values() for key in each.shapes], dtype)
        return Contents(tensors, layers)

    def quantized_layers(self, model: Any) -> dict[str, list[str]]:
        """Returns the scale mode of each weight of the modules that keep their blocks."""
        kept = self._kept(model, self._parts(model))
        return {path: [_KEPT[self._entries[key].kind] for key in keys] for path, keys in kept.items()}

    def _kept(self, model: Any, parts: Mapping[str, Parts]) -> dict[str, list[str]]:
        """Returns the file's names for the weights of each module that keeps its blocks."""
        kept = {}
        for path, module in model.named_modules(remove_duplicate=False):
            keys = [
                key
                for name in weight_names(module)
                if f"{path}.{name}" in parts
                for key in parts[f"{path}.{name}"].shapes
            ]
            others = [key for key in keys if self._entries[key].kind not in _KEPT]
            if (
                keys
                and not others
                and (
                    is_experts(module) or (is_replaceable(module) and len(self._entries[keys[0]].shape) == 2)
                )
            ):
                kept[path] = keys
            elif is_experts(module) and any(self._entries[key].kind not in _FLOATS for key in keys):
                raise UnsupportedError(
                    f"{others[0]!r} of {self._title} is {self._entries[others[0]].kind}, and experts are "
                    f"never widened: choose a file whose experts are all in {', '.join(_KEPT)}"
                )
        return kept

    def _parts(self, model: Any) -> dict[str, Parts]:
        """Checks that the file matches the model, and returns the parts of each of the model's tensors."""
        absent = {*tied_weights(model), *self._omitted_biases(model)}
        parts = {
            name: parts_for(model, name, self._architecture.key_of(name), self._entries)
            for name in model.state_dict()
            if name not in absent
        }
        wanted = {key: (name, shape) for name, each in parts.items() for key, shape in each.shapes.items()}
        if stray := sorted(self._entries.keys() - wanted.keys()):
            raise UnsupportedError(
                f"{type(model).__name__} has no place for {listed(stray)} of {self._title}"
            )
        if missing := {key: name for key, (name, _) in wanted.items() if key not in self._entries}:
            raise InputError(
                f"{self._title} lacks {listed(list(dict.fromkeys(missing.values())))}, "
                f"or by GGUF's names {listed(list(missing))}"
            )
        for key, (name, shape) in wanted.items():
            if (found := self._entries[key].shape) != shape and not (
                len(shape) == 1 and found == (1, *shape)
            ):
                raise InputError(
                    f"in {self._title}, the metadata gives another shape to {name!r}: "
                    f"{name.rpartition('.')[0]} takes {shape}, and {key!r} is {found}"
                )
        for tied, source in tied_weights(model).items():
            if all(self._entries[key].kind in _KEPT for key in parts[source].shapes):
                parts[tied] = parts[source]
        return parts

    def _omitted_biases(self, model: Any) -> list[str]:
        """Returns the biases that the file lacks in every layer, though a shared setting gives them."""
        optional = {each for modules in self._architecture.optional_biases.values() for each in modules}
        omitted = optional - {key.split(".")[-2] for key in self._entries if key.endswith(".bias")}
        biases = (name for name in model.state_dict() if name.endswith(".bias"))
        return [name for name in biases if self._architecture.key_of(name).split(".")[-2] in omitted]

    def _stored(self, key: str) -> Stored:
        entry = self._entries[key]
        spec = SPEC_OF_SCALE_MODE[_KEPT[entry.kind]]

        def matrix(rows: Callable[[], NDArray[Any]]) -> StoredWeight:
            def read(device: torch.device) -> Sequence[Any]:
                blocks = (
                    torch.from_numpy(rows())
                    .to(device)
                    .view(entry.shape[-2], entry.shape[-1] // spec.block, -1)
                )
                return [blocks] if entry.kind in _GGML else _CONVERTED[entry.kind](blocks)

            return StoredWeight(spec.name, (key,) * len(FORMATS[spec.name].stored), read)

        if len(entry.shape) == 2:
            return matrix(lambda: self._in_order(key, self._read(key)))
        return StoredStack(spec.name, lambda: (matrix(each.view) for each in self._read(key)))

    def _joined(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return parts.join(*(self._values(key, dtype).reshape(shape) for key, shape in parts.shapes.items()))

    def _values(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        import gguf

        with numpy.errstate(invalid="ignore"):  # an infinite scale is named below
            decoded = gguf.dequantize(self._read(key), gguf.GGMLQuantizationType[self._entries[key].kind])
        values = torch.from_numpy(self._in_order(key, decoded))
        if not isfinite(largest := float(torch.stack(values.aminmax()).abs().max())):
            raise InputError(f"{key!r} of {self._title} is damaged: it has values that are not finite")
        if largest > torch.finfo(dtype).max:
            raise UnsupportedError(f"{key!r} of {self._title} reaches {largest:.3g}, which overflows {dtype}")
        if key.endswith("norm.weight"):
            values -= self._architecture.norm_offset
        return values

    def _read(self, key: str) -> NDArray[Any]:
        import gguf

        stored, kind = self._entries[key].read(), self._entries[key].kind
        if kind in _SCALE_AT:
            blocks = stored.reshape(-1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1])
            scales = blocks[:, _SCALE_AT[kind] :][:, :2].view(numpy.float16)
            # One scale settles it for nearly every tensor. A matrix that really is zero repeats one block.
            if not scales[0] and not scales.any() and (blocks != blocks[0]).any():
                raise InputError(f"{key!r} of {self._title} is damaged: all its scales are zero")
        return stored

    def _in_order(self, key: str, rows: NDArray[Any]) -> NDArray[Any]:
        """Puts rows of values or of blocks in transformers' order."""
        if not (self._architecture.interleaves_qk and key.split(".")[-2] in ("attn_q", "attn_k")):
            return rows
        pairs = rows.reshape(-1, self.config.head_dim // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _warn_of_widening(self, keys: list[str], dtype: torch.dtype) -> None:
        if widened := [self._entries[key] for key in keys if self._entries[key].kind not in _FLOATS]:
            before = sum(prod(each.stored_shape) for each in widened)
            count = sum(prod(each.shape) for each in widened)
            warn_of_widening(Counter(each.kind for each in widened), self._title, dtype, before, count)


@cache
def _can_be_decoded(kind: str) -> bool:
    import gguf

    try:
        known = gguf.GGMLQuantizationType[kind]
        gguf.dequantize(numpy.zeros((1, gguf.GGML_QUANT_SIZES[known][1]), numpy.uint8), known)
    except (KeyError, NotImplementedError):
        return False
    return True


def _as_int4(blocks: torch.Tensor) -> Sequence[Any]:
    """Returns int4's standard tensors for Q4_0's blocks, which are fp16 `d` and 32 nibbles."""
    parts = row_ranges(len(blocks), 32 * blocks.shape[1])
    words = torch.cat([packed_words(nibbles_in(blocks[rows, :, 2:]).flatten(1)) for rows in parts])
    return Groups.of(words, halves_in(blocks[..., :2])[..., 0], None, None)


def _as_mxfp4(blocks: torch.Tensor) -> Sequence[Any]:
    """Returns MXFP4's standard tensors for its blocks, which are an exponent and 32 nibbles."""
    return joined_fields(nibbles_in(blocks[..., 1:]).unflatten(-1, (-1, 2)), 4).flatten(1), blocks[..., 0]


_CONVERTED = {"Q4_0": _as_int4, "MXFP4": _as_mxfp4}


def parts_of(name: str) -> list[str]:
    if not (part := PART.search(name)):
        return [name]
    return [PART.sub(f"-{number:05}-of-{part[1]}", name) for number in range(1, max(int(part[1]), 1) + 1)]
