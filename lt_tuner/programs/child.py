"""Runs a command as if the shell had started it itself: with our streams, our signals and its own status."""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_WITNESS_S = 0.2


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the command's exit status, or minus the signal that ended it."""
    relay = _Relay()
    # One that we ignore, as under nohup, stays ignored in the child.
    heeded = [each for each in _PASSED_ON if signal.getsignal(each) is not signal.SIG_IGN]
    before = {each: signal.signal(each, relay.receive) for each in heeded}
    try:
        return relay.wait_for(subprocess.Popen(command, env=environment, close_fds=False))
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
        relay.close()


class _Relay:
    """Passes on the signals that the child has not had. A second Ctrl-C would cut its clean-up short.

    The child is in our process group, but a signal does not say whether the whole group got it. An idle
    process in the group does, by dying of it.
    """

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self._witness = _idle_process()

    def wait_for(self, child: subprocess.Popen[bytes]) -> int:
        self._child = child
        for number in self._early:
            child.send_signal(number)
        return child.wait()

    def receive(self, number: int, frame: object) -> None:
        witness = self._witness
        with suppress(subprocess.TimeoutExpired):
            witness.wait(_WITNESS_S)
        if witness.returncode is not None:
            self.close()
            self._witness = _idle_process()
        if self._child is None:
            self._early.append(number)
        elif witness.returncode != -number:
            self._child.send_signal(number)

    def close(self) -> None:
        with self._witness:
            self._witness.kill()


def _idle_process() -> subprocess.Popen[bytes]:
    """Starts a process that does nothing, and ends with this one."""
    silent = subprocess.DEVNULL
    return subprocess.Popen(
        "ulimit -c 0; read _", shell=True, stdin=subprocess.PIPE, stdout=silent, stderr=silent
    )


def exit_like(status: int) -> NoReturn:
    """Ends this process as the child ended. A shell stops its script on SIGINT, but not on status 130."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
