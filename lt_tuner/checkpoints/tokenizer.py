"""Finds a checkpoint's tokeniser and chat template, which transformers then builds."""

import tempfile
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import transformers

from lt_tuner.checkpoints.configs import blaming, model_config
from lt_tuner.checkpoints.gguf.checkpoint import parts_of
from lt_tuner.checkpoints.gguf.file import read_header
from lt_tuner.checkpoints.json_files import read_json
from lt_tuner.checkpoints.source import Origin, Source
from lt_tuner.errors import InputError

ORIGIN = "_lt_tuner_origin"  # the attribute in which a loaded model has its `Origin`, as a plain tuple
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "spiece.model",
    "vocab.txt",
    "tekken.json",
)
# llama.cpp starts these kinds of vocabulary with BOS, unless the file says otherwise.
_WITH_BOS = ("llama", "llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")

_of_models: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def tokenizer_of(model: Any) -> Any:
    """Returns the tokeniser of the checkpoint that the model came from."""
    if model not in _of_models:
        origin = Origin(*getattr(model, ORIGIN, None) or (model.name_or_path, None, None))
        if not origin.name:
            raise InputError("this model came from no checkpoint, so pass tokenizer=")
        _of_models[model] = read_tokenizer(origin)
    return _of_models[model]


def read_tokenizer(origin: Origin) -> Any:
    source = Source(origin.name, origin.revision)
    if origin.gguf_file:
        return _in_gguf(source.fetch(parts_of(origin.gguf_file)[0]))
    # Without one, transformers makes a tokeniser of no words.
    if not any(map(source.find, _VOCABULARIES)):
        raise InputError(f"{origin.name} has no tokeniser, such as a {_VOCABULARIES[0]}")
    file = source.fetch("config.json")
    config = model_config(read_json(file), str(file))
    with blaming(f"transformers cannot read the tokeniser of {origin.name}"):
        return transformers.AutoTokenizer.from_pretrained(
            origin.name, revision=origin.revision, config=config, trust_remote_code=False
        )


def _in_gguf(file: Path) -> Any:
    fields = read_header(file).fields
    if "tokenizer.ggml.tokens" not in fields:
        raise InputError(f"{file} has no tokeniser")
    # Alone in a folder, since another model's tokenizer.json beside it would win.
    with (
        blaming(f"transformers cannot read the tokeniser of {file}"),
        tempfile.TemporaryDirectory() as folder,
    ):
        Path(folder, file.name).symlink_to(file.resolve())
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, gguf_file=file.name)
        is_usual = any(fields.get(f"tokenizer.ggml.{key}") in _WITH_BOS for key in ("model", "pre"))
        tokenizer.add_bos_token = bool(
            tokenizer.bos_token and fields.get("tokenizer.ggml.add_bos_token", is_usual)
        )
    return tokenizer
