"""What `report` and `export` say of a workload's problems that have no record."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lt_tuner.problems.workload_entry import CallCounts, WorkloadEntry
from lt_tuner.store import cache_file
from tests.helpers import problem
from tests.unit.records import H200, record, run, store

WORKLOAD = "shape,gpu_us\n1x64x64,10\n2x64x64,20\n3x64x64,40\n8x32x32,25\n9x32x32,5\n"
SAID = "Records are missing for 3 of the workload's 5 problems, or 70% of its time."


@pytest.fixture
def workload(tmp_path, cache):
    store(cache, record("1x64x64"), record("2x64x64"), record("7x7x7"))
    (file := tmp_path / "workload.csv").write_text(WORKLOAD)
    return file


@pytest.mark.parametrize("command", [["report"], ["export"], ["export", "--format", "markdown"]])
def test_the_gaps_are_named_with_their_share(capfd, workload, command):
    _, out, errors = run(capfd, *command, "--from", workload, "--out", "-")
    assert SAID in errors
    assert [line.split()[:3] for line in errors.splitlines()[1:4]] == [
        ["40%", "matmul", "3x64x64"],
        ["25%", "matmul", "8x32x32"],
        ["5%", "matmul", "9x32x32"],
    ]
    is_csv = command == ["export"]
    assert (SAID in out.replace("&#39;", "'"), "8x32x32" in out) == (not is_csv, not is_csv)


def test_a_range_lacks_only_some_values_of_m(capfd, workload):
    workload.write_text("1-8x64x64")
    errors = run(capfd, "export", "--from", workload)[2]
    assert "1 of the workload's 1 problem, or an estimated 75% of its time" in errors
    assert "matmul 3-8x64x64" in errors


def test_a_covered_workload_gets_no_warning(capfd, workload):
    workload.write_text("1-2x64x64")
    _, out, errors = run(capfd, "export", "--format", "md", "--from", workload)
    assert ("Every problem of the workload (1) has a record." in out, errors) == (True, "")


def test_thousands_of_values_of_m_take_seconds(capfd, workload, cache):
    cache_file.save(cache, H200, *(record(f"{m}x512x512") for m in range(1, 2001)))
    workload.write_text("\n".join(f"{m}x512x512" for m in range(1, 2001)))
    started = time.process_time()
    assert run(capfd, "export", "--from", workload)[1].count("x512x512") == 2000
    assert time.process_time() - started < 10


SPANS = st.tuples(st.integers(1, 30), st.integers(0, 9)).map(lambda each: (each[0], sum(each)))


@given(st.lists(st.tuples(SPANS, st.integers(1, 10**6))), SPANS)
def test_call_counts_are_spread_over_ranges(given_counts, asked):
    entries = [WorkloadEntry(problem("1x8x8").between(*span), count) for span, count in given_counts]
    wanted = problem("1x8x8").between(*asked)
    expected = sum(e.count * len(e.problem.shared_rows(wanted)) / len(e.problem.rows) for e in entries)
    assert CallCounts(entries).of(wanted) == pytest.approx(expected, rel=1e-9, abs=0)
