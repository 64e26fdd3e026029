"""The operation that multiplies each of a checkpoint's layers, by its settings alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lt_tuner.checkpoints.safetensors.schemes import NVFP4, OURS, schemes_in
from lt_tuner.errors import InputError, quoted


class Format(NamedTuple):
    name: str
    op: str | None = None  # None if no operation of ours multiplies it
    scale_mode: str | None = None


# (a layer's name, whether it is the head) -> its format, or None if it is not quantised.
Formats = Callable[[str, bool], Format | None]


def formats_in(settings: Any) -> Formats:
    """Reads a `quantization_config`, or ModelOpt's own file."""
    if not isinstance(settings, dict):
        raise InputError(f"the model's quantisation settings make no sense: they are {quoted(settings)}")
    if settings.get("quant_method") == OURS:
        raise InputError(
            "the model was saved by lt-tuner, and its config names no format: pass --op, or use autotune"
        )
    schemes = schemes_in(settings, "the model's quantisation settings")

    def format_of(name: str, is_head: bool) -> Format | None:
        if (scheme := schemes.of(name, is_head)) is None:
            return None
        if scheme.scale_mode:
            return Format(
                scheme.name, "fp8_linear" if scheme.quantize_x else "w8a16_linear", scheme.scale_mode
            )
        return Format(scheme.name, "nvfp4_linear" if scheme == NVFP4 else None)

    return format_of
