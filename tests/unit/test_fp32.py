"""The choice of precision, and the planes solver's defaults and scratch. None of it needs a GPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lt_tuner
from lt_tuner import InputError, dispatcher
from lt_tuner.adapters.pytorch import tf32
from lt_tuner.kernels.planes import launch, solver
from lt_tuner.ops import OPERATIONS
from lt_tuner.ops.matmul import precision
from lt_tuner.ops.verify import Verifier
from lt_tuner.solvers import kernel
from lt_tuner.solvers.base import Plan
from tests.helpers import problem
from tests.kernel_cases import AMPERE, HOPPER

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setattr(precision, "_configured", None)
    dispatcher.reload()
    yield
    dispatcher.reload()


def type_of(call, **options):
    dispatcher.stats(reset=True)
    a, b = torch.randn(3, 8), torch.randn(8, 8)
    assert torch.allclose(call(a, b, **options), a @ (b.T if call is dispatcher.linear else b))
    (key,) = dispatcher.stats()["problems"]
    return key.split()[2]


@pytest.mark.parametrize("call", [dispatcher.matmul, dispatcher.linear])
def test_a_call_or_the_program_chooses_fp16x3_and_tf32_comes_first(call, monkeypatch):
    assert (type_of(call), type_of(call, precision="fp16x3")) == ("fp32", "fp16x3")
    monkeypatch.setenv(precision.PRECISION_VARIABLE, " FP16x3 ")
    dispatcher.reload()
    assert type_of(call) == "fp16x3"
    dispatcher.configure(precision="fp32")
    assert type_of(call) == "fp32"
    with tf32(True):
        assert type_of(call, precision="fp16x3") == "tf32"


def test_fp16x3_compiles_and_has_gradients():
    a = torch.randn(3, 8, requires_grad=True)
    call = torch.compile(
        lambda a: dispatcher.matmul(a, a.T, precision="fp16x3"), backend="aot_eager", fullgraph=True
    )
    assert torch.allclose(*(torch.autograd.grad(each.sum(), a)[0] for each in (call(a), a @ a.T)))


def test_a_senseless_precision_is_refused(monkeypatch):
    a = torch.randn(128, 128)
    for message, call in {
        "None or 'fp16x3', not 'tf32'": lambda: dispatcher.matmul(a, a, precision="tf32"),
        "float32 operands, not torch.float16": lambda: dispatcher.linear(
            a.half(), a.half(), precision="fp16x3"
        ),
        "not QuantizedWeight": lambda: dispatcher.linear(
            a, lt_tuner.QuantizedWeight.quantize(a, "int4"), precision="fp16x3"
        ),
        "'fp32' or 'fp16x3', not 'half'": lambda: dispatcher.configure(precision="half"),
    }.items():
        with pytest.raises(InputError, match=message):
            call()
    monkeypatch.setenv(precision.PRECISION_VARIABLE, "fast")
    with pytest.raises(InputError, match=precision.PRECISION_VARIABLE):
        dispatcher.matmul(a, a)


def test_the_gates_catch_planes_that_lose_bits_subnormals_or_inf():
    def failed(split):
        def run(out, operands, _):
            out.copy_(split(operands["a"]) @ split(operands["b"]))

        verifier = Verifier(problem("40x50x64", dtype="fp32"), OPERATIONS["matmul"], CPU)
        return {gate.name for gate in verifier.gates if verifier.check(Plan(run, ""), gate)}

    one_hots = {"one_hot_a", "one_hot_b"}
    assert failed(torch.Tensor.double) == set()
    assert failed(lambda each: (each.view(torch.int32) & ~1).view(torch.float32).double()) == one_hots
    assert failed(lambda each: each.double() * (each.abs() >= torch.finfo().tiny)) == one_hots
    assert failed(lambda each: each.double() + (each - each)) == {"positive"}


@pytest.mark.parametrize(
    ("shape", "is_ours"),
    [("4096x4096x4096", True), ("1024x768x768", True), ("128x128x16384", False), ("64x256x256", False)],
)
def test_it_is_the_default_only_where_it_is_faster(monkeypatch, shape, is_ours):
    planes, tuned = solver.PlanesSolver(), problem(shape, dtype="fp32", layout="nt")
    for module in (solver, kernel):
        monkeypatch.setattr(module, "card", lambda index: HOPPER)
    assert bool(planes.default(tuned, CPU)) == is_ours
    with pytest.raises(lt_tuner.UnsupportedError, match="Hopper"):
        planes.choices(tuned, AMPERE)


@given(
    st.tuples(st.integers(1, 40_000), st.integers(1, 40_000), st.integers(1, launch.LONGEST_K)),
    st.integers(1, 3),
    st.sampled_from(["nn", "nt", "tn", "tt"]),
    st.booleans(),
    st.sampled_from(solver.WIDTHS),
)
def test_pieces_cover_the_product_within_the_limit_on_scratch(shape, batch, layout, swapped, width):
    work = launch.Work.of(problem(shape, dtype="fp32", layout=layout, batch=batch), 3, swapped, width)
    sizes = [tuple(each.stop - each.start for each in piece) for piece in work.pieces()]
    assert sum(count * rows * columns for count, rows, columns in sizes) == batch * shape[0] * shape[1]
    assert max(work.cut(*each).scratch[-1] for each in set(sizes)) <= launch.WORKSPACE_LIMIT
