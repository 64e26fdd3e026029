"""What the plugin does before it needs vLLM's own classes. tests/engines has the rest."""

import sys
from types import ModuleType

import pytest

from lt_tuner.integrations import vllm as plugin
from lt_tuner.problems.workload_entry import WorkloadEntry, costliest_first, merged
from lt_tuner.programs.misses import in_ranges
from tests.helpers import problem, python


@pytest.fixture
def worker_class(monkeypatch):
    """The worker of a vLLM that has none of the other names."""
    modules = {name: ModuleType(name) for name in ("vllm", "vllm.v1.worker.worker_base")}
    modules["vllm"].__version__ = "9.0"
    worker = modules["vllm.v1.worker.worker_base"].WorkerBase = type(
        "Worker", (), {"__init__": lambda self: None}
    )
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return worker


def test_when_it_is_off_it_imports_neither_torch_nor_vllm():
    script = (
        "import sys, lt_tuner.integrations.vllm as plugin; plugin.register();"
        "print({'torch', 'vllm'} & set(sys.modules))"
    )
    assert python("-c", script).stdout == "set()\n"


def test_it_stands_aside_with_one_line_where_hooks_have_moved(worker_class, monkeypatch, caplog):
    monkeypatch.setenv(plugin.VARIABLE, "1")
    plugin.register()
    plugin.register()
    assert vars(worker_class()) == {}
    (line,) = caplog.messages
    assert line.startswith("lt-tuner stands aside, as vLLM 9.0 has moved a hook: cannot import name")


@pytest.mark.parametrize(("value", "lines"), [("0", 0), ("", 0), ("perhaps", 1)])
def test_only_a_clear_yes_turns_it_on(worker_class, monkeypatch, caplog, value, lines):
    stock = worker_class.__init__
    monkeypatch.setenv(plugin.VARIABLE, value)
    plugin.register()
    assert (worker_class.__init__, len(caplog.messages)) == (stock, lines)


def test_captured_sizes_are_tuned_first_and_in_ranges_of_their_own():
    sizes = [(m, True) for m in range(8, 129, 8)] + [(130, False), (8192, False)]
    entries = [
        WorkloadEntry(problem((m, 4096, 4096), layout="nt"), 32, is_captured=each) for m, each in sizes
    ]
    order = [each.problem.shape for each in costliest_first(merged(in_ranges(entries)))]
    assert order == ["8-128x4096x4096", "8192x4096x4096", "130x4096x4096"]
