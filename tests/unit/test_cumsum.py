"""`cumsum`: its gates, its search and its replay, over a CPU solver."""

import pytest
import torch

from lt_tuner import InputError, dispatcher
from lt_tuner.dispatcher import plans
from lt_tuner.dispatcher.core import Dispatcher
from lt_tuner.errors import CudaError, LtTunerWarning, MissError
from lt_tuner.formats import blocks
from lt_tuner.ops.call import Miss
from lt_tuner.ops.cumsum import op as cumsum
from lt_tuner.solvers.base import ListedSpace, Plan, Solver
from tests.helpers import integers, offset, problem, use_dispatcher
from tests.kernel_cases import scan
from tests.unit import cpu_solvers


def right(x):
    return x.cumsum(1, dtype=torch.float64 if x.is_floating_point() else torch.int64)


def loses_a_carry(x):
    return torch.cat([right(part) for part in x.tensor_split(2, 1)], 1)


def runs_on_into_the_next_row(x):
    return right(x.flatten(0, 1)[None]).view(x.shape)


def carries_in_16_bits(x):
    first, second = (right(part) for part in x.tensor_split(2, 1))
    return torch.cat([first, second + first[:, -1:].bfloat16()], 1)


SCANS = {
    each.__name__: each for each in (loses_a_carry, runs_on_into_the_next_row, carries_in_16_bits, right)
}


class CpuScan(Solver):
    """Slower than torch, and slowest where it is right."""

    name = "cpu"

    def __init__(self):
        self.calls = []

    def default(self, problem, device):
        return {"does": "right"}

    def space(self, problem, device):
        return ListedSpace([{"does": name} for name in SCANS])

    def build(self, problem, config, device):
        def run(out, operands, workspace):
            self.calls.append((out.data_ptr(), operands["x"].data_ptr()))
            out.copy_(
                SCANS[config["does"]](operands["x"].view(problem.m, problem.n, problem.k)).view(out.shape)
            )
            return 200 + list(SCANS).index(config["does"])

        return Plan(run, config["does"])


class CpuCumsum(cumsum.Cumsum):
    def through_torch(self, problem, operands, out):
        out.copy_(right(operands["x"]))
        return 100


@pytest.fixture
def solver():
    return CpuScan()


@pytest.fixture
def rig(solver, monkeypatch):
    rig = cpu_solvers.CpuDevice()
    rig.operations = {"cumsum": CpuCumsum([solver])}
    use_dispatcher(monkeypatch, Dispatcher(rig.operations, lambda device: rig.target))
    monkeypatch.setattr(plans, "_warned", set())
    return rig


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int32"])
def test_the_gates_reject_each_fault_and_a_faster_torch_does_not_win(tune, rig, dtype):
    record = tune(scan("3x5000x2", dtype), rig=rig)
    assert (record.summary, record.torch.verdict, record.gain) == (
        "right",
        "right",
        pytest.approx(100 / 203, 0.01),
    )
    assert record.effort.rejected == {"wrong": 2, "less precise": 1}


def test_torchs_bits_can_be_asked_for(tune, rig):
    assert tune(scan("3x50x2", "fp32"), rig=rig, match_torch=True).solver == "torch"


@pytest.mark.parametrize("shape", [(1, 1000, 1), (5, 30, 1), (2, 30, 7), (2, 3, 100)])
def test_the_data_and_the_reference_carry_across_blocks(monkeypatch, shape):
    assert blocks.BLOCK_ELEMENTS > 64
    monkeypatch.setattr(cumsum, "BLOCK_ELEMENTS", 64)
    operation, tuned = cumsum.Cumsum(), scan(shape, "bf16")
    x, out = torch.zeros(2, *shape, dtype=torch.bfloat16)
    operation.gates(tuned)[0].fill({"x": x}, torch.Generator().manual_seed(0))
    operation.reference(tuned, {"x": x}, out)
    assert torch.equal(out.double(), right(x))
    assert 50 < out.abs().max() <= 100


