"""Replay, over the CPU solver."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import lt_tuner
from lt_tuner.adapters.pytorch import tf32
from lt_tuner.dispatcher import core as router
from lt_tuner.dispatcher import counts
from lt_tuner.dispatcher.fast_path import guard_for
from lt_tuner.ops.call import Miss
from lt_tuner.store import cache_file
from tests.helpers import exact_linear, integers, offset, padded, problem, python
from tests.unit.cpu_solvers import TARGET
from tests.views import VIEWS

M, N, K = 8, 24, 64
LINEAR = problem((M, N, K), dtype="bf16", layout="nt", epilogue="bias")


def operands(dtype=torch.bfloat16):
    return integers(M, K, dtype=dtype), integers(N, K, dtype=dtype), integers(N, dtype=dtype)


def outcome(dispatcher):
    stats = dispatcher.stats(reset=True)
    return {**({"hit": stats["hits"]} if stats["hits"] else {}), **stats["reasons"]}


@pytest.fixture
def tuned(solvers, tune, cpu_dispatcher):
    solvers(("right", 50))
    tune(LINEAR)
    return cpu_dispatcher


@pytest.fixture
def torch_is_wrong(solvers, tune, cpu_dispatcher, monkeypatch):
    """A record says that torch is wrong at this shape, and in 16 bits it really is."""
    solvers(("right", 500), torch="drops_end_of_k")
    tune(LINEAR)
    linear = F.linear

    def faulty(x, weight, bias=None):
        result = linear(x, weight, bias)
        return result + 64 if result.dtype == torch.bfloat16 else result

    monkeypatch.setattr(F, "linear", faulty)
    return cpu_dispatcher


def test_a_hit_runs_the_stored_plan(tuned, tune, cache):
    x, weight, bias = operands()
    assert torch.equal(tuned.linear(x, weight, bias), exact_linear(x, weight, bias))
    assert outcome(tuned) == {"hit": 1}
    cache_file.save(cache, TARGET, tune(LINEAR).model_copy(update={"config": {"does": "one_bit", "us": 1}}))
    tuned.reload()
    assert (tuned.linear(x, weight, bias) != exact_linear(x, weight, bias)).sum() == 1


def test_leading_dimensions_fold_into_m(tuned):
    x, weight, bias = operands()
    result = tuned.linear(x.view(2, 4, K), weight, bias)
    assert torch.equal(result, exact_linear(x, weight, bias).view(2, 4, N))
    assert result.is_contiguous()
    assert outcome(tuned) == {"hit": 1}


def test_other_options_on_the_same_shape_miss_with_their_keys(tuned):
    x, weight, bias = operands()
    tuned.linear(x, weight)
    tuned.linear(x, weight, bias, activation="relu")
    tuned.linear(x, weight, bias, out_dtype=torch.float32)
    tuned.linear(x, weight.t().contiguous().t(), bias)
    tuned.linear(*operands(torch.float16))
    assert tuned.stats() == {
        "hits": 0,
        "misses": 5,
        "defaults": 0,
        "reasons": {Miss.NO_RECORD: 5},
        "problems": {
            "matmul 8x24x64 bf16 nt": 1,
            "matmul 8x24x64 bf16 nt bias_relu": 1,
            "matmul 8x24x64 bf16 nt out=fp32 bias": 1,
            "matmul 8x24x64 bf16 nn bias": 1,
            "matmul 8x24x64 fp16 nt bias": 1,
        },
    }


@pytest.mark.parametrize(
    ("view", "in_place", "otherwise"),
    [
        (lambda x, w, b: (padded(x), w, b), "hit", "hit"),
        (lambda x, w, b: (torch.cat([x + 1, x], 1)[:, K:].view(2, 4, K), w, b), "hit", "hit"),
        (lambda x, w, b: (torch.stack([x + 1, x - 1, x], 1)[:, -1:], w, b), "hit", "hit"),
        (lambda x, w, b: (padded(x, 24), padded(w), b), "hit", Miss.VIEW),
        (lambda x, w, b: (padded(x, 4), w, b), Miss.VIEW, Miss.VIEW),
        (lambda x, w, b: (torch.cat([x, x], 1)[:, 4 : K + 4], w, b), Miss.MISALIGNED, "hit"),
        (lambda x, w, b: (padded(torch.cat([x.view(2, 4, K)] * 2, 1))[:, :4], w, b), Miss.VIEW, Miss.VIEW),
    ],
    ids=[
        "padded",
        "columns",
        "last tokens",
        "weight too",
        "unaligned rows",
        "unaligned start",
        "uneven rows",
    ],
)
def test_aligned_rows_with_gaps_are_read_in_place_or_only_x_is_copied(
    tuned, solvers, view, in_place, otherwise
):
    tensors = view(*operands())
    for dense_only, expected in ((False, in_place), (True, otherwise)):
        solvers(dense_only=dense_only)
        tuned.reload()
        for _ in range(3):  # the third takes the fast path
            assert torch.equal(tuned.linear(*tensors), exact_linear(*tensors))
        assert outcome(tuned) == {expected: 3}


def test_a_plan_that_matches_torch_leaves_padded_rows_to_torch(solvers, tune, cpu_dispatcher):
    solvers(("as_torch", 50), torch="as_torch")
    tune(LINEAR, match_torch=True)
    cpu_dispatcher.linear(*VIEWS["padded x"](*operands()))
    assert outcome(cpu_dispatcher) == {Miss.VIEW: 1}


@pytest.mark.parametrize("view", [name for name in VIEWS if "padded" not in name])
def test_another_view_of_a_tuned_shape_goes_to_torch(tuned, view):
    tensors = VIEWS[view](*operands())
    assert torch.equal(tuned.linear(*tensors), exact_linear(*tensors))
    assert outcome(tuned).keys() <= {Miss.MISALIGNED, Miss.VIEW, Miss.NO_RECORD}


@pytest.mark.parametrize("view", VIEWS)
def test_where_torch_is_wrong_every_view_is_copied_and_runs_the_plan(torch_is_wrong, view):
    tensors = VIEWS[view](*operands())
    assert torch.equal(torch_is_wrong.linear(*tensors), exact_linear(*tensors))
    assert outcome(torch_is_wrong) == {"hit": 1}


def test_where_torch_is_wrong_other_options_and_gradients_use_float64(torch_is_wrong):
    x, weight, bias = operands()
    assert torch.equal(torch_is_wrong.linear(x, weight), exact_linear(x, weight))
    result = torch_is_wrong.linear(x, weight.requires_grad_(), bias)
    assert torch.equal(result, exact_linear(x, weight, bias))
    result.sum().backward()
    assert torch.equal(weight.grad, x.sum(0).expand(N, K))
    assert outcome(torch_is_wrong) == {Miss.FLOAT64: 2}


def test_where_torch_is_wrong_autocast_does_not_lead_back_to_it(torch_is_wrong):
    x, weight, bias = operands()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(
            torch_is_wrong.linear(x.float(), weight.float(), bias), exact_linear(x, weight, bias)
        )
        assert torch.equal(torch_is_wrong.linear(x, weight.float(), bias), exact_linear(x, weight, bias))
    assert outcome(torch_is_wrong) == {"hit": 2}


@pytest.mark.parametrize("state", ["tuned", "torch_is_wrong", "cpu_dispatcher"])
def test_out_may_be_offset_strided_empty_or_overlap_an_input(request, state):
    dispatcher = request.getfixturevalue(state)
    x, weight, bias = operands()
    expected = exact_linear(x, weight, bias)
    blank = torch.empty_like(expected)
    for out in (blank, offset(blank), padded(blank), blank.new_empty(0), x.view(-1)[: M * N].view(M, N)):
        version = out._version
        assert dispatcher.linear(x, weight, bias, out=out) is out
        assert torch.equal(out, expected)
        assert out._version > version


def test_a_bad_out_is_refused(tuned):
    with pytest.raises(lt_tuner.InputError, match="out has shape"):
        tuned.linear(*operands(), out=torch.empty(N, M, dtype=torch.bfloat16))
    with pytest.raises(lt_tuner.InputError, match=r"out is torch\.float32"):
        tuned.linear(*operands(), out=torch.empty(M, N))
    x, weight, bias = operands()
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        tuned.linear(x.requires_grad_(), weight, bias, out=torch.empty(M, N, dtype=x.dtype))


def test_gradients_never_vanish(tuned):
    x, weight, bias = operands()
    tuned.linear(x, weight, bias.requires_grad_()).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, M))
    with forward_ad.dual_level():
        result = tuned.linear(forward_ad.make_dual(x, x), weight, bias.detach())
        assert torch.equal(forward_ad.unpack_dual(result).tangent, exact_linear(x, weight))
    assert outcome(tuned) == {Miss.GRAD: 1, Miss.OBSERVED: 1}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")])
def test_parameters_and_a_default_device_still_hit(tuned, mode):
    x, weight, bias = operands()
    parameter = torch.nn.Parameter(weight, requires_grad=mode in (torch.no_grad, torch.inference_mode))
    with mode():
        assert torch.equal(tuned.linear(x, parameter, bias), exact_linear(x, weight, bias))
    assert outcome(tuned) == {"hit": 1}


def test_autocast_does_what_torch_does(tuned):
    tensors = operands()
    for dtype, expected in ((torch.bfloat16, "hit"), (torch.float16, Miss.AUTOCAST)):
        with torch.autocast("cpu", dtype):
            assert tuned.linear(*tensors).dtype == dtype
        assert outcome(tuned) == {expected: 1}


def test_tracers_vmap_and_compile_see_the_product(tuned):
    x, weight, bias = operands()
    expected = exact_linear(x, weight, bias)
    with FlopCounterMode(display=False) as counter:
        tuned.linear(x, weight, bias)
    assert counter.get_total_flops() == 2 * M * N * K
    assert torch.equal(
        torch.vmap(lambda row: tuned.linear(row, weight, bias))(x.expand(3, M, K))[2], expected
    )
    assert torch.equal(
        torch.compile(lambda x: tuned.linear(x, weight, bias) * 2, backend="eager")(x), expected * 2
    )
    assert outcome(tuned) == {Miss.OBSERVED: 2, "hit": 1}


def test_a_record_that_keeps_torch_is_a_hit(solvers, tune, cpu_dispatcher):
    solvers(("right", 200))
    assert tune(LINEAR).solver == "torch"
    cpu_dispatcher.configure(strict=True)
    tensors = operands()
    assert torch.equal(cpu_dispatcher.linear(*tensors), exact_linear(*tensors))
    assert outcome(cpu_dispatcher) == {"hit": 1}


def test_strict_mode_raises_on_a_miss(tuned, monkeypatch):
    monkeypatch.setenv("LT_TUNER_STRICT", "1")
    x, weight, bias = operands()
    tuned.linear(x, weight, bias)
    with pytest.raises(lt_tuner.MissError, match="'matmul 8x24x64 bf16 nt': no record"):
        tuned.linear(x, weight)
    with pytest.raises(lt_tuner.MissError, match="misaligned"):
        tuned.linear(offset(x), weight, bias)
    tuned.configure(strict=False)
    assert torch.equal(tuned.linear(x, weight), exact_linear(x, weight))


def test_a_record_of_another_solver_version_is_stale(tuned, solvers):
    solvers(version="2")
    tuned.linear(*operands())
    assert outcome(tuned) == {Miss.STALE: 1}


def test_a_search_renews_the_routes_of_its_own_problems_and_no_others(
    solvers, no_worker, cpu_dispatcher, monkeypatch
):
    def chosen_anew(*given, choose=router.choose_route):
        chosen.append(given[0].call.problem.m)
        return choose(*given)

    chosen, (x, weight, _) = [], operands()
    monkeypatch.setattr(router, "choose_route", chosen_anew)
    solvers(("right", 50))
    for searched in ([], [(M, N, K)]):
        for shape in searched:
            lt_tuner.search(shape, dtype="bf16", layout="nt", quiet=True)
        for rows in (M, 4) * 3:
            cpu_dispatcher.linear(x[:rows], weight)
    assert (chosen, outcome(cpu_dispatcher)) == ([M, 4, M], {"hit": 3, Miss.NO_RECORD: 9})


def test_threads_each_get_their_own_result_and_are_all_counted(tuned):
    def work(_):
        tensors = operands()
        return all(torch.equal(tuned.linear(*tensors), exact_linear(*tensors)) for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert outcome(tuned) == {"hit": 400}


def test_ever_new_shapes_take_bounded_memory(tuned, monkeypatch):
    monkeypatch.setattr(router, "_MOST_ROUTES", 2048)
    monkeypatch.setattr(counts, "MAX_NAMED_MISSES", 2048)
    one = torch.ones(1, 1)

    def call(numbers):
        for number in numbers:
            tuned.matmul(
                one.expand(number % 50 + 1, number // 2500 + 1),
                one.expand(number // 2500 + 1, number // 50 % 50 + 1),
            )

    call(range(10_600))
    tracemalloc.start()
    call(range(10_600, 12_500))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.5 * 2**20
    stats = tuned.stats()
    assert stats["reasons"] == {Miss.NO_RECORD: 12_500}
    assert len(stats["problems"]) <= 2048


def test_import_has_no_side_effects(cache):
    script = """
