"""A GGUF file, or all the parts of one, under transformers' names."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from math import isfinite, prod
from typing import Any

import numpy
import torch
from numpy.typing import NDArray

from lt_tuner.adapters.huggingface import conv1d, tied_weights
from lt_tuner.checkpoints.base import Computed, Contents, StoredWeight, is_replaceable, warn_of_widening
from lt_tuner.checkpoints.gguf.config import architecture_of, config_of
from lt_tuner.checkpoints.gguf.file import read_header
from lt_tuner.checkpoints.gguf.generation import generation_config_of
from lt_tuner.checkpoints.gguf.metadata import Metadata
from lt_tuner.checkpoints.source import Source
from lt_tuner.errors import InputError, UnsupportedError, quoted
from lt_tuner.formats.blocks import row_ranges
from lt_tuner.formats.ggml import GgmlFormat, halves_in, nibbles_in
from lt_tuner.formats.int4.standard import Groups, packed_words
from lt_tuner.formats.table import FORMATS
from lt_tuner.nn.survey import listed
from lt_tuner.problems.formats import SPEC_OF_SCALE_MODE

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")

_GGML = {each.spec.title: each for each in FORMATS.values() if isinstance(each, GgmlFormat)}
# The scale mode in which each type stays quantised, and the byte of a block at which its scale starts.
_KEPT = {name: each.spec.scale_modes[0] for name, each in _GGML.items()} | {"Q4_0": "q4_0"}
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
        keys, layers, weights = self._keys(model), {}, dict[str, StoredWeight]()
        tensors = {
            name: Computed(partial(torch.zeros, model.get_parameter(name).shape))
            for name in self._omitted_biases(model)
        }
        # The largest first, while the card has room for their blocks beside them.
        for name, key in sorted(keys.items(), key=lambda each: -prod(self._entries[each[1]].stored_shape)):
            if self._keeps_blocks(model, name, key):
                layers[name.rpartition(".")[0]] = (weights.setdefault(key, self._stored(key)),)
            else:
                tensors[name] = Computed(partial(self._values, key, _is_transposed(model, name), dtype))
        self._warn_of_widening([key for name, key in keys.items() if name in tensors], dtype)
        return Contents(tensors, layers)

    def quantized_layers(self, model: Any) -> dict[str, str]:
        """Returns the scale mode of each module that keeps its blocks."""
        kept = {name: key for name, key in self._keys(model).items() if self._keeps_blocks(model, name, key)}
        return {name.rpartition(".")[0]: _KEPT[self._entries[key].kind] for name, key in kept.items()}

    def _keeps_blocks(self, model: Any, name: str, key: str) -> bool:
        path, _, member = name.rpartition(".")
        is_layer = member == "weight" and is_replaceable(model.get_submodule(path))
        return is_layer and self._entries[key].kind in _KEPT

    def _keys(self, model: Any) -> dict[str, str]:
        """Checks that the file matches the model, and returns its name for each of the model's tensors."""
        absent = {*tied_weights(model), *self._omitted_biases(model)}
        keys = {name: self._architecture.key_of(name) for name in model.state_dict() if name not in absent}
        if stray := sorted(self._entries.keys() - keys.values()):
            raise UnsupportedError(
                f"{type(model).__name__} has no place for {listed(stray)} of {self._title}"
            )
        if missing := [name for name, key in keys.items() if key not in self._entries]:
            raise InputError(
                f"{self._title} lacks {listed(missing)}, or by GGUF's names "
                f"{listed([keys[name] for name in missing])}"
            )
        for name, key in keys.items():
            shape = tuple(model.get_parameter(name).shape)[:: -1 if _is_transposed(model, name) else 1]
            if shape != self._entries[key].shape:
                raise InputError(
                    f"in {self._title}, the metadata gives another shape to {name!r}: "
                    f"{name.rpartition('.')[0]} takes {shape}, and {key!r} is {self._entries[key].shape}"
                )
        for tied, source in tied_weights(model).items():
            if self._entries[keys[source]].kind in _KEPT:
                keys[tied] = keys[source]
        return keys

    def _omitted_biases(self, model: Any) -> list[str]:
        """Returns the biases that the file lacks in every layer, though a shared setting gives them."""
        optional = {each for modules in self._architecture.optional_biases.values() for each in modules}
        omitted = optional - {key.split(".")[-2] for key in self._entries if key.endswith(".bias")}
        biases = (name for name in model.state_dict() if name.endswith(".bias"))
        return [name for name in biases if self._architecture.key_of(name).split(".")[-2] in omitted]

    def _stored(self, key: str) -> StoredWeight:
        entry = self._entries[key]
        spec = SPEC_OF_SCALE_MODE[_KEPT[entry.kind]]

        def read(device: torch.device) -> Sequence[Any]:
            rows = torch.from_numpy(self._in_order(key, self._read(key))).to(device)
            blocks = rows.view(len(rows), entry.shape[1] // spec.block, -1)
            return [blocks] if entry.kind in _GGML else _as_int4(blocks)

        return StoredWeight(spec.name, (key,) * len(FORMATS[spec.name].stored), read)

    def _values(self, key: str, is_transposed: bool, dtype: torch.dtype) -> torch.Tensor:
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
        return values.T.contiguous() if is_transposed else values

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


def parts_of(name: str) -> list[str]:
    if not (part := PART.search(name)):
        return [name]
    return [PART.sub(f"-{number:05}-of-{part[1]}", name) for number in range(1, max(int(part[1]), 1) + 1)]


def _is_transposed(model: Any, name: str) -> bool:
    path, _, member = name.rpartition(".")
    return member == "weight" and isinstance(model.get_submodule(path), conv1d())
