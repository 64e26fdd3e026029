"""A GGUF file, or all the parts of one, under transformers' names."""

import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import AutoConfig
from transformers import modeling_gguf_pytorch_utils as conversions
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from lt_tuner.errors import InputError, LtTunerWarning, UnsupportedError, first_line
from lt_tuner.formats.gguf_file import Entry, Header, read_header
from lt_tuner.integrations.checkpoints.base import Contents, ReadLayer, is_plain_linear
from lt_tuner.integrations.checkpoints.source import Source
from lt_tuner.integrations.layers.base import QuantizedLinear
from lt_tuner.integrations.layers.linear import Q4KLinear, Q6KLinear
from lt_tuner.integrations.layers.survey import conv1d, listed

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")

_KEPT: dict[str, type[Q4KLinear | Q6KLinear]] = {"Q4_K": Q4KLinear, "Q6_K": Q6KLinear}
_FLOATS = ("F32", "F16", "BF16")
_KINDS = (*_KEPT, "Q5_K", "Q5_0", "Q5_1", "Q8_0", *_FLOATS)  # all that llama.cpp puts in a Q4_K_M file
_ROPE_FACTORS = "rope_freqs.weight"


@dataclass(frozen=True)
class _Unread:
    read: Callable[[], NDArray[Any]]

    def __getitem__(self, everything: object) -> torch.Tensor:
        return torch.from_numpy(numpy.ascontiguousarray(self.read()))


