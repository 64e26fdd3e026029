"""With no record for the call: right where cuBLASLt is not, and served wherever torch would serve it."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache as cached
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lt_tuner
from benchmarks.end_of_k import sweep
from lt_tuner import dispatcher
from lt_tuner.ops.call import Miss
from tests.compile_cases import FP8
from tests.end_of_k_cases import DOORS, with_gradients
from tests.gpu.pinning import GPU, needs_hopper, pin
from tests.helpers import exact_linear, integers, padded, problem, python
from tests.views import VIEWS


@pytest.fixture(autouse=True)
def empty(cache):
    dispatcher.configure(cache=cache, strict=False)
    dispatcher.stats(reset=True)


def operands(m, n, k, dtype=torch.bfloat16):
    return [integers(*shape, dtype=dtype, device=GPU, top=1) for shape in [(m, k), (n, k), (n,)]]


@cached
def wrong_k(has_bias):
    """For 128x128 in bf16."""
    theirs, ours, _ = sweep(128, 128, torch.bfloat16, has_bias, range(11272, 14000, 64))
    assert not ours
    return theirs[-1] if theirs else pytest.skip("this library is right on these shapes")


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_end_of_k_counts_through_every_door(has_bias):
    x, weight, bias = operands(128, 128, wrong_k(has_bias))
    tensors = (x, weight, bias)[: 2 + has_bias]
    expected, layer = exact_linear(*tensors), nn.Linear(x.shape[1], 128, has_bias, GPU)
    assert not torch.equal(F.linear(*tensors), expected)
    for parameter, values in zip(layer.parameters(), tensors[1:], strict=True):
        parameter.data = values.float()
    lt_tuner.accelerate(layer)
    for _ in range(3):
        assert torch.equal(dispatcher.linear(*tensors), expected)
        assert torch.equal(dispatcher.linear(x.view(4, 32, -1), *tensors[1:]).view(128, 128), expected)
        assert torch.equal(dispatcher.linear(*tensors, out=torch.empty_like(expected)), expected)
        assert torch.equal(dispatcher.linear(*tensors, out_dtype=torch.float32).bfloat16(), expected)
        assert torch.equal(dispatcher.linear(x.clone().requires_grad_(), *tensors[1:]), expected)
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.equal(layer(x.float()), expected)
        for name, view in VIEWS.items():
            viewed = view(x, weight, bias)[: len(tensors)]
            assert torch.equal(dispatcher.linear(*viewed), exact_linear(*viewed)), name
    assert torch.equal(torch.compile(dispatcher.linear, backend="aot_eager")(*tensors), expected)
    product, biased = exact_linear(x, weight), exact_linear(x, weight, bias)
    stock = lt_tuner.restore(layer).bfloat16().requires_grad_(False)
    with lt_tuner.route_torch():
        for _ in range(3):
            assert torch.equal(F.linear(*tensors), expected)
            assert torch.equal(stock(x), expected)
            assert torch.equal(torch.mm(x, weight.T, out_dtype=torch.float32).bfloat16(), product)
            assert torch.equal(torch.addmm(bias, x, weight.T, beta=0, alpha=-1), -product)
            assert torch.equal(bias.repeat(128, 1).addmm_(x, weight.T), biased)
            assert torch.equal(torch.baddbmm(bias, x[None], weight.T[None])[0], biased)
            assert torch.equal(torch._addmm_activation(bias, x, weight.T), biased.relu())
            assert torch.equal(weight @ x[0], product[0])


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_end_of_k_counts_under_the_backend(dynamic):
    def doors(*tensors):  # on copies, or Inductor would share their products
        return [door(*(each + 0 * at for each in tensors)) for at, door in enumerate(DOORS.values())]

    torch.compiler.reset()
    compiled = torch.compile(doors, backend="lt_tuner", dynamic=dynamic, mode="reduce-overhead")
    for k in {wrong_k(False), wrong_k(True)}:
        tensors = [each.half() for each in operands(128, 128, k)]
        expected = doors(*(each.double() for each in tensors))
        for _ in range(3):
            for name, result, wanted in zip(DOORS, compiled(*tensors), expected, strict=True):
                assert torch.equal(result, wanted.half()), name


@pytest.mark.parametrize("way", ["eager", "inductor", "backend", "grouped"])
def test_the_end_of_k_counts_in_gradients(way):
    def grouped(x, weight):
        return dispatcher.grouped_matmul(x, padded(weight).T[None], torch.tensor([len(x)], device=GPU))

    function = {
        "eager": dispatcher.linear,
        "inductor": torch.compile(dispatcher.linear, dynamic=False),
        "backend": torch.compile(lambda x, weight: F.linear(x, weight), backend="lt_tuner", dynamic=False),
        "grouped": grouped,
    }[way]
    for place in range(3):
        for size in range(11272, 14000, 64):
            shape = [size if at == place else 128 for at in range(3)]
            expected = with_gradients(F.linear, shape, torch.float64, GPU)
            if not all(map(torch.equal, with_gradients(F.linear, shape, device=GPU), expected)):
                break  # at a size that torch gets wrong, if there is one
        for _ in range(3):
            assert all(map(torch.equal, with_gradients(function, shape, device=GPU), expected)), shape


@pytest.mark.parametrize("m", [2, 3])
def test_rows_2_gib_apart(m):
    x, weight, _ = operands(m, 4096, 256)
    far = x.new_empty(m, 2**30 + 256)[:, :256].copy_(x)
    for _ in range(3):
        assert torch.equal(dispatcher.linear(far, weight), exact_linear(x, weight))
        with lt_tuner.route_torch():
            assert torch.equal(F.linear(far, weight), exact_linear(x, weight))


def test_a_first_call_inside_a_capture_is_probed_too():
    script = f"""
