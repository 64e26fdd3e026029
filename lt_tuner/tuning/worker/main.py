"""The worker process, which answers its parent's requests one at a time."""

import os
import threading
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import torch

from lt_tuner.errors import LtTunerError, NoGpuError, UnsupportedError, first_line
from lt_tuner.tuning.messages import (
    Answer,
    Audit,
    CheckRequest,
    Failed,
    Faulted,
    FreshnessQuery,
    Request,
    Send,
)
from lt_tuner.tuning.worker.check import audit, check_record
from lt_tuner.tuning.worker.device import Device, DeviceLostError
from lt_tuner.tuning.worker.search import answer_query, run_job


def main(descriptor: str, device_class: str, index: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(descriptor))
    try:
        device: Device = resolve_name(device_class)(int(index))
    except LtTunerError as error:
        connection.send(Failed(error))
        return
    except RuntimeError as error:
        connection.send(Failed(NoGpuError(f"GPU {index} cannot be used: {first_line(error)}")))
        return
    connection.send(device.target)
    with torch.no_grad():
        while True:
            connection.send(answer(connection.recv(), device, connection.send))


def answer(request: Request, device: Device, send: Send) -> Answer:
    try:
        if isinstance(request, FreshnessQuery):
            return answer_query(request, device)
        if isinstance(request, CheckRequest):
            return check_record(request, device, send)
        if isinstance(request, Audit):
            return audit(request, device, send)
        return run_job(request, device, send)
    except LtTunerError as error:
        return Failed(error)
    except torch.OutOfMemoryError:
        return Failed(UnsupportedError("too large for the card: it ran out of memory"))
    except DeviceLostError as error:
        send(Faulted(str(error)))
        os._exit(1)  # torch's clean-up would only raise again


def _exit_with_parent() -> None:
    """Exits once the parent, which holds this process's standard input open, has gone."""
    os.read(0, 1)
    os._exit(1)
