import json

import pytest

from lt_tuner import dispatcher
from lt_tuner.dispatcher import plans
from lt_tuner.dispatcher.router import Router
from lt_tuner.store import cache_file
from lt_tuner.tuning.contest import run_job
from lt_tuner.tuning.messages import Ask, Job
from tests.unit import cpu_solvers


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
        job = Job(problem, Ask(**{"budget_s": 20, **ask}), stored)
        done = run_job(job, rig or cpu_solvers.CpuRig(), lambda message: None)
        cache_file.save(cache, cpu_solvers.TARGET, done.record)
        run.job, run.status = job, done.status
        return done.record

    return run


@pytest.fixture
def cpu_dispatcher(monkeypatch):
    """The public dispatcher, replaying the CPU solver's records."""
    router = Router(cpu_solvers.CpuRig().operations, lambda device: cpu_solvers.TARGET)
    monkeypatch.setattr(dispatcher, "_router", router)
    monkeypatch.setattr(plans, "_warned", set())
    return dispatcher
