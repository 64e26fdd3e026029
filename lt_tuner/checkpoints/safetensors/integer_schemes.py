"""The settings of AWQ, GPTQ, AutoRound and compressed-tensors, whose weights are packed whole numbers.

A setting that would change the result, and that `load` does not apply, gives a scheme that names it.
"""

import re
from collections.abc import Callable, Mapping
from math import gcd
from typing import Any

from lt_tuner.checkpoints.json_files import field
from lt_tuner.checkpoints.safetensors.scheme import Integers, Scheme, Schemes
from lt_tuner.errors import InputError, quoted
from lt_tuner.problems.formats import DESC_ACT

Settings = Mapping[str, Any]

_GPTQ_FORMATS = ("gptq", "gptq_v2")
_AUTO_ROUND_FORMATS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel", "auto_round:exllamav2"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}
# For each setting, the values under which it changes nothing. Null and false always do.
_HARMLESS = {
    "pack_dtype": ("int32", "torch.int32"),
    "data_type": ("int", "int_sym", "int_asym"),
    "act_bits": (16, 32),
    **dict.fromkeys(("is_marlin_format", "adapter", "rotation", "super_bits"), ()),
    **dict.fromkeys(("rotation_config", "hadamard_config", "spinquant_config"), ()),
}


def scheme(integers: Integers, is_sorted: bool = False) -> Scheme:
    """Returns the format that such weights most likely get. Only their tensors tell for sure."""
    packing, bits, size, is_symmetric = integers
    if bits not in ((4,) if packing == "awq" else (2, 4, 8)):
        return Scheme(f"integers of {bits} bits")
    if bits == 8:
        return Scheme("Q8_0", integers=integers)
    mode = f"g{max(gcd(size or 128, 128), 32)}{DESC_ACT * (is_sorted and bool(size))}"
    has_half_scales = mode == "g32" and is_symmetric and bits == 4 and packing != "compressed-tensors"
    return Scheme("int4", "q4_0" if has_half_scales else mode, integers=integers)


def of_compressed_tensors(group: Settings, title: str) -> Scheme:
    weights = group["weights"]
    bits, strategy = field(weights, "num_bits", int, title) or 8, field(weights, "strategy", str, title)
    harmless = {"format": ("pack-quantized",), "input_activations": (), "output_activations": ()}
    other = _unapplied(group, harmless) or _unapplied(weights, {"strategy": ("group", "channel")})
    size = None if strategy == "channel" else _group_size(weights, title, None)
    integers = Integers(
        "compressed-tensors", bits, size, field(weights, "symmetric", bool, title) is not False
    )
    is_sorted = field(weights, "actorder", str | bool, title) in ("group", "dynamic", True)
    return Scheme(f"int{bits} with {other}") if other else scheme(integers, is_sorted)


def _awq(settings: Settings, title: str) -> Schemes:
    own = {
        "bits": settings.get("w_bit"),
        "group_size": settings.get("q_group_size"),
        "sym": False,
        **settings,
    }
    harmless: dict[str, tuple[str, ...]] = dict.fromkeys(
        ("version", "format", "checkpoint_format"), ("gemm",)
    )
    if str(settings.get("backend")).lower() == "llm-awq":
        harmless["backend"] = ()
    found, kept = (
        _scheme_in(own, "awq", title, harmless),
        field(own, "modules_to_not_convert", list[str], title),
    )
    return Schemes(
        [found], lambda name, is_head: None if is_head or any(each in name for each in kept or ()) else found
    )


