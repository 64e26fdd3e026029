"""First calls from a thread that outlives the main one, and from an `atexit` handler."""

import pytest

from tests.helpers import python

PROGRAM = """
import atexit, threading, torch, lt_tuner

def calls():
    dispatcher = lt_tuner.dispatcher

    def ones(*shape):
        return torch.ones(shape, device="cuda", dtype=torch.half)

    x, weight, narrow = ones(100, 512), ones(256, 512), ones(16, 11528)
    fp8, scale = weight.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = dispatcher.multi_linear(x, [weight, weight])[1]
    graph.replay()
    results = [captured, dispatcher.linear(x[:1], weight), dispatcher.fp8_linear(x, fp8, scale)]
    results.append(dispatcher.linear(narrow, ones(256, 11528)))
    with lt_tuner.route_torch():
        results.append(narrow @ ones(256, 11528).T)
    print(*(round(each.float().mean().item()) for each in results))

def late():
    threading.main_thread().join()
    calls()

"""


@pytest.mark.parametrize("start", ["threading.Thread(target=late).start()", "atexit.register(calls)"])
def test_first_calls_work_after_the_main_thread_has_returned(start):
    done = python("-c", PROGRAM + start)
    assert (done.returncode, done.stdout) == (0, "512 512 512 11528 11528\n"), done.stderr
