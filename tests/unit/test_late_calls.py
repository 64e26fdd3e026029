"""Calls after the main thread has returned."""

import threading
from functools import partial

import pytest
import torch

from lt_tuner.cuda.aside import aside
from tests.helpers import python

CPU = torch.device("cpu")

LATE = """
import atexit, threading
from lt_tuner.cuda.own_thread import on_own_thread
from lt_tuner.errors import LtTunerError

def call():
    print(on_own_thread(threading.get_ident) != threading.get_ident())

def late():
    threading.main_thread().join()
    call()

class Last:
    def __del__(self, run=on_own_thread, error=LtTunerError):
        try:
            run(int)
        except error:
            print("refused")

last = Last()
atexit.register(call)
"""

FIRST_USE_AT_EXIT = """
import atexit, torch, lt_tuner

def use():
    from lt_tuner.cuda.aside import aside
    from lt_tuner.integrations.torch import route_torch

    route_torch.BACKEND = "CPU"
    x = torch.ones(4, 8)
    with lt_tuner.route_torch():
        results = [x @ x.T, lt_tuner.dispatcher.linear(x, x), aside(x.device, lambda: x @ x.T)]
    print([each[0, 0].item() for each in results], lt_tuner.dispatcher.stats()["misses"])

atexit.register(use)
"""


@pytest.mark.parametrize(("start", "calls"), [("", 1), ("threading.Thread(target=late).start()", 2)])
def test_the_thread_starts_late_and_never_holds_up_the_exit(start, calls):
    done = python("-c", LATE + start)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n" * calls + "refused\n", "")


def test_first_imports_and_calls_work_in_an_atexit_handler():
    done = python("-c", FIRST_USE_AT_EXIT)
    assert (done.returncode, done.stdout) == (0, "[8.0, 8.0, 8.0] 2\n"), done.stderr


def test_aside_has_none_of_the_callers_modes():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        result = aside(CPU, lambda: torch.ones(2, 2) @ torch.ones(2, 2))
    assert (result.dtype, result.device, result.is_inference()) == (torch.float32, CPU, False)


def test_aside_passes_errors_on_and_may_be_nested():
    with pytest.raises(ZeroDivisionError):
        aside(CPU, lambda: 1 / 0)
    assert aside(CPU, partial(aside, CPU, threading.get_ident)) == aside(CPU, threading.get_ident)
