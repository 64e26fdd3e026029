"""Builds a transformers model from its config alone, with no weights and no code from elsewhere."""

import json
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from lt_tuner.errors import InputError, first_line
from lt_tuner.workloads.findings import Findings
from lt_tuner.workloads.text import TextFile

MAX_LAYERS = 1024

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
_DEPTH = re.compile(r"(.*_)?(layers?|blocks|depth)")
# These can name kernels or weights for transformers to fetch, and change no layer's size.
_FETCHING = re.compile(r"_?(attn|experts)_implementation(_internal)?|use_pretrained_backbone")


def build_model(source: str, findings: Findings) -> Any:
    local = _local_config(source)
    with _quiet():
        try:
            import torch
            import transformers
        except ImportError as error:
            raise InputError(
                f"--model needs transformers ({first_line(error)}): pip install 'lt-tuner[transformers]'"
            ) from None
        values = _hub_config(source) if local is None else local
        _check_known(source, values, transformers.CONFIG_MAPPING)
        values = _tamed(source, values)
        try:
            config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
            with torch.device("meta"):
                return _architecture(config, findings)._from_config(config, attn_implementation="eager")
        except InputError:
            raise
        except Exception as error:  # each model checks its config in its own way
            cause = " ".join(str(error).split())[:300] or type(error).__name__
            raise InputError(f"transformers cannot build {source}: {cause}") from None


def _local_config(source: str) -> dict[str, Any] | None:
    """None for what can only be a name on the hub."""
    path = Path(source).expanduser()
    try:
        if _HUB_NAME.fullmatch(source) and not path.exists():
            return None
        file = TextFile(path / "config.json" if path.is_dir() else path)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    content = file.whole(file.blocks())
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.path} is not valid JSON: {first_line(error)}") from None
    return values if isinstance(values, dict) else {}


def _hub_config(name: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    try:
        return PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:  # the hub's client has errors of many kinds
        raise InputError(
            f"{name} is no file or folder, and the hub gave no config: {first_line(error)}"
        ) from None


def _check_known(source: str, values: dict[str, Any], known: Any) -> None:
    model_type = values.get("model_type")
    if isinstance(model_type, str) and model_type in known:
        return
    if "auto_map" in values:
        raise _needs_remote_code(source)
    if model_type is None:
        raise InputError(f"{source} is no transformers config: it has no model_type")
    raise InputError(
        f"{source} has model type {model_type!r}, which this version of transformers does not know"
    )


def _needs_remote_code(source: str) -> InputError:
    return InputError(f"{source} needs remote code, which is never run: read a trace or a log of the model")


def _tamed(source: str, values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if _DEPTH.fullmatch(key) and isinstance(value, int) and value > MAX_LAYERS:
            raise InputError(f"{source} has {key} {value:,}, more than the limit of {MAX_LAYERS:,}")
    return {
        key: _tamed(source, value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not _FETCHING.fullmatch(key)
    }


def _architecture(config: Any, findings: Findings) -> Any:
    """The class that the config names, or else its type's language model, or else its bare model."""
    import transformers

    names = config.architectures or []
    for name in names:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if names and getattr(config, "auto_map", None):
        raise _needs_remote_code(findings.name)
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            classes: Any = mapping[type(config)]
            found = classes[0] if isinstance(classes, tuple | list) else classes
            if names:
                findings.note(f"transformers has no {names[0]}, so this is a {found.__name__}")
            return found
    raise InputError(f"{findings.name} names no architecture that transformers has")


@contextmanager
def _quiet() -> Iterator[None]:
    """Advice on running the model is beside the point, and stdout may be wanted for JSON."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
