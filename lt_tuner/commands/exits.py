"""Exit statuses, and messages on standard error."""

import sys
from enum import IntEnum

from lt_tuner.errors import CacheError, InputError, NoGpuError, printable


class ExitStatus(IntEnum):
    FINE = 0
    FOUND_SOMETHING = 1
    BAD_INPUT = 2
    NO_GPU = 3
    CANNOT_RUN = 126
    NO_SUCH_COMMAND = 127
    INTERRUPTED = 130


def status_for(error: Exception) -> ExitStatus:
    if isinstance(error, NoGpuError):
        return ExitStatus.NO_GPU
    return ExitStatus.BAD_INPUT if isinstance(error, InputError | CacheError) else ExitStatus.FOUND_SOMETHING


def say(message: str) -> None:
    """Writes a message to standard error. A failure to write it changes no exit status."""
    try:
        if sys.stderr:
            print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)
    except OSError:
        sys.stderr = None  # or Python would flush it again, and exit with 120


def warn(message: object) -> None:
    say(f"warning: {message}")
