"""Puts requests to a worker process, and replaces it when a candidate kills it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from multiprocessing.connection import Pipe
from typing import NamedTuple

from lt_tuner.errors import NoGpuError, SearchError
from lt_tuner.store.record import Reason, Rejection, Target
from lt_tuner.tuning.messages import (
    Answer,
    Candidate,
    Done,
    Failed,
    Faulted,
    Job,
    Message,
    Request,
    Running,
    Trial,
)

_SETUP_S = 300.0
# Each lost worker costs seconds that the budget does not count.
_LOSSES_WHILE_EXPLORING = 5
_MOST_LOSSES = 20

Watch = Callable[[Job], None]

GPU = "lt_tuner.tuning.worker.device:Device"
# The parent's path alone: a `random.py` in the working directory must not shadow anything.
_BOOT = """
import os, sys
sys.path[:] = os.environ["PYTHONPATH"].split(os.pathsep)
from lt_tuner.tuning.worker.main import main
main(*sys.argv[1:])
"""


class WorkerLostError(Exception):
    def __init__(self, rejection: Rejection) -> None:
        super().__init__(str(rejection))
        self.rejection = rejection


class Worker:
    """A worker process. Unlike multiprocessing's, it does not import the user's main module."""

    def __init__(self, kind: str, device: int) -> None:
        self._connection, far_end = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(far_end.fileno()), kind, str(device)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[far_end.fileno()],
                # Which also leaves out the start-up hook of `lt-tuner run`: here torch must be its own.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        try:
            greeting = self.receive(_SETUP_S)
            if isinstance(greeting, Failed):
                raise greeting.error
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLostError):
                raise NoGpuError(f"the worker process did not start: {error.rejection.detail}") from None
            raise
        assert isinstance(greeting, Target)
        self.target = greeting

    def send(self, request: Request) -> None:
        try:
            self._connection.send(request)
        except OSError:
            raise WorkerLostError(self._cause_of_exit()) from None

    def receive(self, limit_s: float) -> Message:
        try:
            if not self._connection.poll(limit_s):
                raise WorkerLostError(Rejection(Reason.HUNG, f"no answer in {limit_s:.0f} s"))
            message: Message = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerLostError(self._cause_of_exit()) from None
        if isinstance(message, Faulted):
            raise WorkerLostError(Rejection(Reason.FAULTED, message.detail))
        return message

    def close(self) -> None:
        with self._process, self._connection, self._log:
            self._process.kill()

    def _cause_of_exit(self) -> Rejection:
        status = self._process.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = f"signal {-status}" if status < 0 else f"exit status {status}"
        return Rejection(Reason.FAULTED, ": ".join([how, *last_line]))


class Fault(NamedTuple):
    """A candidate that crashed or hung the worker."""

    candidate: Candidate
    rejection: Rejection


class Supervisor(AbstractContextManager["Supervisor"]):
    def __init__(self, device: int = 0, kind: str = GPU) -> None:
        self._kind, self._device = kind, device
        self._worker: Worker | None = Worker(kind, device)
        self.target = self._worker.target

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, job: Job, watch: Watch) -> Done | Failed:
        """Runs the job, in a new worker after each fault, and calls `watch` after each trial."""

        def note(trial: Trial) -> None:
            job.trials[trial.candidate.key], job.spent_s = trial, time.monotonic() - started
            watch(job)

        for losses in range(1, _MOST_LOSSES + 1):
            self._ready_worker()
            started = time.monotonic() - job.spent_s
            answer = self.ask(job, note)
            if not isinstance(answer, Fault):
                assert isinstance(answer, Done | Failed)
                return answer
            job.trials[answer.candidate.key] = Trial(answer.candidate, rejection=answer.rejection)
            job.explore = losses < _LOSSES_WHILE_EXPLORING
        return Failed(SearchError(f"{_MOST_LOSSES} candidates faulted or hung"))

    def ask(self, request: Request, note: Callable[[Trial], None] = lambda trial: None) -> Answer | Fault:
        worker, running = self._ready_worker(), Running(None, _SETUP_S)
        try:
            worker.send(request)
            while not isinstance(message := worker.receive(running.limit_s), Answer):
                if isinstance(message, Running):
                    running = message
                elif isinstance(message, Trial):
                    note(message)
        except WorkerLostError as lost:
            self.close()
            if running.candidate is None:
                return Failed(SearchError(f"the worker process {lost}"))
            return Fault(running.candidate, lost.rejection)
        return message

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _ready_worker(self) -> Worker:
        self._worker = self._worker or Worker(self._kind, self._device)
        return self._worker
