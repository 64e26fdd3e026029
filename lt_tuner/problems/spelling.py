"""Reads shapes, types and modes in the ways that people write them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from functools import lru_cache
from operator import index
from typing import Any

from lt_tuner.errors import InputError, quoted
from lt_tuner.problems.formats import FORMAT_SPECS
from lt_tuner.problems.problem import EPILOGUE_NAMES, EPILOGUES

Shape = str | int | Sequence[int | range]

_DTYPES = {
    "fp16": "float16 f16 half",
    "bf16": "bfloat16",
    "fp32": "float32 f32 float single",
    "tf32": "tensorfloat32 tfloat32",
    "fp16x3": "",
    "fp8_e4m3": "fp8 float8 f8 e4m3 e4m3fn fp8e4m3fn float8e4m3 float8e4m3fn f8e4m3",
    "fp8_e5m2": "e5m2 float8e5m2 f8e5m2",
    "fp4_e2m1": "fp4 nvfp4 e2m1 float4e2m1fnx2",
    "int8": "i8 s8",
    "int32": "i32 s32 int",
    "int64": "i64 s64 long",
}
_SCALE_MODES = {
    "none": "",
    "tensor": "pertensor tensorwise scalar",
    "row": "perrow rowwise",
    "1x128": "",
    "128x128": "",
    "mxfp8": "",
    **{mode: "" for each in FORMAT_SPECS.values() if each.block > 1 for mode in each.scale_modes},
}
_LAYOUTS = dict.fromkeys(("nn", "nt", "tn", "tt"), "")
_SCALE_LAYOUTS = {"plain": "", "tiled": "swizzled blocked"}
_SWITCH = {"true": "1 yes y on", "false": "0 no n off"}
_WHOLE_NUMBER = re.compile(r"(\d{1,19})(?:\.0*)?|2\^(\d{1,2})")
_SCIENTIFIC = re.compile(r"[1-9](?:\.(\d{1,19}))?e\+?(\d{1,2})")
_THOUSANDS = re.compile(r"\d{1,3}(?:([, _'])\d{3})(?:\1\d{3})*")


def squeeze(text: object) -> str:
    """Returns `text` without the case, spacing and punctuation in which spellings differ."""
    return _squeezed(str(text))


@lru_cache(maxsize=1024)
def _squeezed(text: str) -> str:
    return re.sub(r"[\s_-]+", "", _plain(text).removeprefix("torch."))


def choose(what: str, value: object, spellings: Mapping[str, str]) -> str:
    """Returns the name in `spellings` that `value` means. Each maps to its synonyms, between spaces."""
    wanted = squeeze(value)
    for name, others in spellings.items():
        if wanted == squeeze(name) or wanted in others.split():
            return name
    raise InputError(f"unknown {what} {quoted(value)}: choose from {', '.join(spellings)}")


def parse_dtype(value: object) -> str:
    return choose("dtype", value, _DTYPES)


def parse_layout(value: object) -> str:
    return choose("layout", value, _LAYOUTS)


def parse_scale_mode(value: object) -> str:
    return choose("scale mode", value, _SCALE_MODES)


def parse_scale_layout(value: object) -> str:
    return choose("scale layout", value, _SCALE_LAYOUTS)


def parse_dim(value: object) -> int:
    if not re.fullmatch(r"[-+]?\d{1,3}(\.0*)?", text := _plain(value).replace("\u2212", "-")):
        raise InputError(f"dim must be a whole number, such as 0 or -1, not {quoted(value)}")
    return int(float(text))


def parse_switch(what: str, value: object) -> bool:
    return choose(f"{what} value", value, _SWITCH) == "true"


def parse_epilogue(value: object) -> str:
    """Reads `bias`, an activation, or both in either order, such as `bias+relu` or `gelu_bias`."""
    letters = re.sub(r"[+,]", "", squeeze(value))
    plain = [(name, each) for name, each in EPILOGUES.items() if not each.has_bias]
    activations = {
        squeeze(word): each.activation for name, each in plain for word in (name, each.cublaslt or name)
    }
    rest = letters.replace("bias", "", 1) or "none"
    if rest not in activations:
        raise InputError(f"unknown epilogue {quoted(value)}: choose from {', '.join(EPILOGUES)}")
    return EPILOGUE_NAMES["bias" in letters, activations[rest]]


def parse_size(what: str, value: object) -> int:
    """Reads a positive whole number, which spreadsheets may write as `4096.0`, `4,096` or `4.096E+03`."""
    text = _plain(value)
    if _THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise InputError(f"{what} {quoted(value)} is ambiguous: write it without the dot")
    if re.fullmatch(r"0\d\d", text):
        raise InputError(f"{what} {quoted(value)} looks like part of a number cut at a thousands separator")
    if scientific := _SCIENTIFIC.fullmatch(text):
        # A spreadsheet shows 11528 as 1.15E+04.
        if len(scientific[1] or "") < int(scientific[2]):
            raise InputError(f"{what} {quoted(value)} may have been rounded: write all its digits")
        text = f"{Decimal(text):f}"
    match = _WHOLE_NUMBER.fullmatch(text)
    size = 0 if match is None else int(match[1]) if match[1] else 2 ** int(match[2])
    if size < 1:
        raise InputError(f"{what} must be a positive whole number, not {quoted(value)}")
    return size


def parse_shape(shape: Shape) -> tuple[int, ...]:
    """Reads sizes joined by `x`, `X`, `×`, `*`, commas or spaces, or given as a sequence or one number."""
    if isinstance(shape, int):
        parts = [str(shape)]
    elif isinstance(shape, str):
        parts = split_sizes(shape)
    else:
        try:
            # These would pass for numbers, in an order or with values that nobody meant.
            if isinstance(shape, bytes | bytearray | Set | Mapping):
                raise TypeError
            sizes: Sequence[Any] = shape
            parts = [str(size if isinstance(size, bool) else index(size)) for size in sizes]
        except TypeError:
            raise InputError(
                f"a shape is text such as '16x4096x4096' or whole numbers, not {quoted(shape)}"
            ) from None
    try:
        return tuple(parse_size("each size", part) for part in parts)
    except InputError as error:
        raise InputError(f"shape {quoted(shape)}: {error} (write MxNxK, such as 16x4096x4096)") from None


def split_sizes(shape: str) -> list[str]:
    text = _plain(shape).replace("**", "^").strip("()[] ").rstrip(",;")
    # Beside an x, a semicolon or a tab, a comma or a space can only separate thousands.
    separator = next((each for each in (r"[x*]", ";", r"\t+") if re.search(each, text)), r"\s*,\s*|\s+")
    return re.split(separator, text)


def _plain(text: object) -> str:
    # Normalising alone would turn a superscript into one more digit.
    powers = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹]+", r"^\g<0>", str(text))
    return re.sub("[×\u2715\u2716\u2a2f]", "x", unicodedata.normalize("NFKC", powers)).strip().lower()
