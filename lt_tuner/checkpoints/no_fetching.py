"""Closes the ways by which transformers would fetch kernels or configs while it builds a model."""

import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from transformers.utils.import_utils import is_kernels_available

from lt_tuner.adapters.huggingface import GET_KERNEL
from lt_tuner.errors import UnsupportedError, quoted

_IMPLEMENTATION = re.compile(r"_?(attn|experts)_implementation(_internal)?")
# Any other is a kernel on the Hub, or falls back on one.
_IN_TORCH = ("eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
# MRA's attention is zero without its kernel, and SAM 3 fetches one while it runs.
_NEED_KERNELS = ("mra", "sam3_video")
_PATCHING = threading.RLock()


def would_fetch(key: str, value: Any) -> bool:
    """Whether a config's entry names something on the Hub that the model can do without."""
    is_kernel = _IMPLEMENTATION.fullmatch(key) and value not in _IN_TORCH
    return bool(is_kernel) or key in ("configuration_files", "use_pretrained_backbone")


def check_self_contained(values: dict[str, Any], title: str) -> None:
    """Refuses a config whose model cannot run without the Hub."""
    for key, value in values.items():
        is_from_timm = key in ("architecture", "backbone") and re.match("hf[-_]hub:", str(value))
        if is_from_timm or (key == "model_type" and value in _NEED_KERNELS):
            raise UnsupportedError(
                f"{title} has {key} {quoted(value)}, which needs code or files from the Hub"
            )
        if isinstance(value, dict):
            check_self_contained(value, title)


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Makes every request for a kernel from the Hub fail, after which most models do without it.

    Whatever `use_kernels` says, GPT-Neo asks for one when it is imported, and RWKV when it is built.
    """

    def refuse(name: object, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"the model needs {quoted(name)} from the Hub, and load fetches no kernel")

    with _PATCHING, ExitStack() as patches:
        patches.enter_context(patch(GET_KERNEL, refuse))
        if is_kernels_available():
            patches.enter_context(patch("kernels.get_kernel", refuse))
        yield


@contextmanager
def offline(title: str) -> Iterator[None]:
    """Keeps a config's class from looking up a backbone that it names by a repository."""
    try:
        with _PATCHING, patch.object(constants, "HF_HUB_OFFLINE", True):
            yield
    except OfflineModeIsEnabled:
        raise UnsupportedError(
            f"{title} names a part, such as a backbone, whose config is on the Hub"
        ) from None
