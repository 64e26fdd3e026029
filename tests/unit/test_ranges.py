"""Ranges of M, from their spelling to their replay, over the CPU solvers."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lt_tuner import InputError, LtTunerWarning
from lt_tuner.problems import ProblemOptions
from lt_tuner.problems.ranges import parse_tokens, stretches
from lt_tuner.problems.rules import over_range
from lt_tuner.problems.workload_entry import WorkloadEntry
from lt_tuner.store import cache_file
from lt_tuner.tuning.agenda import agenda, with_total_budget
from lt_tuner.tuning.messages import SearchOptions
from lt_tuner.tuning.session import Session
from lt_tuner.workloads import Workload
from tests.helpers import exact_linear, integers, padded, problem
from tests.unit.cpu_solvers import KIND, TARGET


def linear(rows, dtype="fp16", invariant=False):
    tuned = problem(f"{rows}x24x64", layout="nt", dtype=dtype)
    return over_range(tuned, tuned.rows.start, True) if invariant else tuned


def intervals(records):
    return [(each.problem.first_m, each.problem.m, each.config.get("us", "torch")) for each in records]


def search(cache, *problems, **ask):
    with Session(cache, kind=KIND) as session:
        return list(session.search(problems, SearchOptions(**{"budget_s": 5, **ask})))


def stored(cache):
    return [key.split()[1] for key in json.loads((cache / TARGET.file_name).read_text())["records"]]


@pytest.mark.parametrize(
    "shape",
    ["1-512x64x32", "1 \u2013 512 × 64 × 32", "(1..512, 64, 32)", "1:512 64 32", (range(1, 513), 64, 32)],
)
def test_spellings_of_a_range(shape):
    assert problem(shape).key == "matmul 1-512x64x32 fp16 nn"


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("9-8x8x8", {}, "must rise"),
        ("0-8x8x8", {}, "positive"),
        ("8x1-8x8", {}, "whole number"),
        ("1-99999x8x8", {}, "the limit is 16,384"),
        ("1-8x8x8", {"batch": 2}, "one row-major matrix"),
        ("1-8x8x8", {"layout": "tn"}, "one row-major matrix"),
        ("1-8x128x128", {"scale_mode": "mxfp8"}, "scales depends on M"),
        ("1-8x8", {"op": "cumsum"}, "not a number of tokens"),
        ((range(1, 9, 2), 8, 8), {}, "steps of 1"),
    ],
)
def test_ranges_that_are_refused(shape, options, message):
    with pytest.raises(InputError, match=message):
        problem(shape, **options)


def test_tokens():
    assert parse_tokens("1, 8 16 - 32") == parse_tokens([1, "8", range(16, 33)])
    assert parse_tokens("16-32") == [range(16, 33)]
    for bad in ("", "many", "8-1", "1-", "-1"):
        with pytest.raises(InputError):
            parse_tokens(bad)


@given(st.integers(1, 16384), st.integers(0, 16384))
def test_stretches_hold_each_m_once_and_none_is_far_below_its_searched_m(first, more):
    whole = linear(f"{first}-{min(first + more, 16384)}")
    parts = list(stretches(whole))
    assert [m for part in parts for m in part.rows] == list(whole.rows)
    assert all(2 * part.first_m > part.m for part in parts)


def test_the_costliest_come_first_and_share_the_total_budget():
    small, often, large = problem("1x64x64"), problem("2x64x64"), problem("1-4x8192x8192")
    problems = agenda([WorkloadEntry(small), WorkloadEntry(often, 1000), WorkloadEntry(large)])
    assert [each.shape.split("x")[0] for each in problems] == ["2", "1", "2", "3-4", "1"]
    assert problems[0] == often
    budgets = [
        with_total_budget(total, SearchOptions(8), problems, gpus).budget_s
        for total, gpus in ((999, 1), (10, 1), (10, 2), (3, 1))
    ]
    assert budgets == pytest.approx([8, 1.8, 3.6, 1])


def test_batch_invariance_joins_the_values_of_m():
    workload = Workload(shapes=["8x16x16", "1x16x16", "32x16x16", "4x32x16"], batch_invariant=True)
    assert [each.problem.key for each in workload.entries(ProblemOptions())] == [
        "matmul 1-32x16x16 fp16 nn batch_invariant",
        "matmul 4-4x32x16 fp16 nn batch_invariant",
    ]


def test_a_plan_serves_no_m_at_which_it_is_wrong_or_slower_than_torch(solvers, tune):
    at = {
        40: {"50": ["one_bit", 50]},
        44: {"50": ["overruns_output", 50]},
        48: {"50": ["sums_in_16_bits", 50]},
    }
    solvers(("right", 50), ("right", 60), at={**at, 52: {"torch": ["right", 45]}, 56: {"50": ["right", 61]}})
    tune(linear("33-64"))
    assert intervals(tune.records) == [
        *[(33, 39, 50), (40, 40, 60), (41, 43, 50), (44, 44, 60), (45, 47, 50), (48, 48, 60), (49, 51, 50)],
        *[(52, 52, "torch"), (53, 64, 50)],
    ]
    evidence = tune.records[-1].interval
    assert (evidence.searched_at, evidence.timed, evidence.lowest_gain) == (
        64,
        12,
        pytest.approx(100 / 61, 1e-3),
    )


def test_any_m_in_a_range_hits_and_torch_is_shunned_only_where_it_is_wrong(solvers, tune, cpu_dispatcher):
    solvers(("right", 150), at={48: {"torch": ["drops_end_of_k", 100]}})
    tune(linear("33-64"))
    assert intervals(tune.records) == [(33, 47, "torch"), (48, 48, 150), (49, 64, "torch")]
    weight = integers(24, 64)
    for x in (integers(32, 64), integers(33, 64), integers(6, 8, 64), integers(64, 64), integers(65, 64)):
        assert torch.equal(cpu_dispatcher.linear(x, weight), exact_linear(x, weight))
    assert (cpu_dispatcher.stats()["hits"], cpu_dispatcher.stats(reset=True)["misses"]) == (3, 2)
    for m in (47, 48):
        cpu_dispatcher.linear(integers(m, 64).requires_grad_(), weight)
    assert cpu_dispatcher.stats()["reasons"] == {"torch is wrong here: computed in float64": 1}


def test_a_long_range_is_verified_at_every_m_though_timed_at_some(solvers, tune):
    at = {140: {"50": ["unwritten", 50]}, 151: {"50": ["sums_in_16_bits", 50]}, 172: {"50": ["right", 120]}}
    solvers(("right", 50), at=at)
    tune(linear("129-192"))
    assert intervals(tune.records) == [
        *[(129, 139, 50), (140, 140, "torch"), (141, 150, 50), (151, 151, "torch"), (152, 167, 50)],
        *[(168, 176, "torch"), (177, 192, 50)],
    ]
    assert sum(each.interval.timed for each in tune.records) == 14


def test_in_a_wide_stretch_every_winner_is_exact_and_imprecision_spreads_to_its_neighbours(solvers, tune):
    at = {
        600: {"50": ["one_bit", 50]},
        601: {"50": ["overruns_output", 50], "torch": ["drops_end_of_k", 100]},
    }
    solvers(("right", 50), ("right", 60), at={**at, 734: {"50": ["sums_in_16_bits", 50]}})
    tune(linear("513-768"))
    winners = {m: winner for first, last, winner in intervals(tune.records) for m in range(first, last + 1)}
    assert list(winners) == list(range(513, 769))
    assert [m for m, winner in winners.items() if winner != 50] == [600, 601, *range(718, 751)]


@pytest.mark.parametrize(("first", "odd", "last"), [(5, 7, 8), (513, 600, 644)])
def test_match_torch_holds_at_every_m(solvers, tune, first, odd, last):
    solvers(("as_torch", 50), torch="as_torch", at={odd: {"50": ["other_order", 50]}})
    tune(linear(f"{first}-{last}", "fp32"), match_torch=True)
    assert intervals(tune.records) == [(first, odd - 1, 50), (odd, odd, "torch"), (odd + 1, last, 50)]


def test_a_gap_gets_a_search_of_its_own_and_a_crash_costs_one_candidate(solvers, cache):
    wrong = {name: ["drops_end_of_k", 1] for name in ("torch", "50", "51", "52")}
    configs = [("right", us) for us in (50, 51, 52, 90)]
    solvers(*configs, at={6: wrong, 14: {"50": ["crashes", 1]}})
    low, high = search(cache, linear("5-8"), linear("9-16"))
    assert intervals(low.records) == [(5, 5, 50), (6, 6, 90), (7, 8, 50)]
    assert intervals(high.records) == [(9, 16, 51)]


@pytest.mark.usefixtures("no_worker")
def test_a_rerun_skips_and_a_new_search_replaces_the_old_intervals(solvers, cache):
    solvers(("right", 50), at={12: {"50": ["one_bit", 1]}})
    outcomes = search(cache, linear("9-16"))
    assert [each.status for each in (*outcomes, *search(cache, linear("10-13")))] == ["tuned", "skipped"]
    assert sorted(stored(cache)) == ["12-12x24x64", "13-16x24x64", "9-11x24x64"]
    solvers(("right", 50), version="2")
    assert search(cache, linear("9-16"))[0].status == "tuned"
    assert stored(cache) == ["9-16x24x64"]


@pytest.mark.usefixtures("no_worker")
def test_past_the_total_budget_only_what_is_already_tuned_is_reported(solvers, cache, tune):
    solvers(("right", 50))
    tune(linear(2))
    assert [each.status for each in search(cache, linear(1), linear(2), deadline=0)] == [
        "deferred",
        "skipped",
    ]


@pytest.mark.usefixtures("no_worker")
def test_a_rows_bits_are_the_same_at_every_m_and_the_cost_is_known(solvers, cache, tune, cpu_dispatcher):
    fast_when_small = {m: {"70": ["other_order", 20], "60": ["right", 40]} for m in range(1, 5)}
    solvers(("order_by_place", 10), ("right", 50), ("right", 60), ("other_order", 70), at=fast_when_small)
    tune(linear(3, "fp32"))  # a faster plan for one M, which must not be used
    (outcome,) = search(cache, linear("1-12", "fp32", invariant=True))
    assert intervals(outcome.records) == [(1, 1, 60), (2, 2, 60), (3, 4, 60), (5, 8, 50), (9, 12, 50)]
    assert [each.interval.invariance_cost for each in outcome.records[1:]] == [4, 4, 5, 5]
    x, weight = torch.randn(12, 64), torch.randn(24, 64)
    whole = cpu_dispatcher.linear(x, weight)
    for m in range(1, 12):
        for view in (torch.clone, padded, lambda rows: rows.T.contiguous().T):
            assert torch.equal(cpu_dispatcher.linear(view(x[-m:]), weight), whole[-m:])
    assert cpu_dispatcher.stats()["misses"] == 0


@pytest.mark.usefixtures("no_worker")
def test_one_batch_invariant_range_grows_to_hold_the_next(solvers, cache):
    solvers(("right", 150))
    asked = [linear(rows, invariant=True) for rows in ("1-3", "2-3", "6-8")]
    assert [search(cache, each)[0].status for each in asked] == ["tuned", "skipped", "tuned"]
    assert stored(cache) == ["1-1x24x64", "2-2x24x64", "3-4x24x64", "5-8x24x64"]
    with pytest.warns(LtTunerWarning, match="prefers this cache's batch-invariant range"):
        search(cache, linear(7))


@pytest.mark.usefixtures("no_worker")
def test_batch_invariance_that_cannot_be_had_stores_nothing(solvers, cache):
    solvers(("right", 50), at={3: {"50": ["other_order", 50]}})
    (outcome,) = search(cache, linear("1-8", "fp32", invariant=True))
    assert outcome.failure == "at M = 3: no plan gives a row the same bits at every M and in every place"
    assert cache_file.read(cache / TARGET.file_name) is None


def test_an_interval_that_was_widened_by_hand_is_refused(solvers, tune, cache, cpu_dispatcher):
    solvers(("right", 50))
    tune(linear("5-8"))
    path = cache / TARGET.file_name
    path.write_text(path.read_text().replace("5-8x", "1-8x").replace('"first_m": 5', '"first_m": 1'))
    with pytest.warns(LtTunerWarning, match="changed after it was verified"):
        cpu_dispatcher.linear(integers(2, 64), integers(24, 64))
    assert cpu_dispatcher.stats()["reasons"] == {"refused record": 1}
