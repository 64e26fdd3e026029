"""Builds a transformers model from its config alone, with no weights and no code from elsewhere."""

import json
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

from lt_tuner.errors import InputError, UnsupportedError, first_line, quoted
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.model.quantization import GGUF, Format, Formats, formats_in
from lt_tuner.workloads.text import TextFile

MAX_LAYERS = 1024

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_DEPTH = re.compile(r"(.*_)?(layers?|blocks|depth)")
# These can name kernels or weights for transformers to fetch, and change no layer's size.
_FETCHING = re.compile(r"_?(attn|experts)_implementation(_internal)?|use_pretrained_backbone")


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
            import transformers
        except ImportError as error:
            raise InputError(
                f"--model needs transformers ({first_line(error)}): pip install 'lt-tuner[transformers]'"
            ) from None
        if is_gguf:
            return _from_gguf(path, findings)
        values = _tamed(source, _hub_config(source) if local is None else local)
        dtype, settings = _nested(values, "dtype", "torch_dtype"), _nested(values, "quantization_config")
        settings = settings or _modelopt_settings(source, is_local=local is not None)
        kind = _config_class(source, values, transformers, findings)
        return MetaModel(
            _built(lambda: kind.from_dict(values), findings),
            dtype,
            _formats(source, settings) if settings else None,
        )


def _built(config: Callable[[], Any], findings: Findings) -> Any:
    import torch

    from lt_tuner.checkpoints.no_fetching import no_hub_kernels

    try:
        with torch.device("meta"), no_hub_kernels():
            made = config()
            return _architecture(made, findings)._from_config(made, attn_implementation="eager").eval()
    except InputError:
        raise
    except Exception as error:  # each model checks its config in its own way
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"transformers cannot build {findings.name}: {cause}") from None


def _from_gguf(path: Path, findings: Findings) -> MetaModel:
    """As `load` would make it."""
    from lt_tuner.checkpoints.gguf_checkpoint import GgufCheckpoint
    from lt_tuner.checkpoints.source import Source

    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        checkpoint = GgufCheckpoint(Source(str(path.parent)), path.name)
        _tamed(findings.name, checkpoint.config.to_dict())
        kinds = checkpoint.quantised_layers(model := _built(lambda: checkpoint.config, findings))
    except UnsupportedError as error:
        raise InputError(str(error)) from None
    return MetaModel(model, None, lambda name, _: GGUF.get(kinds.get(name, "")))


def _nested(values: dict[str, Any], *keys: str) -> Any:
    """The config's own value, or else its text model's, or else that of another of its parts."""
    parts = (values.get("text_config"), *(value for key, value in values.items() if "config" in key))
    own = (values.get(key) for key in keys)
    inner = (_nested(part, *keys) for part in parts if isinstance(part, dict) and "quant_method" not in part)
    return next(filter(None, chain(own, inner)), None)


def _modelopt_settings(source: str, is_local: bool) -> dict[str, Any] | None:
    from lt_tuner.checkpoints.safetensors_checkpoint import MODELOPT_SETTINGS
    from lt_tuner.checkpoints.source import Source

    path = Path(source).expanduser()
    if not is_local:
        file = Source(source).find(MODELOPT_SETTINGS)
    elif path.is_dir() or path.name == "config.json":
        file = (path if path.is_dir() else path.parent) / MODELOPT_SETTINGS
    else:
        return None
    return _read_json(file) if file and file.exists() else None


def _formats(source: str, settings: Any) -> Formats:
    read = cache(lambda: formats_in(settings))  # only if they are needed

    def format_of(name: str, is_head: bool) -> Format | None:
        try:
            return read()(name, is_head)
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise InputError(
                f"{source} has quantisation settings that make no sense: {first_line(error)}"
            ) from None

    return format_of


def _local_config(source: str) -> dict[str, Any] | None:
    """None for what can only be a name on the hub."""
    path = Path(source).expanduser()
    try:
        if _HUB_NAME.fullmatch(source) and not path.exists():
            return None
        return _read_json(path / "config.json" if path.is_dir() else path)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None


def _read_json(path: Path) -> dict[str, Any]:
    file = TextFile(path)
    content = file.whole(file.blocks())
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}") from None
    return values if isinstance(values, dict) else {}


def _hub_config(name: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:  # the hub's client has errors of many kinds
        raise InputError(
            f"{name} is no file or folder, and the hub gave no config: {first_line(error)}"
        ) from None


def _config_class(source: str, values: dict[str, Any], transformers: Any, findings: Findings) -> Any:
    from lt_tuner.checkpoints.base import named_class

    model_type, names = values.get("model_type"), values.get("architectures")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if (named := named_class(names if isinstance(names, list) else [])) and named.config_class:
        findings.note(
            f"transformers has no model type {quoted(model_type)}, so this is its own {named.__name__}"
        )
        values["model_type"] = named.config_class.model_type
        return named.config_class
    if "auto_map" in values:
        raise _needs_remote_code(source)
    if model_type is None:
        raise InputError(f"{source} is no transformers config: it has no model_type")
    raise InputError(
        f"{source} has model type {quoted(model_type)}, which this version of transformers does not know"
    )


def _needs_remote_code(source: str) -> InputError:
    return InputError(f"{source} needs remote code, which is never run: read a trace or a log of the model")


def _tamed(source: str, values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if _DEPTH.fullmatch(str(key)) and isinstance(value, int) and value > MAX_LAYERS:
            raise InputError(f"{source} has {key} {value:,}, more than the limit of {MAX_LAYERS:,}")
    return {
        key: _tamed(source, value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not _FETCHING.fullmatch(str(key))
    }


def _architecture(config: Any, findings: Findings) -> Any:
    """The class that the config names, or else its type's language model, or else its bare model."""
    import transformers

    from lt_tuner.checkpoints.base import named_class

    names = config.architectures or []
    if found := named_class(names):
        return found
    if names and getattr(config, "auto_map", None):
        raise _needs_remote_code(findings.name)
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            classes: Any = mapping[type(config)]
            found = classes[0] if isinstance(classes, tuple | list) else classes
            if names:
                findings.note(f"transformers has no {str(names[0])[:60]}, so this is a {found.__name__}")
            return found
    raise InputError(f"{findings.name} names no architecture that transformers has")


@contextmanager
def quiet() -> Iterator[None]:
    """Advice on running the model is beside the point, and stdout may be wanted for JSON."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
