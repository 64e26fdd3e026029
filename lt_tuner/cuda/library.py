"""Finds the libcublasLt to use."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from lt_tuner.cuda.cublaslt import CublasLt
from lt_tuner.errors import NoGpuError

OVERRIDE_VARIABLE = "LT_TUNER_CUBLASLT"
_WHEEL_FOLDERS = {13: "cu13", 12: "cublas"}


def wheel_library(major: int) -> Path | None:
    """The library that one of NVIDIA's wheels installed."""
    relative = f"nvidia/{_WHEEL_FOLDERS[major]}/lib/libcublasLt.so.{major}"
    candidates = (Path(entry) / relative for entry in sys.path)
    return next((path for path in candidates if path.is_file()), None)


@cache
def cublaslt() -> CublasLt:
    """The library that `LT_TUNER_CUBLASLT` names, or else the one that torch loaded."""
    if override := os.environ.get(OVERRIDE_VARIABLE):
        return _load_override(override)
    return torchs_cublaslt()


@cache
def torchs_cublaslt() -> CublasLt:
    major = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    if major is not None:
        # Importing torch maps every installed major version, so ask for its own by name.
        with suppress(OSError):
            return CublasLt(ctypes.CDLL(f"libcublasLt.so.{major}", mode=os.RTLD_NOLOAD))
    for candidate in _WHEEL_FOLDERS:
        if major in (None, candidate) and (path := wheel_library(candidate)):
            return CublasLt(ctypes.CDLL(str(path)))
    raise NoGpuError(
        f"torch {torch.__version__} has not loaded libcublasLt 12 or 13: "
        f"install a CUDA build of torch, or set {OVERRIDE_VARIABLE} to the library's path"
    )


def _load_override(setting: str) -> CublasLt:
    name = setting
    if setting in map(str, _WHEEL_FOLDERS):
        name = str(wheel_library(int(setting)) or f"libcublasLt.so.{setting}")
    try:
        return CublasLt(ctypes.CDLL(os.path.expanduser(name)))
    except (OSError, AttributeError) as error:
        raise NoGpuError(f"{OVERRIDE_VARIABLE}={setting} is not a usable libcublasLt: {error}") from None
