"""The choice of fp16x3 for fp32 products, by one call or for a whole program."""

import os

import torch

from lt_tuner.errors import InputError, quoted
from lt_tuner.problems.problem import FP16X3

PRECISION_VARIABLE = "LT_TUNER_PRECISION"

_configured: str | None = None


def check_call(precision: object, dtype: object) -> None:
    if precision != FP16X3:
        raise InputError(f"precision must be None or {FP16X3!r}, not {quoted(precision)}")
    if dtype != torch.float32:
        raise InputError(f"precision={FP16X3!r} is for float32 operands, not {dtype}")


def set_program_precision(precision: object) -> None:
    global _configured
    _configured = _checked("precision", precision)


def program_precision() -> str:
    return _configured or _checked(
        PRECISION_VARIABLE, os.environ.get(PRECISION_VARIABLE, "").strip().lower() or "fp32"
    )


def _checked(name: str, precision: object) -> str:
    if precision not in ("fp32", FP16X3):
        raise InputError(f"{name} must be 'fp32' or {FP16X3!r}, not {quoted(precision)}")
    return str(precision)
