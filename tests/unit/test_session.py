"""The parent and its real worker processes."""

import json

import pytest
import torch

from lt_tuner.errors import CacheError, NoGpuError
from lt_tuner.store.record import Reason
from lt_tuner.tuning.messages import SearchOptions
from lt_tuner.tuning.session import Session
from tests.helpers import integers, problem, python
from tests.unit.cpu_solvers import KIND, TARGET

# The real entry points, on the CPU rig, with no main guard.
ON_CPU = f"""
import functools
from lt_tuner.tuning import session, supervisor
supervisor.Supervisor.__init__ = functools.partialmethod(supervisor.Supervisor.__init__, kind={KIND!r})
session.Session.__init__ = functools.partialmethod(session.Session.__init__, kind={KIND!r})
"""
CLI_ON_CPU = ON_CPU + "from lt_tuner.commands import main; main()"


def stored_keys(cache):
    return list(json.loads((cache / TARGET.file_name).read_text())["records"])


def test_a_crash_and_a_hang_each_cost_one_candidate(solvers, cache):
    solvers(("right", 80), ("crashes", 1), ("right", 70), ("hangs", 2), ("right", 60))
    with Session(cache, kind=KIND) as session:
        (outcome,) = session.search([problem("8x8x64")], SearchOptions(30, hang_s=2))
    assert outcome.record.config["us"] == 60
    assert outcome.record.effort.rejected == {Reason.FAULTED: 1, Reason.HUNG: 1}
    assert outcome.record.effort.tried == 6


def test_each_problem_is_saved_as_it_ends_and_a_failure_stops_no_other(solvers, cache, cpu_dispatcher):
    solvers(("right", 50))
    problems = [problem("8x8x64"), problem("100000x100000x100000"), problem("4x8x64")]
    a, b = integers(8, 64), integers(64, 8)
    cpu_dispatcher.matmul(a, b)
    with Session(cache / "elsewhere", kind=KIND) as session:
        outcomes = session.search(problems, SearchOptions(5))
        assert next(outcomes).status == "tuned"
        assert stored_keys(cache / "elsewhere") == [problems[0].key]
        assert "too large for the card" in next(outcomes).failure
        assert next(outcomes).status == "tuned"
        assert [outcome.status for outcome in session.search(problems, SearchOptions(5))] == [
            "skipped",
            "failed",
            "skipped",
        ]
    assert torch.equal(cpu_dispatcher.matmul(a, b), a @ b)
    assert (cpu_dispatcher.stats()["hits"], cpu_dispatcher.stats()["misses"]) == (1, 1)


def test_a_cache_that_cannot_be_written_is_refused_before_the_search(solvers, tmp_path):
    solvers(("hangs", 1))
    (tmp_path / "file").write_text("mine")
    with Session(tmp_path / "file", kind=KIND) as session, pytest.raises(CacheError, match="not a directory"):
        next(session.search([problem("8x8x64")], SearchOptions(5)))


def test_a_worker_that_cannot_start_says_why(cache):
    with pytest.raises(NoGpuError, match="No module named 'no_such_rig'"):
        Session(cache, kind="no_such_rig:Device")


def test_search_from_a_script_with_no_main_guard(solvers, tmp_path):
    solvers(("right", 50), torch="drops_end_of_k")
    script = tmp_path / "script.py"
    script.write_text(f"""{ON_CPU}
import lt_tuner, torch
print("once")
try:
    lt_tuner.search([(8, 8, 64), "99999 99999 99999"], dtype=torch.bfloat16, layout="nt")
except lt_tuner.SearchError as error:
    print([record.problem.key for record in error.records], list(error.failures))
""")
    done = python(script, cwd=tmp_path)
    assert done.stdout == "once\n['matmul 8x8x64 bf16 nt'] ['matmul 99999x99999x99999 bf16 nt']\n"
    assert "LtTunerWarning: torch's default is WRONG on matmul 8x8x64" in done.stderr


def test_the_command_prints_a_table_or_json_and_exits_1_on_a_failure(solvers):
    solvers(("one_bit", 1), ("right", 50))
    done = python("-c", CLI_ON_CPU, "search", "--shape", "8x8x64", "--shape", "99999x99999x99999")
    assert done.returncode == 1
    row = next(line for line in done.stdout.splitlines() if line.startswith("matmul 8x8x64 fp16 nn"))
    assert row.split()[4:] == ["100.0", "50.0", "2.00x", "right"]
    assert "0 GB/s; 3 tried, 1 rejected; cuBLASLt's heuristic WRONG" in done.stdout
    assert "could not tune matmul 99999x99999x99999 fp16 nn: too large" in done.stderr
    again = python("-c", CLI_ON_CPU, "search", "--shape", "8x8x64", "--json")
    (result,) = json.loads(again.stdout)
    assert (again.returncode, result["status"], result["record"]["time_us"]) == (0, "skipped", 50)


def test_ctrl_c_loses_only_the_problem_in_hand(solvers, cache):
    solvers(("right", 50), ("presses_ctrl_c", 1), refuses_m=[4])
    # A job that a shell has put in the background starts with Ctrl-C ignored.
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){CLI_ON_CPU}"
    done = python("-c", script, "search", "--shape", "4x8x64", "--shape", "2x8x64")
    assert done.returncode == 130
    assert "matmul 4x8x64" in done.stdout
    progress, *others = done.stderr.splitlines()
    assert progress.startswith("[1/2]")
    assert others == [
        "interrupted: 1 of 2 are done; a rerun skips them",
        "note: matmul 4x8x64 fp16 nn: the CPU solver has nothing for this M",
    ]
    assert stored_keys(cache) == ["matmul 4x8x64 fp16 nn"]