def test_untuned_the_default_runs_and_is_counted_and_a_record_makes_it_a_hit(tune, rig, solver):
    x = integers(2, 3, 40, 5, dtype=torch.float32)
    for _ in range(3):
        assert torch.equal(dispatcher.cumsum(x, -2), x.cumsum(2))
    key = "cumsum 6x40x5 fp32"
    assert dispatcher.stats(reset=True) == {
        "hits": 0, "misses": 3, "defaults": 3, "reasons": {Miss.NO_RECORD: 3}, "problems": {key: 3},
    }  # fmt: skip
    assert len(solver.calls) == 3
    dispatcher.configure(strict=True)
    with pytest.raises(MissError, match=key):
        dispatcher.cumsum(x, 2)
    tune(problem(x.shape, op="cumsum", dim=2, dtype="fp32"), rig=rig)
    dispatcher.reload()
    dispatcher.cumsum(x, 2)
    assert dispatcher.stats()["hits"] == 1


def test_a_default_that_cannot_be_built_warns_once_and_leaves_it_to_torch(rig, solver, monkeypatch):
    def build(*_):
        raise CudaError("no compiler")

    monkeypatch.setattr(solver, "build", build)
    with pytest.warns(LtTunerWarning, match="no compiler") as caught:
        assert [dispatcher.cumsum(torch.ones(length), 0)[-1] for length in (3, 4)] == [3, 4]
    assert (len(caught), dispatcher.stats()["defaults"]) == (1, 0)


def test_in_place_needs_no_copy_and_any_other_overlap_or_view_gets_one(rig, solver):
    x = integers(64, dtype=torch.int32)
    expected = x.cumsum(0)
    for view in (offset(x), x.repeat_interleave(2)[::2]):
        assert torch.equal(dispatcher.cumsum(view, 0), expected)
    shifted = torch.cat([x, x])
    assert torch.equal(dispatcher.cumsum(shifted[:64], 0, out=shifted[4:68]), expected.int())
    assert all(out != given for out, given in solver.calls)
    assert torch.equal(dispatcher.cumsum(x, 0, out=x), expected.int())
    assert solver.calls[3:] == [(x.data_ptr(), x.data_ptr())]


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float64, torch.int32, torch.bool, torch.uint8, torch.complex64]
)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (4, 5)])
def test_any_tensor_gives_what_torch_gives(rig, dtype, shape):
    x = torch.ones(shape, dtype=dtype)
    torch.testing.assert_close(dispatcher.cumsum(x, -1), torch.cumsum(x, -1), rtol=0, atol=0)


def test_gradients_are_torchs(rig):
    x = torch.ones(3, requires_grad=True)
    dispatcher.cumsum(x, 0).sum().backward()
    assert x.grad.tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], 0), "x must be a tensor"),
        ((torch.ones(2), 1), "out of range"),
        ((torch.ones(2), None), "whole number"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        dispatcher.cumsum(*arguments)


@pytest.mark.parametrize(
    ("shape", "options", "key"),
    [
        ("2^32", {"op": "scan", "dtype": "float"}, "cumsum 1x4294967296x1 fp32"),
        ("2x3x4x5", {"op": "cumsum", "dim": "-3", "dtype": "int"}, "cumsum 2x3x20 int32 out=int64"),
        (
            "64x32",
            {"op": "nvfp4_gemv", "batch": 2, "scale_layout": "Tiled"},
            "nvfp4_gemv 64x1x32 fp4_e2m1 nt out=fp16 batch=2 scale=nvfp4 tiled",
        ),
        ("1x64x32", {"op": "gemv"}, "matmul 1x64x32 fp16 nt"),
    ],
)
def test_problems_of_our_own_operations(shape, options, key):
    assert problem(shape, **options).key == key


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ("8x8", {"op": "cumsum", "dim": 2}, "out of range"),
        ("8x8", {"op": "cumsum", "dim": "last"}, "whole number"),
        ("8x8", {"op": "cumsum", "dtype": "fp8"}, "cumsum takes"),
        ("8x8", {"op": "cumsum", "out_dtype": "bf16"}, "fp16 or fp32"),
        ("8x8", {"op": "cumsum", "epilogue": "relu"}, "does not take epilogue"),
        ("2^41", {"op": "cumsum"}, "at most"),
        ("8x8x8", {"dim": 0}, "belongs to cumsum"),
        ("7168x2048x4", {"op": "nvfp4_gemv"}, "as its batch"),
        ("8x24", {"op": "nvfp4_gemv"}, "K cannot be 24"),
        ("8x32", {"op": "nvfp4_gemv", "dtype": "bf16"}, "in fp4_e2m1, not bf16"),
    ],
)
def test_options_that_do_not_suit_them_are_refused(shape, options, message):
    with pytest.raises(InputError, match=message):
        problem(shape, **options)