import sys, lt_tuner
assert "torch" not in sys.modules and "pydantic" not in sys.modules
import threading, torch
before = torch.matmul, torch.nn.functional.linear, threading.active_count()
from lt_tuner import dispatcher
from lt_tuner.cuda.library import cublaslt
assert before == (torch.matmul, torch.nn.functional.linear, threading.active_count())
assert not torch.cuda.is_initialized() and not cublaslt.cache_info().currsize
assert not [name for name in sys.modules if name.startswith(("typer", "lt_tuner.tuning"))]
"""
    done = python("-W", "error", "-c", script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not cache.exists()


def test_a_shortcuts_guard_notices_all_that_decides_a_route():
    x, weight = integers(M, K), torch.nn.Parameter(integers(N, K))
    matches = guard_for((x, weight))
    assert matches(x + 1, weight)
    for other in (x.bfloat16(), padded(x), x[:4], x.to("meta"), x.to_sparse(), torch._neg_view(x), None):
        assert not matches(other, weight)
    assert not matches(x.clone().requires_grad_(), weight)
    for mode in (torch.autocast("cpu"), FlopCounterMode(display=False)):
        with mode:
            assert not matches(x, weight)
    with torch.autocast("cpu", torch.bfloat16):
        matches = guard_for((x, x))
        assert matches(x, x)
    with torch.autocast("cpu", torch.float16):
        assert not matches(x, x)
    matches = guard_for((x.float(),))
    with tf32(True):
        assert not matches(x.float())
