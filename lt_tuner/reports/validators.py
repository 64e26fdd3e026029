"""The rows by which torch accepts a TunableOp file. It wants these three, and each to equal its own."""

import re
from importlib import metadata

from lt_tuner.errors import InputError
from lt_tuner.reports.entries import CardEntries

_FIRST_TORCH = (2, 14)  # to replay cuBLASLt's algorithms
_DEFAULT_TORCH = "2.14.1"
# torch compares its three numbers, without a build's suffix.
_VERSION = re.compile(r"v?(\d{1,3})\.(\d{1,3})\.(\d{1,3})(?:[+.a-z].*)?")


def validators(card: CardEntries, torch_version: str | None) -> dict[str, str]:
    target = card.target
    if "," in target.card or not target.card.isprintable():
        raise InputError(f"a TunableOp file has no quoting, so it cannot name the card {target.card!r}")
    return {
        "PT_VERSION": _default_torch() if torch_version is None else _given_torch(torch_version),
        "CUBLASLT_VERSION": str(target.cublaslt),
        "CUDA_DEVICE": f"{_capability(card)}:{target.card}",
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


def _capability(card: CardEntries) -> str:
    for entry in card.entries:
        if (calibration := entry.record.calibration) and calibration.compute_capability:
            return calibration.compute_capability
    raise InputError("torch checks the compute capability, which these records lack: run `search --upgrade`")
