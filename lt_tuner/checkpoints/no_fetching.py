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

from lt_tuner.errors import UnsupportedError, quoted

_IMPLEMENTATION = re.compile(r"_?(attn|experts)_implementation(_internal)?")
# Any other is a kernel on the Hub, or falls back on one.
_IN_TORCH = ("eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
# MRA's attention is zero without its kernel, and SAM 3 fetches one while it runs.
_NEED_KERNELS = ("mra", "sam3_video")
_PATCHING = threading.RLock()


def would_fetch(key: str, value: Any, title: str) -> bool:
    """Whether a config's entry must be dropped. It raises if the model cannot do without it."""
    is_from_timm = key in ("architecture", "backbone") and re.match("hf[-_]hub:", str(value))
    if is_from_timm or (key == "model_type" and value in _NEED_KERNELS):
        raise UnsupportedError(f"{title} has {key} {quoted(value)}, which needs code or files from the Hub")
    return key == "configuration_files" or bool(_IMPLEMENTATION.fullmatch(key) and value not in _IN_TORCH)


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Whatever `use_kernels` says, GPT-Neo asks for a kernel when it is imported, and RWKV when it is built.

    Such models do without it if that fails.
    """

    def refuse(name: object, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"the model needs {quoted(name)} from the Hub, and load fetches no kernel")

    with _PATCHING, ExitStack() as patches:
        patches.enter_context(patch("transformers.integrations.hub_kernels.get_kernel", refuse))
        if is_kernels_available():
            patches.enter_context(patch("kernels.get_kernel", refuse))
        yield


@contextmanager
def offline(title: str) -> Iterator[None]:
    """A config may name its backbone by a repository, which its class then looks up."""
    try:
        with _PATCHING, patch.object(constants, "HF_HUB_OFFLINE", True):
            yield
    except OfflineModeIsEnabled:
        raise UnsupportedError(
            f"{title} names a part, such as a backbone, whose config is on the Hub"
        ) from None