class GgufCheckpoint:
    generation_config = None

    def __init__(self, source: Source, name: str) -> None:
        self.files = [source.fetch(each) for each in _parts(name)]
        self._title, headers = self.files[0].name, list(map(read_header, self.files))
        self._entries = {key: entry for header in headers for key, entry in header.tensors.items()}
        fields = headers[0].fields
        if (count := fields.get("split.tensors.count", len(self._entries))) != len(self._entries):
            raise InputError(
                f"{self._title} is part of a model of {count} tensors, and {len(self._entries)} were found: "
                "its parts must be named as in model-00001-of-00003.gguf"
            )
        for key, entry in self._entries.items():
            self._check(key, entry)
        self.config = self._config(headers[0])
        processor = conversions.TENSOR_PROCESSORS.get(
            fields["general.architecture"], conversions.TensorProcessor
        )
        self._processor = processor(config=self.config.to_dict())

    def contents(self, model: Any, dtype: torch.dtype) -> Contents:
        keys = self._keys(model)
        tensors, layers, readers = {}, {}, dict[str, ReadLayer]()
        # The largest first, while the card has room for their blocks beside them.
        for name, key in sorted(keys.items(), key=lambda each: -prod(self._entries[each[1]].stored_shape)):
            if self._keeps_blocks(model, name, key):
                module = model.get_submodule(path := name.rpartition(".")[0])
                layers[path] = readers.setdefault(
                    key, partial(self._layer, key, isinstance(module, conv1d()))
                )
            else:
                tensors[name] = _Unread(partial(self._values, key))
        self._warn_of_widening([keys[name] for name in tensors], dtype)
        return Contents(tensors, layers)

    def quantised_layers(self, model: Any) -> dict[str, str]:
        """The type of each module that keeps its blocks."""
        kept = {name: key for name, key in self._keys(model).items() if self._keeps_blocks(model, name, key)}
        return {name.rpartition(".")[0]: self._entries[key].kind for name, key in kept.items()}

    def _keeps_blocks(self, model: Any, name: str, key: str) -> bool:
        path, _, member = name.rpartition(".")
        module = model.get_submodule(path)
        can_hold_them = member == "weight" and (is_plain_linear(module) or type(module) is nn.Embedding)
        return can_hold_them and self._entries[key].kind in _KEPT

    def _keys(self, model: Any) -> dict[str, str]:
        """The file's name for each of the model's tensors."""
        try:
            names = conversions.get_gguf_hf_weights_map(model, self._processor)
        except NotImplementedError:
            raise UnsupportedError(
                f"the gguf package has no tensor names for {self.config.model_type}"
            ) from None
        if unknown := [key for key in self._entries if key not in names]:
            raise UnsupportedError(
                f"{type(model).__name__} has no place for {listed(unknown)} of {self._title}"
            )
        keys = {names[key]: key for key in self._entries}
        for tied, source in model.all_tied_weights_keys.items():
            if source in keys and self._entries[keys[source]].kind in _KEPT:
                keys.setdefault(tied, keys[source])
        return keys

    def _check(self, key: str, entry: Entry) -> None:
        if entry.kind not in _KINDS:
            raise UnsupportedError(
                f"{key!r} in {self._title} is {entry.kind}. lt-tuner reads {', '.join(_KINDS)}: "
                "choose a Q4_K_M or Q6_K file"
            )
        if "_exps." in key:
            raise UnsupportedError(
                f"{self._title} is a mixture of experts ({key!r}), and only FP8 experts can be loaded"
            )

    def _config(self, header: Header) -> Any:
        """From an outline of all the parts, since transformers takes many seconds over a tokeniser."""
        fields = header.fields
        try:
            with tempfile.TemporaryDirectory() as folder:
                header._replace(tensors=self._entries).write_outline(outline := Path(folder, "outline.gguf"))
                settings = conversions.load_gguf_checkpoint(outline)["config"]
            config = AutoConfig.for_model(
                **{**settings, "vocab_size": self._entries["token_embd.weight"].shape[0]}
            )
        except Exception as error:  # the configs' validators have classes of their own
            raise UnsupportedError(
                f"transformers finds no model in {self._title}: {type(error).__name__}: {first_line(error)}"
            ) from None
        if factors := self._entries.pop(_ROPE_FACTORS, None):
            _scale_rope(config, torch.from_numpy(factors.read()).float(), self.files[0])
        scaling = fields.get(f"{fields['general.architecture']}.rope.scaling.type", "none")
        if scaling != "none" and repr(scaling) not in repr(getattr(config, "rope_parameters", None)):
            message = f"transformers ignores the {scaling!r} RoPE scaling of {self._title}"
            warnings.warn(message, LtTunerWarning, stacklevel=5)
        return config

    def _layer(self, key: str, is_transposed: bool, device: torch.device) -> QuantizedLinear:
        """transformers reorders some matrices' rows. Here it reorders their numbers, and blocks follow."""
        entry = self._entries[key]
        numbers = numpy.arange(entry.shape[0], dtype=numpy.int32)[:, None]
        moved = self._converted(key, numpy.broadcast_to(numbers, entry.shape))
        blocks = entry.read()[moved[0] if is_transposed else moved[:, 0]]
        return _KEPT[entry.kind](torch.from_numpy(blocks).to(device))

    def _values(self, key: str) -> NDArray[Any]:
        import gguf

        entry = self._entries[key]
        return self._converted(key, gguf.dequantize(entry.read(), gguf.GGMLQuantizationType[entry.kind]))

    def _converted(self, key: str, values: NDArray[Any]) -> NDArray[Any]:
        aside: dict[str, Any] = {"tensors": {}}  # where GPT-2's head is put, unchanged
        try:
            converted: NDArray[Any] = self._processor.process(values, key, parsed_parameters=aside).weights
        except ValueError:
            raise InputError(
                f"{key!r} of {self._title} is {values.shape}, which does not suit the model"
            ) from None
        return converted

    def _warn_of_widening(self, keys: list[str], dtype: torch.dtype) -> None:
        by_kind = defaultdict[str, list[Entry]](list)
        for entry in map(self._entries.__getitem__, keys):
            if entry.kind not in _FLOATS:
                by_kind[entry.kind].append(entry)
        if widened := [entry for entries in by_kind.values() for entry in entries]:
            counts = " and ".join(f"{len(entries)} {kind}" for kind, entries in sorted(by_kind.items()))
            before = sum(prod(each.stored_shape) for each in widened)
            after = sum(prod(each.shape) for each in widened) * dtype.itemsize
            warnings.warn(
                f"{counts} tensors of {self._title} are widened to {dtype}, so that each step reads "
                f"{after / 1e6:,.1f} MB of them where the file has {before / 1e6:,.1f} MB",
                LtTunerWarning,
                stacklevel=5,
            )


def _parts(name: str) -> list[str]:
    if not (part := PART.search(name)):
        return [name]
    return [PART.sub(f"-{number:05}-of-{part[1]}", name) for number in range(1, max(int(part[1]), 1) + 1)]


def _scale_rope(config: Any, factors: torch.Tensor, file: Path) -> None:
    """llama.cpp stores Llama 3.1's scaling as a divisor of each frequency, which transformers ignores."""
    plain = dict(getattr(config, "rope_parameters", None) or {})

    def frequencies(factor: float) -> torch.Tensor:
        bounds = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
        config.rope_parameters = {**plain, "rope_type": "llama3", "factor": factor, **bounds}
        return ROPE_INIT_FUNCTIONS["llama3"](config)[0]

    found = frequencies(1.0) / frequencies(float(factors.max())) if "rope_theta" in plain else None
    if found is None or found.shape != factors.shape or not torch.allclose(found, factors, rtol=1e-4):
        raise UnsupportedError(
            f"{_ROPE_FACTORS} of {file.name} is not Llama 3's scaling, and no other is known"
        )
