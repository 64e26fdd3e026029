"""Finds a checkpoint's tokeniser and chat template."""

from typing import Any
from weakref import WeakKeyDictionary

import transformers

from lt_tuner.checkpoints.configs import blaming, model_config
from lt_tuner.checkpoints.gguf.checkpoint import parts_of
from lt_tuner.checkpoints.gguf.file import read_header
from lt_tuner.checkpoints.gguf.vocabulary import tokenizer_in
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
        file = source.fetch(parts_of(origin.gguf_file)[0])
        with blaming(f"the tokeniser of {file} is damaged"):
            return tokenizer_in(read_header(file).fields, str(file))
    # Without one, transformers makes a tokeniser of no words.
    if not any(map(source.find, _VOCABULARIES)):
        raise InputError(f"{origin.name} has no tokeniser, such as a {_VOCABULARIES[0]}")
    file = source.fetch("config.json")
    config = model_config(read_json(file), str(file))
    with blaming(f"transformers cannot read the tokeniser of {origin.name}"):
        return transformers.AutoTokenizer.from_pretrained(
            origin.name, revision=origin.revision, config=config, trust_remote_code=False
        )
