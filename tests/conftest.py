import os

import pytest
from hypothesis import settings

from lt_tuner.cuda import nvrtc
from lt_tuner.store import locations

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, with no GPU")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One for the whole run, unless the caller has named one."""
    os.environ.setdefault(nvrtc.CACHE_VARIABLE, str(tmp_path_factory.mktemp("kernels")))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, which keeps every test away from the user's own."""
    directory = tmp_path / "cache"
    monkeypatch.setenv(locations.CACHE_VARIABLE, str(directory))
    monkeypatch.delenv("LT_TUNER_STRICT", raising=False)
    locations.forget_searches()
    return directory