import torch
from lt_tuner import dispatcher
sets = [torch.randint(-1, 2, (2, 128, k), device="cuda").bfloat16() for k in ({wrong_k(False)}, 8200)]
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    outs = [dispatcher.linear(x + 0, weight) for x, weight in sets]
graph.replay()
for out, (x, weight) in zip(outs, sets):
    assert torch.equal(out, (x.double() @ weight.double().T).bfloat16())
print(dispatcher.stats()["reasons"])
"""
    done = python("-c", script)
    assert done.stdout.strip() == str({Miss.FLOAT64.value: 1, Miss.NO_RECORD.value: 1}), done.stderr


def test_a_miss_seen_twice_is_captured_on_a_new_thread():
    script = """
import threading, torch
from lt_tuner import dispatcher
x, weight = (torch.randint(-2, 3, shape, device="cuda").half() for shape in [(99, 64), (40, 64)])
expected = [dispatcher.linear(x, weight) for _ in range(3)][0]

def capture():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = dispatcher.linear(x, weight)
    graph.replay()
    print(torch.equal(out, expected))

threading.Thread(target=capture).start()
"""
    done = python("-c", script)
    assert done.stdout.strip() == "True", done.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_transposed_out_with_one_row_or_column(dtype):
    for m, n, has_bias, activation, out_dtype in product(
        (1, 3), (1, 40), (False, True), (None, "relu"), (None, torch.float32)
    ):
        tensors = operands(m, n, 64, dtype)[: 2 + has_bias]
        expected = exact_linear(*tensors, dtype=out_dtype)
        for strides in ((1, m), (n if m > 1 else 7, 1 if n > 1 else 7)):
            out = torch.empty_strided((m, n), strides, dtype=expected.dtype, device=GPU)
            dispatcher.linear(*tensors, activation=activation, out_dtype=out_dtype, out=out)
            assert torch.equal(out, expected.relu() if activation else expected)


def test_integer_products_are_exact():
    for dtype in (torch.uint8, torch.int32, torch.int64):
        limits = torch.iinfo(dtype)
        a, b = torch.randint(limits.min, limits.max, (2, 24, 264)).to(dtype)
        result = dispatcher.matmul(a.cuda(), b.cuda().T, out_dtype=torch.int64)
        assert torch.equal(result.cpu(), a.long() @ b.long().T)


@needs_hopper
@pytest.mark.parametrize(
    ("mode", "recipes", "shapes"),
    [
        ("tensor", ("TensorWise",) * 2, [(), ()]),
        ("row", ("RowWise",) * 2, [(1, 64), (256, 1)]),
        ("1x128", ("BlockWise1x128",) * 2, [(4, 64), (4, 256)]),
        ("128x128", ("BlockWise1x128", "BlockWise128x128"), [(4, 64), (2, 4)]),
    ],
)
def test_route_torch_sees_f_scaled_mm(tune, cache, mode, recipes, shapes):
    pin(cache, tune(problem("64x256x512", scale_mode=mode)))
    a, b, _ = operands(64, 256, 512, FP8)
    scale_a, scale_b = ((2.0 ** torch.randint(-1, 2, shape, device=GPU)).t() for shape in shapes)
    arguments = (
        a,
        b.T,
        scale_a,
        getattr(F.ScalingType, recipes[0]),
        scale_b,
        getattr(F.ScalingType, recipes[1]),
    )
    expected = F.scaled_mm(*arguments)
    with lt_tuner.route_torch():
        assert all(torch.equal(F.scaled_mm(*arguments), expected) for _ in range(3))
    assert (dispatcher.stats()["hits"], dispatcher.stats()["misses"]) == (3, 0)


def test_new_threads_probe_at_once():
    sets = [operands(32, 64, 8200 + 64 * number) for number in range(8)]
    torch.cuda.synchronize()
    with lt_tuner.route_torch(), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda tensors: F.linear(*tensors), sets))
    assert all(
        torch.equal(result, exact_linear(*tensors)) for result, tensors in zip(results, sets, strict=True)
    )
