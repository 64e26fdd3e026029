"""Shares a search among torchrun's ranks, and gives each rank's cache every result.

Ranks meet only in torch.distributed's store. With no collective, none waits for another's next step.
"""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from pydantic import TypeAdapter
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from lt_tuner.errors import InputError, SearchError, first_line
from lt_tuner.problems import Problem
from lt_tuner.store.record import Target
from lt_tuner.tuning.messages import SearchOptions
from lt_tuner.tuning.session import Outcome, Session
from lt_tuner.tuning.supervisor import Watch

_POLL_S = 0.05
_JOINING = timedelta(minutes=10)
_RESULT = TypeAdapter(tuple[Target, Outcome])


class Ranks:
    def __init__(self, session: Session) -> None:
        self._session = session
        with _clear_errors():
            store, self.rank, self.size = next(rendezvous("env://", timeout=_JOINING))
            # The store outlives a restart.
            prefix = f"lt-tuner/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self._store = distributed.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        self._own = session.target.file_name
        self._received = 0
        self._done: set[tuple[str, Problem]] = set()

    def search(self, problems: Sequence[Problem], options: SearchOptions, watch: Watch) -> Iterator[Outcome]:
        """Yields every outcome for this rank's card, from any rank. Each kind of card tunes every problem."""
        with _clear_errors():
            asked = repr(([problem.key for problem in problems], options.match_torch, options.force))
            if len(set(self._gather("asked", hashlib.sha256(asked.encode()).hexdigest()))) > 1:
                raise InputError("the ranks were given different problems or options: check each one's files")
            for outcome in self._session.settled(problems, options):
                self._publish(outcome)
            targets = set(self._gather("target", self._own))
            yield from self._receive()
            left = [problem for problem in problems if (self._own, problem) not in self._done]
            for outcome in self._session.search(self._claims(left), options, watch):
                self._publish(outcome)
                yield from self._receive()
            while len(self._done) < len(targets) * len(problems):
                time.sleep(_POLL_S)
                yield from self._receive()

    def leave(self) -> None:
        """Waits for all ranks, since torchrun stops all when one fails, and rank 0 may hold the store."""
        with _clear_errors():
            self._gather("finished", "")
            self._store.add("left", 1)
            while self.rank == 0 and self._store.add("left", 0) < self.size:
                time.sleep(_POLL_S)

    def _gather(self, name: str, value: str) -> list[str]:
        self._store.set(f"{name}/{self.rank}", value)
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        self._store.wait(keys)
        return [self._store.get(key).decode() for key in keys]

    def _claims(self, problems: Sequence[Problem]) -> Iterator[Problem]:
        while (index := self._store.add(f"claimed/{self._own}", 1) - 1) < len(problems):
            yield problems[index]

    def _publish(self, outcome: Outcome) -> None:
        index = self._store.add("results", 1) - 1
        self._store.set(f"result/{index}", _RESULT.dump_json((self._session.target, outcome)).decode())

    def _receive(self) -> Iterator[Outcome]:
        """Saves new results. All ranks read them in one order, and so keep the same record of several."""
        while self._store.check([key := f"result/{self._received}"]):
            target, outcome = _RESULT.validate_json(self._store.get(key))
            self._received += 1
            if (target.file_name, outcome.problem) not in self._done:
                self._done.add((target.file_name, outcome.problem))
                self._session.save(outcome, target)
                if target == self._session.target:
                    yield outcome


@contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except distributed.DistError as error:
        raise SearchError(
            f"the other ranks cannot be reached ({first_line(error)}); what has finished is saved"
        ) from None
