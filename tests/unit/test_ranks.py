"""Real torchrun processes on loopback."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers import problem, torchrun
from tests.unit.cpu_solvers import TARGET


@pytest.fixture
def search(solvers, cache):
    """Returns the process, the searches as (attempt, rank, M), and each rank's records."""
    solvers(("right", 50))

    def run(*arguments, restarts=0, **environment):
        done = torchrun("tests.unit.rank_main", "search", *arguments, restarts=restarts, **environment)
        log, files = cache.parent / "searches", [Path(f"{cache}-{rank}", TARGET.file_name) for rank in (0, 1)]
        searches = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
        return done, searches, [json.loads(each.read_text())["records"] for each in files if each.exists()]

    return run


def shapes(*ms):
    return [f"--shape={m}x16x64" for m in ms]


def test_ranks_share_the_problems_and_each_cache_gets_all_results(search):
    done, searches, (first, second) = search(*shapes(1, 2, 3, "5-16", 20, 21), "--json")
    assert done.returncode == 0, done.stderr
    assert sorted(m for _, _, m in searches) == [1, 2, 3, 8, 16, 20, 21]
    assert {rank for _, rank, _ in searches} == {0, 1}
    assert first == second
    assert sorted(each["key"] for each in json.loads(done.stdout)) == list(first)
    assert len(first) == 7


def test_a_warm_rank_hangs_no_other_and_a_failure_loses_nothing(search, tune, cache):
    for m in (1, 2):
        tune(problem(f"{m}x16x64"))
    shutil.copytree(cache, f"{cache}-1")
    done, searches, (first, second) = search(*shapes(1, 2), "--shape=99999x99999x99999")
    assert done.returncode == 1
    assert done.stderr.count("could not tune matmul 99999x99999x99999") == 1
    assert [m for _, _, m in searches] == [99999]
    assert first == second
    assert len(first) == 2


def test_a_restart_goes_on_from_what_was_saved(search):
    done, searches, (first, second) = search(*shapes(*range(1, 9)), restarts=1, DIES_AT_M="2")
    assert done.returncode == 0, done.stderr
    again = [m for attempt, _, m in searches if attempt == 1]
    # Besides the two smallest, at most the one that the other rank had in hand.
    assert 2 in again
    assert len(set(again) - {1, 2}) <= 1
    assert first == second
    assert len(first) == 8


def test_ranks_with_different_problems_say_so(search):
    done, searches, _ = search("--shape=1RANKx16x64")
    assert (done.returncode, searches) == (1, [])
    assert "the ranks were given different problems" in done.stderr
