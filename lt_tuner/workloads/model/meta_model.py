"""Builds a transformers model from its config alone, with no weights and no code from elsewhere."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from lt_tuner.adapters.huggingface import QUANT_METHOD, from_config
from lt_tuner.checkpoints.json_files import parse_json
from lt_tuner.checkpoints.safetensors.scheme import Scheme
from lt_tuner.checkpoints.safetensors.schemes import schemes_in
from lt_tuner.errors import InputError, UnsupportedError, first_line, quoted
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.text import TextFile

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")

Formats = Callable[[str, bool], Scheme | None]  # as `Schemes.of` is


class MetaModel(NamedTuple):
    model: Any
    dtype: object  # as its config names it, if it does
    formats: Formats | None  # if it is quantised


def build_model(source: str, findings: Findings) -> MetaModel:
    path = Path(source).expanduser()
    is_gguf = path.suffix.lower() == ".gguf"
    local = None if is_gguf else _local_config(source)
    with quiet():
        try:
            import transformers  # noqa: F401
        except ImportError as error:
            raise InputError(
                f"--model needs transformers ({first_line(error)}): pip install 'lt-tuner[transformers]'"
            ) from None
        try:
            return _from_gguf(path, findings) if is_gguf else _from_config(source, local, findings)
        except UnsupportedError as error:
            raise InputError(str(error)) from None


def _from_config(source: str, local: dict[str, Any] | None, findings: Findings) -> MetaModel:
    from transformers import CONFIG_MAPPING

    from lt_tuner.checkpoints.configs import blaming, checked, config_class, named_class

    values = _hub_config(source) if local is None else local
    model_type, names = values.get("model_type"), values.get("architectures")
    is_unknown = str(model_type) not in CONFIG_MAPPING and isinstance(names, list)
    if is_unknown and (named := named_class(values["architectures"])) and named.config_class:
        unknown = f"transformers has no model type {quoted(model_type)}"
        findings.note(f"{unknown}, so this is its own {named.__name__}")
        values["model_type"] = named.config_class.model_type
    with blaming(f"transformers cannot build {findings.name}"):
        config = config_class(values, source).from_dict(checked(values, source))
    settings = _quantization(values, source, local is not None)
    read = cache(lambda: _formats_in(settings))  # only if they are needed
    formats = (lambda name, is_head: read()(name, is_head)) if settings else None
    return MetaModel(_built(config, findings), _nested(values, "dtype", "torch_dtype"), formats)


def _formats_in(settings: Any) -> Formats:
    if not isinstance(settings, dict):
        raise InputError(f"the model's quantisation settings make no sense: they are {quoted(settings)}")
    if settings.get("quant_method") == QUANT_METHOD:
        raise InputError(
            "the model was saved by lt-tuner, and its config names no format: pass --op, or use autotune"
        )
    return schemes_in(settings, "the model's quantisation settings").of


def _from_gguf(path: Path, findings: Findings) -> MetaModel:
    from lt_tuner.checkpoints.gguf.checkpoint import GgufCheckpoint
    from lt_tuner.checkpoints.source import Source

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    checkpoint = GgufCheckpoint(Source(str(path.parent)), path.name)
    kept = checkpoint.quantized_layers(model := _built(checkpoint.config, findings))
    formats = {name: Scheme.of_mode(*modes) for name, modes in kept.items()}
    return MetaModel(model, None, lambda name, _: formats.get(name.removesuffix(".0.gate_proj")))


def _built(config: Any, findings: Findings) -> Any:
    import torch
    from transformers import MODEL_MAPPING

    from lt_tuner.checkpoints.configs import blaming, model_class
    from lt_tuner.checkpoints.no_fetching import no_hub_kernels

    with blaming(f"transformers cannot build {findings.name}"), torch.device("meta"), no_hub_kernels():
        kind, names = model_class(config, findings.name, MODEL_MAPPING), config.architectures
        if names and kind.__name__ not in names:
            findings.note(f"transformers has no {str(names[0])[:60]}, so this is a {kind.__name__}")
        return from_config(kind, config).eval()


def _nested(values: dict[str, Any], *keys: str) -> Any:
    """Returns the config's own value, or else its text model's, or else that of another of its parts."""
    parts = (values.get("text_config"), *(value for key, value in values.items() if "config" in key))
    own = (values.get(key) for key in keys)
    inner = (_nested(part, *keys) for part in parts if isinstance(part, dict) and "quant_method" not in part)
    return next(filter(None, chain(own, inner)), None)


def _quantization(values: dict[str, Any], source: str, is_local: bool) -> Any:
    from lt_tuner.checkpoints.safetensors.checkpoint import with_own_file
    from lt_tuner.checkpoints.source import Source

    settings, path = _nested(values, "quantization_config"), Path(source).expanduser()
    if is_local and not path.is_dir():
        if path.name != "config.json":
            return settings
        path = path.parent
    return with_own_file(settings, Source(str(path) if is_local else source).find)[0]


def _local_config(source: str) -> dict[str, Any] | None:
    """Reads a local config, and returns None for what can only be a name on the Hub."""
    path = Path(source).expanduser()
    try:
        if _HUB_NAME.fullmatch(source) and not path.exists():
            return None
        return _read_json(path / "config.json" if path.is_dir() else path)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None


def _read_json(path: Path) -> dict[str, Any]:
    file = TextFile(path)
    return parse_json(file.whole(file.blocks()), path)


def _hub_config(name: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:  # the hub's client has errors of many kinds
        raise InputError(
            f"{name} is no file or folder, and the hub gave no config: {first_line(error)}"
        ) from None


@contextmanager
def quiet() -> Iterator[None]:
    """Silences transformers' advice on running the model, and keeps stdout free for JSON."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
