from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from lt_tuner import dispatcher as public_dispatcher
from lt_tuner.integrations.inductor import BACKEND, SHOW_VARIABLE
from lt_tuner.tuning.messages import SearchOptions
from lt_tuner.tuning.session import Session


@pytest.fixture(scope="session", autouse=True)
def gpu(request):
    if not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seed():
    """So that a test's data does not depend on the tests before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("gpu-cache")


@pytest.fixture(scope="session")
def search(gpu, shared_cache):
    """Tunes one problem briefly. All tests share one worker, and the records that it has made."""
    with Session(shared_cache) as session:

        def run(problem, budget_s=0.2, **ask):
            (outcome,) = session.search([problem], SearchOptions(budget_s, **ask))
            return outcome

        yield run


@pytest.fixture
def tune(search):
    def run(problem, **keywords):
        outcome = search(problem, **keywords)
        assert outcome.record, outcome.failure
        return outcome.record

    return run


@pytest.fixture
def dispatcher(shared_cache):
    public_dispatcher.configure(cache=shared_cache, strict=False)
    public_dispatcher.stats(reset=True)
    return public_dispatcher


@pytest.fixture
def compiled(monkeypatch):
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setenv(SHOW_VARIABLE, "1")
    with torch.no_grad():
        yield partial(torch.compile, backend=BACKEND, fullgraph=True)
