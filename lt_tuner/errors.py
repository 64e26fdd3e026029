"""The errors and the warning that lt-tuner raises."""

from collections.abc import Mapping, Sequence
from typing import Any


class LtTunerError(Exception):
    """Base of every error here. The message is written for the user."""


class InputError(LtTunerError, ValueError):
    """An argument, an option or an input file is malformed."""


class UnsupportedError(LtTunerError, RuntimeError):
    """A well-formed request that this card, library or solver cannot serve."""


class NoGpuError(LtTunerError, RuntimeError):
    """There is no usable NVIDIA GPU, or a CUDA library is missing."""


class CacheError(LtTunerError, RuntimeError):
    """A cache file or a record in it cannot be read, trusted or written."""


class CudaError(LtTunerError, RuntimeError):
    """A call into cuBLASLt, NVRTC or the driver returned a failure."""


class MissError(LtTunerError, RuntimeError):
    """In strict mode, a call had no tuned plan."""


class SearchError(LtTunerError, RuntimeError):
    """Some problems could not be tuned: `failures` has their reasons, `records` the others' Records."""

    def __init__(
        self, message: str, failures: Mapping[str, str] | None = None, records: Sequence[Any] = ()
    ) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})
        self.records = list(records)


class LtTunerWarning(UserWarning):
    """A cache was passed over, or torch's own result is wrong on a shape."""


def first_line(error: BaseException) -> str:
    """The gist of someone else's exception, short enough for a table."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def printable(text: str) -> str:
    """One line, with escapes in place of all that a terminal would act on or could not encode."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() else " " if each.isspace() else ascii(each)[1:-1] for each in text
    )


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = str(value).strip()
    return repr(text if len(text) <= 60 else text[:57] + "...")
