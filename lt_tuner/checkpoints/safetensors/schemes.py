"""How a checkpoint's settings say that each layer is quantised."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from lt_tuner.adapters.huggingface import QUANT_METHOD
from lt_tuner.checkpoints.json_files import field
from lt_tuner.checkpoints.safetensors import integer_schemes
from lt_tuner.checkpoints.safetensors.scheme import Integers, Scheme, Schemes
from lt_tuner.errors import InputError, quoted

NVFP4, MXFP4 = Scheme("NVFP4"), Scheme.of_mode("mxfp4")
_MIXED = "MIXED_PRECISION"
_MODELOPT = {
    _MIXED: None,  # each layer has its own
    "FP8": Scheme("FP8", "tensor", True),
    "W8A16_FP8": Scheme("FP8", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("FP8", "row", True),
    "FP8_BLOCK_SCALES": Scheme("FP8", "128x128", True),
    "FP8_PB_WO": Scheme("FP8", "128x128"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"), NVFP4),
}
# compressed-tensors also takes a group that is only its targets, under the name of a preset.
_PRESETS = {
    "FP8": Scheme("FP8", "tensor", True),
    "FP8_DYNAMIC": Scheme("FP8", "row", True),
    "FP8_BLOCK": Scheme("FP8", "128x128", True),
    **dict.fromkeys(("NVFP4", "NVFP4A16"), NVFP4),
    **dict.fromkeys(("MXFP4", "MXFP4A16"), MXFP4),
    "W4A16": integer_schemes.scheme(Integers("compressed-tensors", 4, 128, True)),
    "W4A16_ASYM": integer_schemes.scheme(Integers("compressed-tensors", 4, 128, False)),
}


def schemes_in(settings: Mapping[str, Any], title: str) -> Schemes:
    """Reads a `quantization_config`, or ModelOpt's own file."""
    method = field(settings, "quant_method", str, title) or "modelopt"
    if method == QUANT_METHOD:
        return _ours(settings, title)
    if method in integer_schemes.METHODS:
        return integer_schemes.METHODS[method](settings, title)
    if method.startswith("modelopt"):
        settings = field(settings, "quantization", dict, title) or settings
        is_named = settings.get("quant_algo") not in (None, _MIXED) or "quantized_layers" in settings
        if is_named or "config_groups" not in settings:
            return _modelopt(settings, title)
    if method.startswith("modelopt") or method == "compressed-tensors":
        return _compressed_tensors(settings, title)
    if method == "mxfp4":  # gpt-oss's, which has only its experts so
        return Schemes([MXFP4], lambda name, _: MXFP4 if ".experts" in name else None)
    found = _transformers_fp8(settings, title) if method == "fp8" else Scheme(quoted(method))
    is_kept = _matcher(settings, title, "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
    return Schemes([found], lambda name, is_head: None if is_head or is_kept(name) else found)


def _ours(settings: Mapping[str, Any], title: str) -> Schemes:
    """Reads the settings that lt-tuner saves. They name no format, since the tensors tell."""
    given = field(settings, "quantize_x", bool | list[str], title)
    kept = set(given) if isinstance(given, list) else set()
    return Schemes(
        [], lambda name, _: Scheme(QUANT_METHOD, quantize_x=given is not False and name not in kept)
    )


def _transformers_fp8(settings: Mapping[str, Any], title: str) -> Scheme:
    kind = field(settings, "fmt", str, title) or "e4m3"
    if kind.lower() not in ("e4m3", "e4m3fn", "float8_e4m3fn"):
        return Scheme(f"FP8 of type {quoted(kind)}")
    activations = field({"activation_scheme": "dynamic", **settings}, "activation_scheme", str, title) or ""
    return _fp8_blocks(settings, "weight_block_size", title, activations.lower() in ("dynamic", "static"))


def _fp8_blocks(settings: Mapping[str, Any], key: str, title: str, quantize_x: bool) -> Scheme:
    is_text = re.fullmatch(r"\d+x\d+", str(settings.get(key)))
    size = settings[key] if is_text else field(settings, key, list[int], title)
    if size and size not in ([128, 128], "128x128"):
        return Scheme(f"FP8 in blocks of {quoted(size)[1:-1]}")
    return Scheme("FP8", "128x128" if size else "tensor", quantize_x)


def _modelopt(settings: Mapping[str, Any], title: str) -> Schemes:
    def scheme(own: Mapping[str, Any]) -> Scheme | None:
        algorithm, size = field(own, "quant_algo", str, title), field(own, "group_size", int, title)
        found = _MODELOPT.get(algorithm.upper(), Scheme(quoted(algorithm))) if algorithm else None
        return Scheme(f"FP4 in groups of {size}") if found == NVFP4 and size not in (None, 16) else found

    is_kept = _matcher(settings, title, "exclude_modules", "ignore")
    keeps_head = settings.get("exclude_modules", settings.get("ignore")) is None
    layers, of_all = field(settings, "quantized_layers", dict, title) or {}, scheme(settings)
    by_layer = {name: scheme(field(layers, name, dict, title) or {}) for name in layers}

    def scheme_of(name: str, is_head: bool) -> Scheme | None:
        if is_kept(name):
            return None
        if by_layer:
            return next((by_layer[each] for each in _owners(name) if each in by_layer), None)
        return None if is_head and keeps_head else of_all

    return Schemes([each for each in by_layer.values() or [of_all] if each], scheme_of)


def _compressed_tensors(settings: Mapping[str, Any], title: str) -> Schemes:
    is_kept, groups = _matcher(settings, title, "ignore"), field(settings, "config_groups", dict, title) or {}
    by_target = dict[str, Scheme | None]()
    for name, group in groups.items():
        if isinstance(group, list) and name.upper() in _PRESETS:
            by_target |= dict.fromkeys(field(groups, name, list[str], title), _PRESETS[name.upper()])
        elif field(groups, name, dict, title):
            by_target |= dict.fromkeys(
                field(group, "targets", list[str], title) or (),
                _group(
                    {"format": settings.get("format")}
                    | {key: each for key, each in group.items() if each is not None},
                    title,
                ),
            )
    # A name outranks a pattern, and both outrank a class.
    names = {target: scheme for target, scheme in by_target.items() if not target.startswith("re:")}
    patterns = [
        (_matcher({"targets": [target]}, title, "targets"), by_target[target])
        for target in sorted(by_target.keys() - names.keys())
    ]

    def scheme_of(name: str, is_head: bool) -> Scheme | None:
        found = [names[owner] for tail in _tails(name) for owner in _owners(tail) if owner in names]
        found += [scheme for is_target, scheme in patterns if is_target(name)]
        return None if is_kept(name) else found[0] if found else names.get("Linear")

    return Schemes([each for each in by_target.values() if each], scheme_of)


def _group(group: Mapping[str, Any], title: str) -> Scheme | None:
    def kind_of(values: Mapping[str, Any]) -> tuple[str, int]:
        kind, bits = field(values, "type", str, title), field(values, "num_bits", int, title)
        return (kind or "int").lower(), bits or 8

    quantize_x = kind_of(field(group, "input_activations", dict, title) or {}) == ("float", 8)
    if not (weights := field(group, "weights", dict, title)):
        return None
    kind, strategy = kind_of(weights), field(weights, "strategy", str, title)
    size = field(weights, "group_size", int, title) or 0
    if kind[0] == "int":
        return integer_schemes.of_compressed_tensors(group, title)
    if kind == ("float", 4) and size in (16, 32):
        return NVFP4 if size == 16 else MXFP4
    if kind == ("float", 8) and strategy == "channel":
        return Scheme("FP8", "row", quantize_x)
    if kind == ("float", 8) and strategy != "group":
        return _fp8_blocks(weights, "block_structure", title, quantize_x)
    return Scheme(quoted(f"{kind[0]}{kind[1]} " + (f"in groups of {size}" if size > 0 else f"by {strategy}")))


def _matcher(settings: Mapping[str, Any], title: str, *keys: str) -> Callable[[str], bool]:
    """Returns a test of a layer's name against lists of names, wildcards and "re:" expressions.

    An entry matches a layer or a module that holds it, under any prefix, since file and model differ in that.
    """
    names = {each for key in keys for each in field(settings, key, list[str], title) or ()}
    try:
        expressions = [re.compile(each[3:]) for each in names if each.startswith("re:")]
    except re.error as error:
        raise InputError(f"the pattern {quoted(error.pattern)} in {title} makes no sense: {error}") from None
    wildcards = [each for each in names if "*" in each and not each.startswith("re:")]

    def matches(name: str) -> bool:
        owners = [owner for tail in _tails(name) for owner in _owners(tail)]
        return (
            not names.isdisjoint(owners)
            or any(each.match(tail) for each in expressions for tail in _tails(name))
            or any(fnmatchcase(owner, each) for each in wildcards for owner in owners)
        )

    return matches


def _owners(name: str) -> list[str]:
    """Returns the name, and then those of the modules that hold it."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _tails(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
