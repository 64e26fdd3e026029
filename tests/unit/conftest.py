import copy
import json
from collections import deque
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.utils import make_boxed_func

from lt_tuner import dispatcher
from lt_tuner.dispatcher import plans
from lt_tuner.dispatcher.core import Dispatcher
from lt_tuner.integrations import inductor as backend
from lt_tuner.ops import OPERATIONS
from lt_tuner.store import cache_file
from lt_tuner.tuning import supervisor
from lt_tuner.tuning.messages import FreshnessQuery, Job, SearchOptions
from lt_tuner.tuning.worker.main import answer
from lt_tuner.tuning.worker.search import answer_query, run_job
from tests.helpers import use_dispatcher
from tests.unit import cpu_solvers
from tests.unit.records import run


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Here and in workers. Threads that share a core stall a tiny product for milliseconds of its budget."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def solvers(monkeypatch):
    """Sets the CPU solver's configs, as (behaviour, microseconds[, workspace bytes]), and other settings."""

    def configure(*configs, **settings):
        monkeypatch.setenv(cpu_solvers.VARIABLE, json.dumps({"configs": configs, **settings}))

    return configure


@pytest.fixture
def tune(cache):
    """Runs the real search in this process, and stores its winner."""

    def run(problem, stored=None, rig=None, **ask):
        job, rig = (
            Job(problem, SearchOptions(**{"budget_s": 20, **ask}), stored),
            rig or cpu_solvers.CpuDevice(),
        )
        done = answer_query(FreshnessQuery(job.options, (stored,) if stored else ()), rig)
        if not done.records:
            done = run_job(job, rig, lambda message: None)
        cache_file.save(cache, cpu_solvers.TARGET, *done.records)
        run.job, run.status, run.records = job, done.status, done.records
        return done.records[-1]

    return run


@pytest.fixture
def cpu_dispatcher(monkeypatch):
    """The public dispatcher, replaying the CPU solver's records."""
    router = Dispatcher(cpu_solvers.CpuDevice().operations, lambda device: cpu_solvers.TARGET)
    use_dispatcher(monkeypatch, router)
    monkeypatch.setattr(plans, "_warned", set())
    return dispatcher


class LocalWorker:
    """Answers in this process, since a real worker takes seconds to start. No plan may crash or hang."""

    def __init__(self, rig, device):
        self._rig, self._messages = cpu_solvers.CpuDevice(), deque()
        self.target = self._rig.target

    def send(self, request):
        self._messages.append(answer(copy.deepcopy(request), self._rig, self._messages.append))

    def receive(self, limit_s):
        return self._messages.popleft()

    def close(self):
        pass


@pytest.fixture
def no_worker(monkeypatch):
    monkeypatch.setattr(supervisor, "Worker", LocalWorker)


@pytest.fixture
def command(no_worker, monkeypatch, capsys):
    """Runs the command line in this process, on the CPU rig."""
    monkeypatch.setitem(OPERATIONS, "matmul", cpu_solvers.CpuMatmul())

    return partial(run, capsys)


@pytest.fixture
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setenv(backend.SHOW_VARIABLE, "1")


@pytest.fixture
def nodes():
    """Those of the graphs that `compiled` has run."""
    return []


@pytest.fixture
def compiled(monkeypatch, nodes):
    """Runs Inductor's passes, and then the graph as it is, since generating its code takes minutes."""

    def as_it_is(module, example_inputs, **settings):
        nodes.extend(module.graph.nodes)
        return make_boxed_func(module.forward)

    monkeypatch.setattr(backend, "compile_fx", partial(backend.compile_fx, inner_compile=as_it_is))
    with torch._functorch.config.patch(enable_autograd_cache=False), torch.no_grad():
        yield partial(torch.compile, backend="lt_tuner", fullgraph=True)
