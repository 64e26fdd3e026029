"""The worker process, which answers its parent's requests one at a time."""

import os
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import torch

from lt_tuner.errors import LtTunerError, NoGpuError, UnsupportedError, first_line
from lt_tuner.tuning.audit import audit
from lt_tuner.tuning.contest import answer_inquiry, run_job
from lt_tuner.tuning.examine import examine
from lt_tuner.tuning.messages import (
    Answer,
    Audit,
    Examination,
    Failed,
    Faulted,
    Inquiry,
    Message,
    Ready,
    Request,
)
from lt_tuner.tuning.rig import DeviceLostError, Rig


def main(descriptor: str, rig_name: str, device: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(descriptor))
    try:
        rig: Rig = resolve_name(rig_name)(int(device))
    except LtTunerError as error:
        connection.send(Failed(error))
        return
    except RuntimeError as error:
        connection.send(Failed(NoGpuError(f"GPU {device} cannot be used: {first_line(error)}")))
        return
    connection.send(Ready(rig.target))
    with torch.no_grad():
        while True:
            connection.send(answer(connection.recv(), rig, connection.send))


def answer(request: Request, rig: Rig, send: Callable[[Message], None]) -> Answer:
    try:
        if isinstance(request, Inquiry):
            return answer_inquiry(request, rig)
        if isinstance(request, Examination):
            return examine(request, rig, send)
        if isinstance(request, Audit):
            return audit(request, rig, send)
        return run_job(request, rig, send)
    except LtTunerError as error:
        return Failed(error)
    except torch.OutOfMemoryError:
        return Failed(UnsupportedError("too large for the card: it ran out of memory"))
    except DeviceLostError as error:
        send(Faulted(str(error)))
        os._exit(1)  # torch's clean-up would only raise again


def _exit_with_parent() -> None:
    """The parent holds our standard input open, so this returns only when it has gone."""
    os.read(0, 1)
    os._exit(1)
