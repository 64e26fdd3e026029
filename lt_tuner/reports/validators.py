"""The rows by which torch accepts a TunableOp file. It wants these three, and each to equal its own."""

import re
from importlib import metadata

from lt_tuner.errors import InputError
from lt_tuner.store.record import Target

_FIRST_TORCH = (2, 14)  # to replay cuBLASLt's algorithms
_DEFAULT_TORCH = "2.14.1"
# torch compares its three numbers, without a build's suffix.
_VERSION = re.compile(r"v?(\d{1,3})\.(\d{1,3})\.(\d{1,3})(?:[+.a-z].*)?")

# A cache file names the card but not its compute capability. The first match counts.
_CAPABILITIES = {
    r"G?H[128]00|H20": "9.0",
    r"G?B200": "10.0",
    r"G?B300": "10.3",
    r"RTX 50[5-9]0|RTX PRO \d+ Blackwell": "12.0",
    r"L4|L40S?|L20|RTX 40[5-9]0|RTX \d+ (SFF )?Ada": "8.9",
    r"A[18]00|A30": "8.0",
    r"A10G?|A16|A40|RTX 30[5-9]0|RTX A\d+": "8.6",
    r"T4": "7.5",
}


def validators(target: Target, torch_version: str | None, capability: str | None) -> dict[str, str]:
    if "," in target.card or not target.card.isprintable():
        raise InputError(f"a TunableOp file has no quoting, so it cannot name the card {target.card!r}")
    return {
        "PT_VERSION": _default_torch() if torch_version is None else _given_torch(torch_version),
        "CUBLASLT_VERSION": str(target.cublaslt),
        "CUDA_DEVICE": f"{_capability(target.card, capability)}:{target.card}",
    }


def _given_torch(text: str) -> str:
    if not (match := _VERSION.fullmatch(text.strip())):
        raise InputError(f"--torch-version takes three numbers, such as {_DEFAULT_TORCH}, not {text!r}")
    numbers = tuple(map(int, match.groups()))
    if numbers < _FIRST_TORCH:
        raise InputError(f"--torch-version {text}: TunableOp replays cuBLASLt's algorithms from torch 2.14")
    return ".".join(map(str, numbers))


def _default_torch() -> str:
    try:
        return _given_torch(metadata.version("torch"))
    except (metadata.PackageNotFoundError, InputError):
        return _DEFAULT_TORCH


def _capability(card: str, given: str | None) -> str:
    if given is not None:
        if not (match := re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)", given.strip(), re.ASCII)):
            raise InputError(f"--capability takes a compute capability, such as 9.0, not {given!r}")
        return f"{match[1]}.{match[2]}"
    for names, capability in _CAPABILITIES.items():
        if re.search(rf"\b({names})\b", card):
            return capability
    raise InputError(
        f"torch checks the compute capability, and that of {card!r} is not known here: give --capability, "
        "as `nvidia-smi --query-gpu=compute_cap --format=csv` prints it"
    )
