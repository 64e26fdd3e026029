"""Which of a checkpoint's layers are quantised, and how, by its settings alone."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from lt_tuner.errors import quoted


class Format(NamedTuple):
    name: str
    op: str | None = None  # None if no operation of ours multiplies it
    scale_mode: str | None = None


# (a layer's name, whether it is the head) -> its format, or None if it is not quantised.
Formats = Callable[[str, bool], Format | None]

NVFP4 = Format("NVFP4", "nvfp4_linear")
GGUF = {"Q4_K": Format("Q4_K", "q4k_linear"), "Q6_K": Format("Q6_K", "q6k_linear")}
_FP8 = {mode: Format("FP8", "fp8_linear", mode) for mode in ("tensor", "row", "128x128")}
_MODELOPT = {
    **dict.fromkeys(("FP8", "W8A16_FP8"), _FP8["tensor"]),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), _FP8["128x128"]),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), NVFP4),
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8["row"],
}


def formats_in(settings: Mapping[str, Any]) -> Formats:
    """Of a `quantization_config`, or of ModelOpt's own file."""
    method = str(settings.get("quant_method", "modelopt"))
    if method.startswith("modelopt"):
        return _modelopt(settings.get("quantization", settings))
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    found = (
        _fp8_blocks(settings.get("weight_block_size") or None) if method == "fp8" else Format(quoted(method))
    )
    lists = (
        settings.get(key) or ()
        for key in ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
    )
    is_kept = _matcher(each for patterns in lists for each in patterns)
    return lambda name, is_head: None if is_head or is_kept(name) else found


def _fp8_blocks(size: object) -> Format:
    mode = "tensor" if size is None else "128x128" if size in ([128, 128], "128x128") else ""
    return _FP8.get(mode, Format(f"FP8 in blocks of {quoted(size)}"))


def _modelopt(settings: Mapping[str, Any]) -> Formats:
    excluded = settings.get("exclude_modules", settings.get("ignore"))
    is_kept, by_layer = _matcher(excluded or ()), settings.get("quantized_layers")

    def format_of(name: str, is_head: bool) -> Format | None:
        if is_kept(name) or (is_head and excluded is None and not by_layer):
            return None
        own = (
            next((by_layer[each] for each in _owners(name) if each in by_layer), {}) if by_layer else settings
        )
        algorithm = own.get("quant_algo")
        return _MODELOPT.get(algorithm, Format(quoted(algorithm))) if algorithm else None

    return format_of


def _compressed_tensors(settings: Mapping[str, Any]) -> Formats:
    is_kept = _matcher(settings.get("ignore") or ())
    groups = [each for each in (settings.get("config_groups") or {}).values() if each.get("weights")]
    # A name or a pattern outranks a class.
    named = [(_matcher(each["targets"]), each) for each in groups]
    of_all = [each for each in groups if "Linear" in each["targets"]]

    def format_of(name: str, is_head: bool) -> Format | None:
        found = [] if is_kept(name) else [group for is_target, group in named if is_target(name)] or of_all
        return _scheme(found[0]["weights"]) if found else None

    return format_of


def _scheme(weights: Mapping[str, Any]) -> Format:
    kind, strategy = (weights.get("type", "int"), weights.get("num_bits", 8)), weights.get("strategy")
    if kind == ("float", 4) and weights.get("group_size") == 16:
        return NVFP4
    if kind == ("float", 8) and strategy != "group":
        return _FP8["row"] if strategy == "channel" else _fp8_blocks(weights.get("block_structure"))
    return Format(quoted(f"{kind[0]}{kind[1]} by {strategy}"))


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """For names, wildcards and, after "re:", regular expressions.

    One matches a layer or any module that holds it, under any prefix, which differs between file and model.
    """
    patterns = list(patterns)
    expressions = [re.compile(each[3:]) for each in patterns if each.startswith("re:")]
    wildcards = [each for each in patterns if "*" in each and not each.startswith("re:")]
    names = set(patterns)

    def matches(name: str) -> bool:
        parts = name.split(".")
        tails = [".".join(parts[start:]) for start in range(len(parts))]
        owners = [owner for tail in tails for owner in _owners(tail)]
        return (
            not names.isdisjoint(owners)
            or any(each.match(tail) for each in expressions for tail in tails)
            or any(fnmatchcase(owner, each) for each in wildcards for owner in owners)
        )

    return matches


def _owners(name: str) -> list[str]:
    """Itself first."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
