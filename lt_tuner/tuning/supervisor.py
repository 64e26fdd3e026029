"""Runs jobs in a worker, and replaces it when a candidate kills it."""

import time
from collections.abc import Callable

from lt_tuner.errors import SearchError
from lt_tuner.tuning.messages import Done, Failed, Inquiry, Job, Running, Trial
from lt_tuner.tuning.worker import Worker, WorkerLostError

_SETUP_S = 300.0
# Each lost worker costs seconds that the budget does not count.
_LOSSES_WHILE_EXPLORING = 5
_MOST_LOSSES = 20

Watch = Callable[[Job], None]


class Supervisor:
    def __init__(self, rig: str, device: int) -> None:
        self._rig, self._device = rig, device
        self._worker: Worker | None = Worker(rig, device)
        self.target = self._worker.target

    def run(self, job: Job, watch: Watch) -> Done | Failed:
        """`watch` sees the job after each trial."""
        for losses in range(1, _MOST_LOSSES + 1):
            worker = self._ready_worker()
            running, started, spent_s = Running(None, _SETUP_S), time.monotonic(), job.spent_s
            try:
                worker.send(job)
                while True:
                    message = worker.receive(running.limit_s)
                    job.spent_s = spent_s + time.monotonic() - started
                    if isinstance(message, Running):
                        running = message
                    elif isinstance(message, Trial):
                        job.trials[message.candidate.key] = message
                        watch(job)
                    elif isinstance(message, Done | Failed):
                        return message
            except WorkerLostError as lost:
                self.close()
                if running.candidate is None:
                    return Failed(SearchError(f"the worker process {lost}"))
                job.trials[running.candidate.key] = Trial(running.candidate, rejection=lost.rejection)
                job.explore = losses < _LOSSES_WHILE_EXPLORING
        return Failed(SearchError(f"{_MOST_LOSSES} candidates faulted or hung"))

    def inquire(self, inquiry: Inquiry) -> Done | None:
        worker = self._ready_worker()
        try:
            worker.send(inquiry)
            answer = worker.receive(_SETUP_S)
        except WorkerLostError:
            self.close()
            return None
        return answer if isinstance(answer, Done) else None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def _ready_worker(self) -> Worker:
        self._worker = self._worker or Worker(self._rig, self._device)
        return self._worker
