"""How commands end."""

import sys
from enum import IntEnum

from lt_tuner.errors import CacheError, InputError, LtTunerError, NoGpuError, printable


class ExitStatus(IntEnum):
    FINE = 0
    FOUND_SOMETHING = 1
    BAD_INPUT = 2
    NO_GPU = 3
    CANNOT_RUN = 126
    NO_SUCH_COMMAND = 127
    INTERRUPTED = 130


def status_for(error: LtTunerError) -> ExitStatus:
    if isinstance(error, NoGpuError):
        return ExitStatus.NO_GPU
    return ExitStatus.BAD_INPUT if isinstance(error, InputError | CacheError) else ExitStatus.FOUND_SOMETHING


def say(message: str) -> None:
    """Standard output is for results alone."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)
