"""Ranges of M and several ranks, with the real solvers."""

import json

import pytest
import torch
import torch.nn.functional as F

from lt_tuner.problems.rules import over_range
from tests.format_data import exact_weight
from tests.four_bit_data import case_of
from tests.gpu.pinning import GPU, needs_hopper
from tests.helpers import exact_linear, integers, padded, problem, torchrun


@pytest.mark.parametrize(
    ("n", "k", "epilogue"), [(520, 1032, "bias"), (256, 11528, "none"), (1001, 264, "none")], ids=str
)
def test_every_m_in_a_range_is_an_exact_hit(tune, dispatcher, n, k, epilogue):
    tune(problem((range(5, 65), n, k), layout="nt", epilogue=epilogue))
    weight, bias = integers(n, k, device=GPU), integers(n, device=GPU) if epilogue == "bias" else None
    for m in range(5, 65):
        x = integers(m, k, device=GPU)
        assert torch.equal(dispatcher.linear(x, weight, bias), exact_linear(x, weight, bias))
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (60, 0)


def test_a_wide_stretch_hits_at_every_m(tune, dispatcher):
    tune(problem("620-768x264x520", layout="nt"))
    x, weight = integers(768, 520, device=GPU), integers(264, 520, device=GPU)
    expected = exact_linear(x, weight)
    assert all(torch.equal(dispatcher.linear(x[:m], weight), expected[:m]) for m in range(620, 769))
    assert dispatcher.stats()["misses"] == 0


def test_ranges_of_scaled_and_4_bit_products(tune, dispatcher):
    tune(problem("17-32x256x512", dtype="fp8", scale_mode="row"))
    tune(four_bit := problem("17-48x264x512", op="q4k_linear"))
    b = integers(256, 512, dtype=torch.float8_e4m3fn, device=GPU)
    for m in range(17, 33):
        a = integers(m, 512, dtype=b.dtype, device=GPU)
        scales = 2.0 ** integers(m, 1, dtype=torch.float32, device=GPU), torch.ones(1, 256, device=GPU)
        expected = (exact_linear(a, b, dtype=torch.float32) * scales[0]).bfloat16()
        assert torch.equal(dispatcher.scaled_matmul(a, b.T, *scales), expected)
        case = case_of(four_bit.at(2 * m - 17), GPU)
        assert torch.equal(case.run(dispatcher), case.expected)
    assert dispatcher.stats()["misses"] == 0


def test_a_range_that_matches_torch(tune, dispatcher):
    tune(problem("17-32x1032x2048", layout="nt", dtype="bf16"), match_torch=True)
    x, weight = (torch.randn(rows, 2048, device=GPU).bfloat16() for rows in (32, 1032))
    for m in range(17, 33):
        assert torch.equal(dispatcher.linear(x[:m], weight), F.linear(x[:m], weight))
    assert dispatcher.stats()["hits"] == 16


def test_a_rows_bits_depend_neither_on_m_nor_on_its_place(search, dispatcher):
    outcome = search(over_range(problem("100x512x4104", layout="nt", dtype="bf16"), 1, batch_invariant=True))
    assert outcome.status == "tuned", outcome.failure
    assert all(record.interval.invariance_cost >= 1 for record in outcome.records)
    x, weight = (torch.randn(rows, 4104, device=GPU).bfloat16() for rows in (100, 512))
    whole = dispatcher.linear(x, weight)
    for m in range(1, 100):
        rows = torch.randperm(100, device=GPU)[:m]
        assert torch.equal(dispatcher.linear(x[rows], weight), whole[rows])
        assert torch.equal(dispatcher.linear(padded(x[rows]), weight), whole[rows])
    assert dispatcher.stats()["misses"] == 0


@needs_hopper
def test_a_quantised_rows_bits_depend_neither_on_m_nor_on_its_place(search, dispatcher):
    tuned = problem("70x264x4096", op="int4_linear", dtype="bf16")
    outcome = search(over_range(tuned, 1, batch_invariant=True))
    assert outcome.status == "tuned", outcome.failure
    weight, _ = exact_weight("int4", tuned.n, tuned.k, 1.0, GPU)
    x = torch.randn(tuned.m, tuned.k, device=GPU).bfloat16()
    whole = dispatcher.linear(x, weight)
    for m in range(1, tuned.m):
        rows = torch.randperm(tuned.m, device=GPU)[:m]
        assert torch.equal(dispatcher.linear(x[rows], weight), whole[rows])
    assert dispatcher.stats()["misses"] == 0


def test_two_ranks_under_torchrun(dispatcher, cache):
    """On one GPU, so that any machine can run it. Their timings disturb each other."""
    options = ["--shape=1-8x136x264", "--op=linear", "--budget=0.3", "--device=0", "--json"]
    done = torchrun("lt_tuner", "search", *options)
    assert done.returncode == 0, done.stderr
    assert {each["status"] for each in json.loads(done.stdout)} == {"tuned"}
    dispatcher.configure(cache=cache)
    x, weight = integers(8, 264, device=GPU), integers(136, 264, device=GPU)
    for m in range(1, 9):
        assert torch.equal(dispatcher.linear(x[:m], weight), exact_linear(x[:m], weight))
    assert dispatcher.stats()["hits"] == 8
