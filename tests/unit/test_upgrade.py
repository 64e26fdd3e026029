"""`lt-tuner search --upgrade`, and the counts that a search stores."""

import json

import pytest

import lt_tuner
from tests.unit.cpu_solvers import TARGET

NEWER = {"cublaslt": 130200}


@pytest.fixture
def old(solvers, command, cache):
    solvers(("right", 50))
    command("search", *(each for m in range(1, 6) for each in ("--shape", f"{m}x8x64")))
    return cache / TARGET.file_name


def changes(done):
    return {row["record"]["problem"]["m"]: row["change"] for row in json.loads(done.out)}


def test_old_winners_are_tried_first_verified_and_timed_again(old, solvers, command, cache):
    content = old.read_bytes()
    at = {"2": {"50": ("right", 90)}, "3": {"50": ("one_bit", 1)}, "4": {"torch": ("one_bit", 1)}}
    solvers(("right", 70), target=NEWER, at={**at, "5": {"50": ("right", 55)}})
    done = command("search", "--upgrade", cache, "--json")
    assert changes(done) == {
        1: "same plan",
        2: "new plan; the old one now takes 90.0",
        3: "the old plan is rejected: wrong (1 of 24 outputs are off on exact data)",
        4: "same plan; torch was right and is wrong",
        5: "same plan",
    }
    times = [(row["before"]["time_us"], row["record"]["time_us"]) for row in json.loads(done.out)]
    assert times == [(50, 50), (50, 70), (50, 70), (50, 50), (50, 55)]
    assert old.read_bytes() == content
    assert command("check").status == 0
    again = command("search", "--upgrade", cache)
    assert (again.out.count("already upgraded"), "+40%" in again.out) == (5, True)


def test_a_plan_that_the_library_has_dropped(old, solvers, command):
    solvers(("right", 70), target=NEWER, gone=[50])
    assert set(changes(command("search", "--upgrade", old, "--json")).values()) == {
        "the old plan is gone: no such algorithm"
    }


def test_an_upgrade_in_place_keeps_the_old_file(old, solvers, command):
    content = old.read_bytes()
    solvers(version="2", slowdown=1.02)
    with pytest.warns(lt_tuner.LtTunerWarning, match="kept as .*old-1"):
        records = lt_tuner.search(upgrade=old, quiet=True)
    assert {(each.solver_version, each.time_us) for each in records} == {("2", 51)}
    assert old.with_suffix(".old-1").read_bytes() == content
    solvers(version="2")
    assert set(changes(command("search", "--upgrade", old, "--json")).values()) == {"same plan"}


def test_ranges_counts_and_promises_carry_over(solvers, command, cache, tmp_path):
    solvers(("as_torch", 50), torch="as_torch")
    (tmp_path / "shapes.csv").write_text("m,n,k,count\n5-12,8,64,16\n20,8,64,7\n")
    command("search", "--from", tmp_path / "shapes.csv", "--dtype", "fp32", "--match-torch")
    solvers(("right", 50))  # in float64, since a CPU's fp32 bits may depend on M
    assert command("search", "--shape", "1-4x16x64", "--batch-invariant").status == 0
    solvers(("right", 10), torch="as_torch", target={"card": "Other"})
    records = lt_tuner.search(upgrade=cache, cache=tmp_path / "new", quiet=True)
    found = {each.problem.key: (each.config["us"], each.calls) for each in records}
    assert found.pop("matmul 20x8x64 fp32 nn") == (50, 7)
    assert found.pop("matmul 5-8x8x64 fp32 nn") == found.pop("matmul 9-12x8x64 fp32 nn") == (50, 8)
    assert all(key.endswith("batch_invariant") for key in found)
    assert sum(len(each.problem.rows) for each in records) == 13


@pytest.mark.parametrize(("content", "cause"), [(None, "there is no cache"), ("{", "cut short")])
def test_a_source_that_is_no_cache(command, tmp_path, content, cause):
    if content:
        (tmp_path / "old.json").write_text(content)
    done = command("search", "--upgrade", tmp_path / "old.json")
    assert (done.status, cause in done.err) == (2, True)