def _gptq(settings: Settings, title: str) -> Schemes:
    keys = "checkpoint_format", "format"
    formats = {each.lower() for key in keys if (each := field(settings, key, str, title))} or {"gptq"}
    if len(formats) > 1 and formats <= set(_GPTQ_FORMATS):
        raise InputError(f"{title} gives both formats, gptq and gptq_v2, whose zero points differ")
    writers = field(field(settings, "meta", dict, title) or {}, "quantizer", str | list[str], title)
    is_gptqmodel = re.search(r"gptqmodel:(?!0\.[0-8]\.)", str(writers).lower())
    packing = "gptq_v2" if "gptq_v2" in formats else "gptqmodel" if is_gptqmodel else "gptq"

    def scheme_with(override: Settings) -> Scheme:
        return _scheme_in({**settings, **override}, packing, title, dict.fromkeys(keys, _GPTQ_FORMATS))

    rules, found = field(settings, "dynamic", dict, title) or {}, scheme_with({})
    overrides = [
        (
            _compiled(re.sub(r"^[-+]:", "", key), title).match,
            None if key.startswith("-:") else scheme_with(field(rules, key, dict, title) or {}),
        )
        for key in sorted(rules, key=lambda each: not each.startswith("-:"))
    ]
    blocks = field(settings, "modules_in_block_to_quantize", list[list[str] | str], title) or ()
    ends = tuple(name for each in blocks for name in ([each] if isinstance(each, str) else each))

    def scheme_of(name: str, is_head: bool) -> Scheme | None:
        if not (settings.get("lm_head") if is_head else name.endswith(ends or "")):
            return None
        return next((own for matches, own in overrides if matches(name)), found)

    return Schemes([found, *(each for _, each in overrides if each)], scheme_of)


def _auto_round(settings: Settings, title: str) -> Schemes:
    key = "packing_format" if settings.get("packing_format") else "backend"  # as older versions call it
    packing = _AUTO_ROUND_FORMATS.get(field(settings, key, str, title) or "auto", "gptq")

    def scheme_with(override: Settings) -> Scheme | None:
        own = {**settings, **{name: each for name, each in override.items() if each is not None}}
        is_plain = (field(own, "bits", int, title) or 0) > 8
        return None if is_plain else _scheme_in(own, packing, title, {key: tuple(_AUTO_ROUND_FORMATS)})

    rules, found = field(settings, "extra_config", dict, title) or {}, scheme_with({})
    overrides = {name: scheme_with(field(rules, name, dict, title) or {}) for name in rules}
    patterns = [(_compiled(name, title).search, each) for name, each in overrides.items()]
    blocks = field(settings, "block_name_to_quantize", str | list[str], title) or ()
    starts = tuple(blocks.split(",") if isinstance(blocks, str) else blocks)

    def scheme_of(name: str, is_head: bool) -> Scheme | None:
        usual = found if name.startswith(starts or "") and not is_head else None
        return overrides.get(name, next((each for matches, each in patterns if matches(name)), usual))

    return Schemes([each for each in (found, *overrides.values()) if each], scheme_of)


def _scheme_in(
    settings: Settings, packing: str, title: str, harmless: Mapping[str, tuple[Any, ...]]
) -> Scheme:
    bits = field(settings, "bits", int, title) or 4
    if other := _unapplied(settings, {**_HARMLESS, **harmless}):
        return Scheme(f"int{bits} with {other}")
    is_symmetric = field(settings, "sym", bool, title) is not False
    integers = Integers(packing, bits, _group_size(settings, title, 128), is_symmetric)
    is_sorted = field(settings, "desc_act", bool, title) and not settings.get("static_groups")
    return scheme(integers, bool(is_sorted))


def _group_size(settings: Settings, title: str, default: int | None) -> int | None:
    if (size := field(settings, "group_size", int, title)) is not None and size < 1 and size != -1:
        raise InputError(f"'group_size' in {title} must be positive, or -1 for a whole row, not {size}")
    return None if size == -1 else size or default


def _unapplied(settings: Settings, harmless: Mapping[str, tuple[Any, ...]]) -> str:
    """Describes the first setting whose value is not harmless, if there is one."""
    for key, values in harmless.items():
        if (value := settings.get(key)) and (
            value.lower() if isinstance(value, str) else value
        ) not in values:
            return key if isinstance(value, dict | bool) else f"{key} {quoted(value)}"
    return ""


def _compiled(pattern: str, title: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"the pattern {quoted(pattern)} in {title} makes no sense: {error}") from None


METHODS: dict[str, Callable[[Settings, str], Schemes]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
}
