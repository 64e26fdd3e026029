"""Calls at a new M, which borrow their family's plans. The launches are real, as far as the driver."""

import ctypes
import struct
from dataclasses import replace
from functools import partial

import pytest
import torch

from lt_tuner import dispatcher
from lt_tuner.cuda.argument_layout import layout_of
from lt_tuner.cuda.kernel import Kernel
from lt_tuner.dispatcher.core import DISPATCHER, Dispatcher
from lt_tuner.errors import CudaError, InputError, LtTunerWarning, MissError
from lt_tuner.kernels import decoding_solver
from lt_tuner.ops import OPERATIONS
from lt_tuner.solvers import kernel as kernel_solver
from lt_tuner.store import locations
from tests.fused_data import NEW_LENGTHS, fused_case
from tests.helpers import offset, use_dispatcher
from tests.kernel_cases import HOPPER
from tests.unit.records import H200, record, store


class Driver:
    """Lists the launches that are prepared, and those that are made."""

    def __init__(self):
        self.prepared, self.launches, self.refuses_clusters = [], [], False

    def launcher(self, kernel, device, *names):
        self.prepared.append(kernel)
        return kernel.bound_to(partial(self.enqueue, kernel), None, True, names)

    def enqueue(self, kernel, config, function, parameters, extra):
        if self.refuses_clusters and kernel.cluster > 1:
            raise CudaError("too few SMs")
        layout = layout_of(kernel.variant)
        raw = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, 8 * len(layout.names))
        words = dict(zip(layout.names, struct.unpack("".join(layout.codes), raw), strict=True))
        self.launches.append({"variant": kernel.variant, "blocks": config.gridDimX, **words})
        return (0,)

    def launches_of(self, case):
        """Less the output's address, and what a kernel never reaches: a second batch, and later pieces."""
        self.launches = []
        first = case.run()[0].data_ptr()
        for each in self.launches:
            if each["variant"].path.stem in ("quantised_wide", "quantised_tiled"):
                each["out"] -= first
            if "first_token" in each:
                tokens = each["token_tiles"] * dict(each["variant"].defines)["BLOCK_TOKENS"]
                each["m"] = min(each["m"], each["first_token"] + tokens)
            if len(case.weights) == 1 and not case.extras:
                each.pop("stride_x", None)
        return self.launches


@pytest.fixture
def driver(monkeypatch):
    found = Driver()
    monkeypatch.setattr(Kernel, "launcher", lambda *arguments: found.launcher(*arguments))
    monkeypatch.setattr(kernel_solver.nvrtc, "compile_ahead", lambda *_: None)
    monkeypatch.setattr("lt_tuner.dispatcher.plans._warned", set())
    for module in (kernel_solver, decoding_solver):
        monkeypatch.setattr(module, "card", lambda index: HOPPER)
    use_dispatcher(monkeypatch, Dispatcher(OPERATIONS, lambda device: H200))
    return found


@pytest.fixture
def case(driver):
    """One that has been called with 100 rows."""
    made = fused_case("int4", "norm 72 residual", (100,), 4096)
    made.run()
    return made


@pytest.mark.parametrize(("kinds", "fusion", "k", "m"), NEW_LENGTHS, ids=str)
def test_a_new_length_prepares_nothing_and_launches_as_a_plan_of_its_own(driver, kinds, fusion, k, m):
    whole = fused_case(kinds, fusion, (m,), k)
    whole.run()
    whole.first(m - 1).run()
    cases, driver.prepared = [whole.first(m - fewer) for fewer in (3, 2, 3, 3)], []
    shared = [driver.launches_of(each) for each in cases]
    assert not driver.prepared
    for each, launches in zip(cases, shared, strict=True):
        dispatcher.configure()
        assert launches == driver.launches_of(each) != []


def test_siblings_in_pieces_launch_as_a_plan_of_their_own(driver):
    whole = fused_case("int4", "72 40", (1100,), 16_384)
    whole.run()
    driver.launches = []
    whole.first(1099).run()
    assert [each["m"] for each in driver.launches if "out" in each] == [1099, 1099]


def test_plans_can_be_made_before_their_lengths_come(driver, case):
    (seen,) = (each.problem for each in DISPATCHER.counts.misses())
    DISPATCHER.plan_ahead([seen.at(48), seen.at(64)], torch.device("cpu"))
    driver.prepared = []
    assert [each["m"] for m in (33, 63) for each in driver.launches_of(case.first(m))] == [33, 33, 63, 63]
    assert not driver.prepared


def test_each_length_is_counted_and_shaped_as_itself(case):
    x, residual = (each[:90].view(2, 45, -1) for each in (case.x, case.extras["residual"]))
    assert replace(case, x=x).run(residual=residual)[0].shape == (2, 45, 72)
    assert [key.split()[1] for key in dispatcher.stats()["problems"]] == ["100x72x4096", "90x72x4096"]


def test_a_new_length_is_checked_as_the_first_was(case):
    with pytest.raises(InputError, match=r"residual must be torch.bfloat16 \(90, 72\)"):
        case.first(90).run(residual=case.extras["residual"])
    dispatcher.configure(strict=True)
    with pytest.raises(MissError):
        case.first(90).run()


def test_unusual_calls_at_a_new_length_have_its_rows(driver, case):
    short, driver.launches = case.first(90), []
    short.run(out=torch.empty(90, 72, dtype=torch.bfloat16))
    assert [each["m"] for each in driver.launches] == [90, 90]
    driver.launches = []
    replace(short, x=offset(short.x)).run()
    replace(short, x=short.x.clone().requires_grad_()).check()
    assert {each["m"] for each in driver.launches} == {90}


def test_a_record_for_a_new_length_is_replayed(driver, case, cache):
    (seen,) = (each.problem for each in DISPATCHER.counts.misses())
    solver = OPERATIONS[seen.op].solvers["decoding"]
    config = solver.guess(seen, HOPPER) | {"split": 1}
    case.first(90).run()
    tuned = [seen.at(90), seen.between(40, 50)]
    store(
        cache,
        *(record(each, solver=solver.name, solver_version=solver.version, config=config) for each in tuned),
    )
    locations.note_search(cache, tuned)
    for m in (99, 90, 45, 51):
        case.first(m).run()
    assert dispatcher.stats()["hits"] == 2


def test_a_new_length_gives_way_where_the_device_refuses_clusters(driver, case):
    driver.refuses_clusters = True
    with pytest.warns(LtTunerWarning, match="refuses to launch"):
        case.first(90).run()
    _, product = driver.launches_of(case.first(90))
    assert (product["m"], dict(product["variant"].defines)["SPLIT"]) == (90, 1)
